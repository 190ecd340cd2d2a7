# @package _global_
# The full grid of Kim et al. on 1,024 CIFAR-10 images: 672 trainings and 1,344 models.
# It also runs on a file of such images: dataset=npz dataset.path=FILE.
defaults:
  - override /measures: [kim2023, dispersion, recent]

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
trajectories: true
trajectory_measures: [ # chosen by their cost
  path_norm, log_prod_of_spec, log_prod_of_fro, euclid_init_norm,
  average_ce, average_ce_pgd, inverse_margin, inverse_margin_pgd, prob_margin, prob_margin_pgd,
  pacbayes_flat_pgd, estimated_sharpness_pgd, estimated_inv_sharpness_pgd, x_grad_norm_pgd,
  local_dispersion, adversarial_certainty, hessian_trace_pgd, weight_curvature_index
]
history_every: 5
history_size: 256
probe:
  examples: 512
  few_examples: 64
