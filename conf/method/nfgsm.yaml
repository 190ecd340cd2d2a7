# N-FGSM (de Jorge et al. 2022).
_target_: robustgap.training.nfgsm
uses_steps: false # so `steps` and `step_size` stay out of the run's id
noise: 2 # the radius of the random start, in multiples of eps
clip_start: null # null or true: clip the noisy image to [0, 1] before the gradient is taken
