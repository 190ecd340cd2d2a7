# TRADES (Zhang et al. 2019).
_target_: robustgap.training.trades
beta: 6
