"""Runs a plan on this machine or on SLURM. Only `stages` imports torch when it is loaded."""
