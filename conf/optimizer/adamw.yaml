# Give lr=1e-3 with it, because the default learning rate suits SGD.
algorithm: adamw
weight_decay: 0.01
rho: null # a radius such as 5e-3 adds AWP
