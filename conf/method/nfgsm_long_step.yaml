# N-FGSM with half of the usual noise and a longer step, which trades clean for robust accuracy.
_target_: robustgap.training.nfgsm
uses_steps: false
noise: 1
alpha: 1.0625 # a step of 8.5/255 at an eps of 8/255
