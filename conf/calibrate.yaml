# `calibrate` accepts the settings of `study`, so that the same overrides work for both.
defaults:
  - study
  - _self_

minutes: 8 # the time limit for one device
