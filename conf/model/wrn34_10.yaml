# Wide ResNet 34-10.
_target_: robustgap.models.wide_resnet
depth: 34
width: 10
activation: relu # relu, silu or gelu
