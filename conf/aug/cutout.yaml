# A random crop and flip, and then one black square.
padding: 4
flip: true
_target_: robustgap.training.cutout
size: 0.5 # of the image's side
