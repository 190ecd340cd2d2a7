# N-FGSM with half of the usual noise.
_target_: robustgap.training.nfgsm
uses_steps: false
noise: 1
