"""Plans a study as SLURM job arrays, submits them with Submitit, and tracks them by job name."""
