defaults:
  - base
  - _self_

run: null # a stored run's id, instead of its settings
checkpoint: null # a model trained elsewhere: a safetensors or torch file, or a folder of them
init: null # that model's weights before training, for euclid_init_norm
robustbench: null # a model's name in RobustBench, or a list of names
name: null # the table is written to <out>/reports/<name>/; null means measured-<file name>
