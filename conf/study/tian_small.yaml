# @package _global_
# Induced distributions on any data set, small enough for a CPU.
defaults:
  - tian_cifar10
  - _self_
  - override /model: tiny_cnn
  - override /aug: none
  - override /optimizer: sgd
  - override /batch_size: "64"
  - override /measures: [dispersion, dispersion_sigmas]

grid:
  seed: [0, 1, 2]
dataset:
  limit: 2000
model:
  depth: 4
epochs: 30
lr: 0.05
keep_epochs: 6
history_every: 3
history_size: 256
probe:
  few_examples: 128
induced:
  epochs: 21
  lr: 0.05
