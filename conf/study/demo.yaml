# @package _global_
# 56 tiny models on the digits, in a few minutes on a laptop.
defaults:
  - override /dataset: digits

grid:
  method: [standard, at, trades, mart]
  steps: [1, 10]
  optimizer: [sgd, awp]
  aug: [none, shift]
  early_stop: ["on", "off"]
epochs: 20
history_every: 5
history_size: 128
probe:
  examples: 256
  few_examples: 32
