# @package _global_
defaults:
  - override /model: small_cnn
  - override /aug: none
  - override /optimizer: adam

dataset:
  name: mnist
  val_size: 1024
  mean: [0.1307]
  std: [0.3081]
eps: 0.3
lr: 1e-3
epochs: 50
