"""One training step. Nothing in it waits for the device."""

from collections.abc import Callable

from torch import Tensor, nn

from robustgap.attacks import Network
from robustgap.config.recipe import Recipe
from robustgap.devices import autocast
from robustgap.models.frozen import quick_copy
from robustgap.training.awp import awp_backward
from robustgap.training.descent import Descent
from robustgap.training.methods import Attacker


class Step:
    def __init__(self, model: nn.Module, recipe: Recipe, precision: str, example: Tensor) -> None:
        self.model, self.recipe, self.precision = model, recipe, precision
        self.method = recipe.method.load(supplied=("model", "x", "y", "attacker"))
        self.descent = Descent(model, recipe.optimizer)
        self.frozen = quick_copy(model, example, precision)
        # The two networks as the step calls them; compiling replaces these.
        self.trained: Network = self._forward
        self.attacked: Network = self.frozen
        self.replay: Callable[[Tensor, Tensor], Tensor] | None = None  # `backward`, as recorded

    def __call__(self, x: Tensor, y: Tensor, lr: float) -> Tensor:
        loss = (self.replay or self.backward)(x, y)
        self.descent.step(lr)
        return loss

    def backward(self, x: Tensor, y: Tensor) -> Tensor:
        """Attack, and leave the gradient to descend in `.grad`."""
        attacker = None
        if self.recipe.attack:
            self.frozen.refresh()
            attacker = Attacker(self.attacked, self.recipe.attack, self.model)
        loss = self.method(self.trained, x, y, attacker)
        if self.recipe.optimizer.rho:
            return awp_backward(self.model, loss, self.recipe.optimizer.rho)
        value = loss()
        value.backward()
        return value.detach()

    def _forward(self, x: Tensor) -> Tensor:
        with autocast(x.device, self.precision):
            return self.model(x).float()
