# Runs the study in worker processes on this machine.
backend: local
workers: null # by default, one per GPU, or one per core if there is no GPU
runs_per_gpu: 1 # runs that share each GPU at once; `calibrate` finds the best number
