# Cross-entropy on clean images.
_target_: robustgap.training.standard
attacks: false # so `steps` and `step_size` stay out of the run's id
