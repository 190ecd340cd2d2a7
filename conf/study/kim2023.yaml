# @package _global_
# The grid of Kim et al. on CIFAR-10: 672 trainings and 1,344 models.
paper_grid: true
grid:
  model: [resnet18, wrn28_10, wrn34_10]
  method: [standard, at, trades, mart]
  steps: [1, 10]
  optimizer: [sgd, awp]
  batch_size: [32, 64, 128, 256]
  aug: [none, crop_flip]
  extra_data: [none, carmon]
  early_stop: ["on", "off"]
