# Give lr=1e-3 with it: the default rate suits SGD.
algorithm: adam
weight_decay: 0
