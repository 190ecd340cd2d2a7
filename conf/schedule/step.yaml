# The learning rate is multiplied by lr_decay after each of the milestones.
_target_: robustgap.training.step_decay
warmup: 0 # the fraction of all steps over which the learning rate first rises from 0
