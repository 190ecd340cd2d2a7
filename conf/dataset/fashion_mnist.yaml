# @package _global_
defaults:
  - override /model: small_cnn
  - override /aug: none
  - override /optimizer: adam

dataset:
  name: fashion_mnist
  val_size: 1024
  mean: [0.2860]
  std: [0.3530]
eps: 0.1
lr: 1e-3
epochs: 50
