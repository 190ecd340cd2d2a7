"""Getting a plan done: here or on SLURM. Only `work` imports torch."""
