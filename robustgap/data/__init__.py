"""Datasets: reading, preparing, splitting, and serving batches from the device."""
