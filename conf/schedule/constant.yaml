_target_: robustgap.training.constant
warmup: 0 # the fraction of all steps over which the learning rate first rises from 0
