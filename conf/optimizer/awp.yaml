# SGD with adversarial weight perturbation (Wu et al. 2020).
algorithm: sgd
momentum: 0.9
weight_decay: 5e-4
rho: 5e-3 # each layer's weights are perturbed by this fraction of their norm
nesterov: false
