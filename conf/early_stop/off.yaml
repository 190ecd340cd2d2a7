checkpoint: last
