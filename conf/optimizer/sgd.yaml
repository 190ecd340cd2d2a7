algorithm: sgd
momentum: 0.9
weight_decay: 5e-4 # on all parameters
nesterov: false
