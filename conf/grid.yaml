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
trajectories: false # also measure the kept epochs, to track and to forecast the gap
trajectory_measures: null # the measures of kept epochs, as in [average_ce_pgd]; null means all
budget: # run only a balanced part of the grid
  runs: null # the number of trainings
  hours: null # the device hours for training and measuring, as `calibrate` prices them
  seed: 0 # picks another balanced order
