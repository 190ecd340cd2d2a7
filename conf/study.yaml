defaults:
  - analysis
  - grid
  - _self_

dry_run: false # print the plan, and write nothing
cancel: false # cancel this study's jobs on SLURM
