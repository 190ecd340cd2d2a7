# A site file. Copy it to mysite.yaml in this folder, keep what you need, and give cluster=mysite:
#   launch/reproduce_paper.sh cluster=mysite
#   robustgap study --config-dir launch study=kim2023 cluster=mysite
# Every name and number here is an example. conf/cluster/slurm.yaml lists all the settings.
defaults:
  - slurm

partition: gpu
account: my-lab
qos: preemptible
gres: gpu:a100:1
time: "08:00:00" # in quotes; a run that needs longer requeues itself
cpus: 4
mem: 24G
flags: # any other sbatch option; `true` for one that takes no value
  nice: 100
setup: # runs before Python, in every job
  - module load cuda

# Some models need more than the rest.
models:
  resnet18:
    runs_per_gpu: 2 # use the value that `robustgap calibrate` recommends
  wrn34_10:
    time: "1-00:00:00"
    mem: 32G

# Measuring is shorter than training, and the report needs no GPU.
measure:
  time: "04:00:00"
report:
  partition: cpu
  qos: null # passes no --qos to sbatch
  mem: 8G
  setup: []

max_jobs: 1000 # the site's limit on one user's jobs; runs share jobs to stay under it
parallel: 32 # the most jobs of one array that run at once, to leave some GPUs for others
