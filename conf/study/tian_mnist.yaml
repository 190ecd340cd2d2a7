# @package _global_
# Induced distributions on MNIST.
defaults:
  - tian_cifar10
  - _self_
  - override /dataset: mnist
  - override /model: small_cnn

steps: 40
step_size: 0.01
induced:
  lr: 1e-3
  weight_decay: 0
