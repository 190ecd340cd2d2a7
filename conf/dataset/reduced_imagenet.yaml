# @package _global_
# Ten classes of ImageNet at 64x64 (Tian and Mao). `prepare` builds it from dataset.path.
defaults:
  - override /model: preact_resnet50
  - override /aug: crop8_flip

dataset:
  name: reduced_imagenet
  path: null
  val_size: 1024
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
eps: 4/255
steps: 5
step_size: 0.9/255
