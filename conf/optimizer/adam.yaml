# Use it with lr=1e-3, because the default learning rate is meant for SGD.
algorithm: adam
weight_decay: 0
