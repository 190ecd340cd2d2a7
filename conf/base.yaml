# What every command shares. A dataset, and then a study, may change these defaults.
defaults:
  - _self_
  - model: resnet18
  - method: at
  - optimizer: sgd
  - batch_size: "128"
  - aug: crop_flip
  - extra_data: none
  - early_stop: "on"
  - measures: kim2023
  - dataset: cifar10

# The recipe. With the groups above, these decide a run's weights and its id.
eps: 8/255
norm: linf # or l2
steps: 10 # of the training attack
step_size: null # eps/4, or eps if steps is 1
epochs: 200
lr: 0.1
milestones: [0.5, 0.75] # fractions of the epochs, after which lr is multiplied by lr_decay
lr_decay: 0.1
seed: 0
precision: auto # or fp32, bf16
select_on: val # `test` picks the best epoch on test images, and the table says so
keep_epochs: null # a list of epochs, or N for epoch 0 and every Nth
dataset:
  name: ???
  path: null
  train_size: null # all that validation leaves
  val_size: null # a tenth of the training images, at most 1,024
  test_size: null
  limit: null # at most this many training and test images, where their size is null
  split_seed: 0
  mean: null # that of the training split
  std: null
extra_data:
  name: null
  path: null
  size: null

# How models are measured.
probe:
  examples: 5000
  few_examples: 1000 # for the costly measures
  seed: 0
  eps: null # the run's own
  steps: 10
  step_size: null

# Where and how work runs. None of these changes an id.
out: outputs
data_dir: data
device: auto # or cpu, cuda, cuda:1
threads: null
compile: auto # the fastest mode that `calibrate` verified; or false, graph, true
checkpoint_every: 1 # epochs between writes of the state that a run resumes from
eval_batch_size: 256
history_every: 1 # epochs between evaluations on the training and test subsets
history_size: 1024
tensorboard: false
import_paths: [] # folders with your own functions; --config-dir and the current one are added

# Run folders hold the results, so Hydra makes no folder or log of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: .
  job:
    chdir: false
  help:
    template: |
      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      == Settings (key=value) ==
      $CONFIG
