# The settings of all commands that take a study.
defaults:
  - base
  - _self_
  - cluster: local
  - study: null

name: null # the name of the study's folder and report; null means the name of the study's file
paper_grid: false # whether this is the experiment of Kim et al.
induced: null # how the tian_* studies train on induced data
grid: {} # each factor's levels, as in 'grid.method=[at,trades]'
