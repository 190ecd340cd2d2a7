# It takes a study's settings, so that one list of overrides serves both commands.
defaults:
  - study
  - _self_

minutes: 8 # the time limit for one device
