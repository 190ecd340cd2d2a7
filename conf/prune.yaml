defaults:
  - base
  - _self_

name: null # the study, or several with commas between them
weights: [best, last, kept] # the checkpoints to remove; `init` goes with the last of them
where: null # only the runs whose rows all match, as in where='gap < 5'
confirm: false # true removes the files; false only shows what would be removed
