# Runs the study in SLURM jobs. If a setting is null, no flag for it is passed to sbatch.
# launch/cluster/example.yaml is an example of a site file.
backend: slurm

# What each job asks for.
gres: gpu:1 # not requested with device=cpu, or by the report job
time: "12:00:00" # per allocation; a job that needs longer requeues itself
partition: null
account: null
qos: null
constraint: null
cpus: null # by default, as many as runs_per_gpu
mem: null
flags: {} # any other sbatch option, by its long name
setup: [] # shell lines that run before Python
runs_per_gpu: 1 # runs that share the job's GPU at once; `calibrate` finds the best number

# Different values of the settings above for one model, the measure jobs or the report job.
models: {} # by model, as in {wrn34_10: {mem: 48G}}
measure: {}
report:
  time: 60

runs_per_job: null # by default, 8 for tiny runs and 1 for others; always at least runs_per_gpu
max_jobs: null # the most jobs that you may have in the queue; runs are packed to fit
max_array: null # the most jobs in an array; the site's limit by default
parallel: null # the most jobs of one array that run at once
hold: false
warning_seconds: 180 # how long before the time limit a job is warned, so that it can finish its epoch
max_stalls: 3 # give up after this many allocations in a row that save nothing
submit_seconds: 120 # how long to wait for SLURM to accept an array
