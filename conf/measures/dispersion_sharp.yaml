# For histograms: many draws on fewer examples, so that each example's value is precise.
local_dispersion_sharp:
  _target_: robustgap.measures.local_dispersion
  sigma: 0.01
  draws: 250
  examples: 500
