defaults:
  - analysis
  - grid
  - _self_

json: false
