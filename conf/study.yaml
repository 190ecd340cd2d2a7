defaults:
  - analysis
  - grid
  - _self_

dry_run: false # print the plan and its cost, and write nothing
json: false # print the dry run as one JSON object
cancel: false # cancel this study's jobs on SLURM
