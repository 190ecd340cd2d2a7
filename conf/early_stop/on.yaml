# Uses the epoch with the highest PGD-10 accuracy on the validation split.
checkpoint: best
