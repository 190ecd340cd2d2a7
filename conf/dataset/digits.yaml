# @package _global_
# The 1,797 handwritten 8x8 digits that come with scikit-learn. They need no download.
defaults:
  - override /model: tiny_cnn
  - override /aug: shift

dataset:
  name: digits
  train_size: 512 # 512 more are left for extra_data=heldout
  val_size: 128
  test_size: 645
eps: 0.15
epochs: 30
lr: 0.05
history_size: 256
