# MART (Wang et al. 2020).
_target_: robustgap.training.mart
beta: 6
