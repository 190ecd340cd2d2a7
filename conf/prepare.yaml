# `prepare` accepts the settings of `study`, so that the same overrides work for both.
defaults:
  - study
  - _self_
