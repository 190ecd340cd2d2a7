"""From a model's settings to a network that takes images in [0, 1]."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robustgap.config import Component
from robustgap.errors import Refusal


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def with_normalization(net: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    return nn.Sequential(OrderedDict(normalize=Normalize(mean, std), model=net))


def build(model: Component, shape: Sequence[int], classes: int) -> nn.Module:
    """Call a model's factory, passing whichever of `channels`, `size` and `classes` it names."""
    factory = model.load()
    facts = {"channels": shape[0], "size": tuple(shape[1:]), "classes": classes}
    wanted = inspect.signature(factory).parameters.keys() - model.params.keys()
    net = factory(**{name: fact for name, fact in facts.items() if name in wanted})
    if not isinstance(net, nn.Module):
        raise Refusal(f"{model.target} returned a {type(net).__name__}; it must give an nn.Module.")
    return net
