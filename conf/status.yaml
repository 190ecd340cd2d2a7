defaults:
  - analysis
  - grid
  - _self_

json: false # print one JSON object, for scripts
