# @package _global_
# Induced distributions on Reduced ImageNet. The attack is set in the data set's YAML file.
defaults:
  - tian_cifar10
  - _self_
  - override /dataset: reduced_imagenet
  - override /model: preact_resnet50

optimizer:
  weight_decay: 0
