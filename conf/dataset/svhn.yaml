# @package _global_
defaults:
  - override /aug: none

dataset:
  name: svhn
  val_size: 1024
  mean: [0.4377, 0.4438, 0.4728]
  std: [0.1980, 0.2010, 0.1970]
lr: 0.01
