# It takes a study's settings too, so that one list of overrides serves both commands.
defaults:
  - study
  - _self_
