# @package _global_
dataset:
  name: cifar10
  val_size: 1024
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
