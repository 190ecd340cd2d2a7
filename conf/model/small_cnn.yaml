# Four convs and three dense layers, without batch norm, for 28x28 images.
_target_: robustgap.models.small_cnn
width: 32
activation: relu # relu, silu or gelu
