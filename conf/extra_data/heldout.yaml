# Training images of the same dataset that the run's splits leave unused.
name: heldout
