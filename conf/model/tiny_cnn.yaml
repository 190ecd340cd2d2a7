# For a CPU: `depth` convs with batch norm, then one linear layer.
_target_: robustgap.models.tiny_cnn
depth: 2
width: 16
activation: relu # relu, silu or gelu
