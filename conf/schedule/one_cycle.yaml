# A linear rise to lr over 40% of the steps, and a linear fall to 0.
_target_: robustgap.training.one_cycle
warmup: 0 # must stay 0, because this schedule has its own rise
