# Pre-activation ResNet-50, with bottleneck blocks.
_target_: robustgap.models.preact_resnet
depth: 50
width: 64
