# The expected local dispersion of Tian and Mao, under the model's training attack.
local_dispersion:
  _target_: robustgap.measures.local_dispersion
  sigma: 0.01  # the paper also uses 0.001 and 0.005
  draws: 8  # attacks an example: enough for the mean; take 250 for sharp histograms
  examples: null  # test examples; null: as many as the costly measures take
  clip: true  # the noisy image, to [0, 1]
  random_start: true
  # Your assumptions about the loss. They enter the bound's terms only.
  lipschitz: 1.0
  loss_bound: 1.0
  failure_probability: 0.05
