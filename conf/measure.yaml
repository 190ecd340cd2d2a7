defaults:
  - base
  - _self_

run: null # a stored run's id, in place of its settings

# Or a model that was trained elsewhere.
checkpoint: null # a safetensors or torch file, or a folder of them
init: null # its weights before training, for euclid_init_norm
robustbench: null # a model's name in RobustBench, or a list of names
name: null # the table goes to <out>/reports/<name>/; null: measured-<the file's name>
