# @package _global_
# A file with x_train, y_train, x_test and y_test. Give dataset.path.
dataset:
  name: npz
  path: null
