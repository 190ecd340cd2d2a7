# Long-lived workers on this machine.
backend: local
workers: null # one for each GPU or, without any, for each core
runs_per_gpu: 1 # runs that share each GPU at once; `calibrate` finds the best number
