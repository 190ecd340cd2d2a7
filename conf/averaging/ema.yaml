# An exponential moving average of the weights is validated, stored and measured.
decay: 0.995
