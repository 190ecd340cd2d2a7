"""The built-in architectures. They take normalised images: see `with_normalization`."""

from robustgap.models.builder import Normalize, build, with_normalization
from robustgap.models.resnets import preact_resnet, resnet, wide_resnet
from robustgap.models.small_nets import small_cnn, tiny_cnn, tiny_preact, tiny_resnet

__all__ = [
    "Normalize",
    "build",
    "preact_resnet",
    "resnet",
    "small_cnn",
    "tiny_cnn",
    "tiny_preact",
    "tiny_resnet",
    "wide_resnet",
    "with_normalization",
]
