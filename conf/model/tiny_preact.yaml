# For a CPU: a stem and `depth - 1` pre-activation blocks.
_target_: robustgap.models.tiny_preact
depth: 2
width: 16
activation: relu # relu, silu or gelu
