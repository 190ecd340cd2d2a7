# What the commands that take a study share.
defaults:
  - base
  - _self_
  - cluster: local
  - study: null

name: null # of the study's folder and report; the study's own by default
paper_grid: false # whether this is the experiment of Kim et al.
induced: null # how the tian_* studies train on induced data
grid: {} # factor: [levels], for any group or key of the recipe
