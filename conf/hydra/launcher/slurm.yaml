# The settings of `-m hydra/launcher=submitit_slurm`. Change one like this: hydra.launcher.partition=gpu
_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher
submitit_folder: ${hydra.sweep.dir}
name: robustgap-${hydra.job.config_name}
gres: gpu:1
timeout_min: 720
partition: null
account: null
qos: null
constraint: null
exclude: null
comment: null
cpus_per_task: null
gpus_per_node: null
mem_gb: null
setup: null
array_parallelism: 256
signal_delay_s: 120
max_num_timeout: 30 # how often a job may requeue at the time limit; it resumes from its last checkpoint
stderr_to_stdout: true
additional_parameters:
  requeue: true
