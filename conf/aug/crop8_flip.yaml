# For Reduced ImageNet.
padding: 8
flip: true
