# Gradient alignment (Andriushchenko and Flammarion 2020).
_target_: robustgap.training.grad_align
weight: 0.2
