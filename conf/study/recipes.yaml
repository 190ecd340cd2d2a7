# @package _global_
# Do the measures still predict the gap under today's recipes? 48 trainings and 96 models.
grid:
  method: [at, trades]
  schedule: [step, cosine]
  averaging: [none, ema]
  label_smoothing: [0, 0.1]
  early_stop: ["on", "off"]
  seed: [0, 1, 2]
