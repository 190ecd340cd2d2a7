# Pre-activation ResNet-50, with bottleneck blocks.
_target_: robustgap.models.preact_resnet
depth: 50
width: 64
raw_shortcut: null # true: a shortcut takes the block's input, before its batch norm and ReLU
final_bn: null # false: there is no batch norm and ReLU before the pooling
activation: relu # relu, silu or gelu
