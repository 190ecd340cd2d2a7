# @package _global_
# Induced distributions along adversarial training (Tian and Mao), on CIFAR-10.
# The other tian_* studies change only what differs from this one.
defaults:
  - override /model: preact_resnet18
  - override /early_stop: "off"
  - override /measures: [dispersion, dispersion_sigmas, dispersion_sharp]

grid:
  seed: [0, 1, 2, 3, 4]
dataset:
  val_size: 0
epochs: 200
keep_epochs: 20
probe:
  few_examples: 10000 # the number of test images for the dispersion
induced: # standard training without augmentation; other settings are the trajectory's
  epochs: 100
  lr: 0.1
  milestones: [0.6, 0.8]
  weight_decay: 5e-4
