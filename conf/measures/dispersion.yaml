# The expected local dispersion of Tian and Mao, under the model's training attack.
local_dispersion:
  _target_: robustgap.measures.local_dispersion
  sigma: 0.01  # the paper also uses 0.001 and 0.005
  draws: 8  # attacks per example: 8 is enough for the mean; use 250 for precise histograms
  examples: null  # the number of test examples; null means probe.few_examples
  clip: true  # clip the noisy image to [0, 1]
  random_start: true
  # Your assumptions about the loss. They change only the terms of the bound.
  lipschitz: 1.0
  loss_bound: 1.0
  failure_probability: 0.05
