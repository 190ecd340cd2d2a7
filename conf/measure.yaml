defaults:
  - base
  - _self_

run: null # a stored run's id, in place of its settings
