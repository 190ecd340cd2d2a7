size: 256
