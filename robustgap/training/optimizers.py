"""SGD and Adam. They call torch's update functions, and keep their state as named tensors.

The classes of `torch.optim` create their state at the first step, which complicates resuming and
CUDA graphs. They also import the compiler, which takes seconds.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from robustgap.config.recipe import OptimizerConfig


class Optimizer(ABC):
    SLOTS: tuple[str, ...]  # the state per parameter. Stored checkpoints use these names.

    def __init__(self, model: nn.Module, settings: OptimizerConfig) -> None:
        self.settings = settings
        self.parameters = dict(model.named_parameters())
        self.state = {
            f"{slot}/{name}": p.new_zeros(()) if slot == "count" else torch.zeros_like(p)
            for slot in self.SLOTS
            for name, p in self.parameters.items()
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update the weights, and set their gradients to None."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        weights: list[Tensor] = [self.parameters[name] for name in gradients]
        if self.settings.weight_decay:  # in place, because torch would copy every gradient
            torch._foreach_add_(list(gradients.values()), weights, alpha=self.settings.weight_decay)
        slots = [[self.state[f"{slot}/{name}"] for name in gradients] for slot in self.SLOTS]
        self.update(weights, list(gradients.values()), slots, lr)
        for weight in weights:
            weight.grad = None

    @abstractmethod
    def update(self, weights: list, gradients: list, slots: list[list], lr: float) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])


class SGD(Optimizer):
    SLOTS = ("momentum",)

    def update(self, weights: list, gradients: list, slots: list[list], lr: float) -> None:
        sgd(
            weights, gradients, slots[0], lr=lr, momentum=self.settings.momentum or 0,
            dampening=0, nesterov=False, weight_decay=0, maximize=False, foreach=True,
        )  # fmt: skip


class Adam(Optimizer):
    SLOTS = ("mean", "square", "count")

    def update(self, weights: list, gradients: list, slots: list[list], lr: float) -> None:
        means, squares, counts = slots
        adam(
            weights, gradients, means, squares, [], counts, lr=lr, beta1=0.9, beta2=0.999, eps=1e-8,
            amsgrad=False, weight_decay=0, maximize=False, foreach=True,
            capturable=weights[0].is_cuda,
        )  # fmt: skip


def create_optimizer(model: nn.Module, settings: OptimizerConfig) -> Optimizer:
    return (SGD if settings.algorithm == "sgd" else Adam)(model, settings)
