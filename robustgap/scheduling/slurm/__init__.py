"""Studies on SLURM: laid out as arrays, submitted through Submitit, and followed by name."""
