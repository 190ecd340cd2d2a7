# Adversarial training (Madry et al. 2018).
_target_: robustgap.training.at
