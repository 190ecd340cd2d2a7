# @package _global_
# Images in train/<class>/, and in test/<class>/ or val/<class>/. Give dataset.path.
dataset:
  name: folder
  path: null
