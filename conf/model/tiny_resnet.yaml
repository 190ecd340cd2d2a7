# For a CPU: a stem and `depth - 1` residual blocks.
_target_: robustgap.models.tiny_resnet
depth: 2
width: 16
activation: relu # relu, silu or gelu
