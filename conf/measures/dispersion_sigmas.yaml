# Together with `dispersion`, these are the three noise levels of Tian and Mao.
local_dispersion_0_005:
  _target_: robustgap.measures.local_dispersion
  sigma: 0.005
  draws: 8
  examples: null
local_dispersion_0_001:
  _target_: robustgap.measures.local_dispersion
  sigma: 0.001
  draws: 8
  examples: null
