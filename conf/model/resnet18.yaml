# ResNet-18 in its CIFAR form.
_target_: robustgap.models.resnet
depth: 18
width: 64
activation: relu # relu, silu or gelu
