# Jobs on SLURM. A null setting sends no flag. launch/cluster/example.yaml is a fuller site file.
backend: slurm

# What each job asks for.
gres: gpu:1 # left out under device=cpu, and for the report
time: "12:00:00" # of one allocation; a job that needs longer requeues itself
partition: null
account: null
qos: null
constraint: null
cpus: null # one for each of runs_per_gpu
mem: null
flags: {} # any other sbatch option, by its long name
setup: [] # shell lines that run before Python
runs_per_gpu: 1 # runs that share the job's GPU at once; `calibrate` finds the best number

# Exceptions to those.
models: {} # by model, as in {wrn34_10: {mem: 48G}}
measure: {}
report:
  time: 60

runs_per_job: null # 8 for tiny runs, otherwise 1; at least runs_per_gpu
max_jobs: null # the most jobs that you may have in the queue; runs are packed to fit
max_array: null # the most jobs in an array; the site's limit by default
parallel: null # the most jobs of one array that run at once
hold: false
warning_seconds: 180 # before the time limit, to end the epoch in
max_stalls: 3 # give up after so many allocations in a row that store nothing
submit_seconds: 120 # how long to wait for SLURM to take an array
