# Any architecture of timm, with random initial weights. It needs the timm extra.
# Add further arguments of timm.create_model with `+model.NAME=VALUE`.
_target_: robustgap.models.timm_model
name: null # such as resnet18 or convnext_atto
activation: null # null keeps the architecture's own
