"""Building a network from a model's settings, and adding the input normalisation to it."""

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
    """Call a model's function, and pass it `channels`, `size` and `classes` if it takes them."""
    factory = model.load()
    from_data = {"channels": shape[0], "size": tuple(shape[1:]), "classes": classes}
    wanted = inspect.signature(factory).parameters.keys() - model.params.keys()
    net = factory(**{name: value for name, value in from_data.items() if name in wanted})
    if not isinstance(net, nn.Module):
        raise Refusal(f"{model.target} must return an nn.Module, not a {type(net).__name__}.")
    return net
