# It takes a study's settings, so that one list of overrides serves both commands.
defaults:
  - study
  - _self_

minutes: 8 # the most that it takes on one device
