# @package _global_
# Induced distributions on CIFAR-100.
defaults:
  - tian_cifar10
  - override /dataset: cifar100
  - override /model: wrn34_10
