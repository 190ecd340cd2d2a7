"""SGD and Adam, with their whole state as named tensors.

These call torch's own update functions. Its optimizer classes would create the state lazily,
which complicates resuming and CUDA graphs, and they import the compiler, which takes seconds.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from robustgap.config.recipe import Optimizer

SLOTS = {"sgd": ("momentum",), "adam": ("mean", "square", "count")}


class Descent:
    def __init__(self, model: nn.Module, settings: Optimizer) -> None:
        self.settings = settings
        self.parameters = dict(model.named_parameters())
        self.state = {
            f"{slot}/{name}": p.new_zeros(()) if slot == "count" else torch.zeros_like(p)
            for slot in SLOTS[settings.algorithm]
            for name, p in self.parameters.items()
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Follow the gradients, and drop them."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        weights: list[Tensor] = [self.parameters[name] for name in gradients]
        if self.settings.weight_decay:  # in place: torch would copy every gradient for this
            torch._foreach_add_(list(gradients.values()), weights, alpha=self.settings.weight_decay)

        def slot(kind: str) -> list:
            return [self.state[f"{kind}/{name}"] for name in gradients]

        if self.settings.algorithm == "sgd":
            sgd(
                weights, list(gradients.values()), slot("momentum"),
                lr=lr, momentum=self.settings.momentum or 0, dampening=0, nesterov=False,
                weight_decay=0, maximize=False, foreach=True,
            )  # fmt: skip
        else:
            adam(
                weights, list(gradients.values()), slot("mean"), slot("square"), [], slot("count"),
                lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False,
                weight_decay=0, maximize=False, foreach=True,
                capturable=weights[0].is_cuda,
            )  # fmt: skip
        for weight in weights:
            weight.grad = None
