# @package _global_
# Does less dispersion give a smaller gap? ResNet-18 with AT on all of CIFAR-10: 18 trainings.
defaults:
  - override /early_stop: "off"
  - override /measures: [basic, dispersion]

grid:
  cure: # the report compares the others with the first
    plain: {}
    align_0.2: {regularizer: grad_align, regularizer.weight: 0.2}
    align_2: {regularizer: grad_align, regularizer.weight: 2}
    align_10: {regularizer: grad_align, regularizer.weight: 10}
    decay_0.001: {optimizer.weight_decay: 0.001}
    decay_0.005: {optimizer.weight_decay: 0.005}
  seed: [0, 1, 2]
keep_epochs: 10
trajectories: true
