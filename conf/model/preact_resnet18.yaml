# Pre-activation ResNet-18.
_target_: robustgap.models.preact_resnet
depth: 18
width: 64
