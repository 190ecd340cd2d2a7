# Use it with lr=1e-3, because the default learning rate is meant for SGD.
algorithm: adam
weight_decay: 0
rho: null # a radius such as 5e-3 adds AWP
