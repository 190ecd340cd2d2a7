# @package _global_
# The full grid of Kim et al., small enough for a laptop: 672 trainings and 1,344 models.
defaults:
  - override /dataset: digits
  - override /measures: [kim2023, dispersion]

grid:
  model: [tiny_cnn, tiny_resnet, tiny_preact]
  method: [standard, at, trades, mart]
  steps: [1, 10]
  optimizer: [sgd, awp]
  batch_size: [32, 64, 128, 256]
  aug: [none, shift]
  extra_data: [none, heldout]
  early_stop: ["on", "off"]
epochs: 30
history_every: 5
history_size: 128
probe:
  examples: 512
  few_examples: 64
