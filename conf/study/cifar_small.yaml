# @package _global_
# The full grid of Kim et al. on 1,024 CIFAR-10 images: 672 trainings and 1,344 models.
# It also runs on a file of such images: dataset=npz dataset.path=FILE.
defaults:
  - override /measures: [kim2023, dispersion]

grid:
  model: [tiny_cnn, tiny_resnet, tiny_preact]
  method: [standard, at, trades, mart]
  steps: [1, 10]
  optimizer: [sgd, awp]
  batch_size: [32, 64, 128, 256]
  aug: [none, crop_flip]
  extra_data: [none, heldout]
  early_stop: ["on", "off"]
dataset:
  train_size: 1024
  val_size: 128
  limit: 1000 # the number of test images
model:
  depth: 4
epochs: 30
lr: 0.02 # at 0.05, tiny_resnet stalls and never fits the training images
keep_epochs: [3, 6, 12, 20]
history_every: 5
history_size: 256
probe:
  examples: 512
  few_examples: 64
