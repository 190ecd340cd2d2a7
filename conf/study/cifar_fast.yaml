# @package _global_
# A robust CIFAR-10 model for little arithmetic: one run of 0.49 PFLOP.
# It also runs on a file of the images: dataset=npz dataset.path=FILE.
defaults:
  - override /model: fast_cnn
  - override /method: nfgsm_long_step
  - override /optimizer: muon
  - override /schedule: one_cycle
  - override /batch_size: "256"
  - override /aug: crop2_flip
  - override /early_stop: "off"

grid: {}
dataset:
  val_size: 500
schedule:
  peak: 0.02
epochs: 18
lr: 0.07
label_smoothing: 0.1
history_every: 6
history_size: 512
probe:
  error_examples: 5000
