# For a CPU: a vision transformer on 4 by 4 patches per image. It trains best with optimizer=adamw.
_target_: robustgap.models.tiny_vit
depth: 2
width: 32
heads: 4
activation: gelu # relu, silu or gelu
