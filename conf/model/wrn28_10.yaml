# Wide ResNet 28-10.
_target_: robustgap.models.wide_resnet
depth: 28
width: 10
activation: relu # relu, silu or gelu
