"""Training methods. Each is `f(model, x, y, attacker, **settings)`.

A method attacks once and returns a function that computes the batch's loss at the model's
current weights. AWP calls that function twice, so it works with any method.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustgap import attacks
from robustgap.attacks import Network, Size
from robustgap.config import Attack
from robustgap.config.schema import Flag, Weight
from robustgap.errors import Refusal

Loss = Callable[[], Tensor]


@dataclass(frozen=True)
class Attacker:
    """Makes adversarial examples with the run's attack, against its network in eval mode."""

    network: Network
    attack: Attack
    exact: Network  # the same network in float32

    def with_eps(self, eps: Size, step_size: Size | None = None) -> "Attacker":
        """An attacker with another radius: a number, or a tensor with one for each example.

        By default, the step size keeps its ratio to eps.
        """
        if not isinstance(eps, Tensor) and not (isinstance(eps, Real) and eps >= 0):
            raise Refusal(f"with_eps takes a tensor or a number of at least 0, not {eps!r:.40}.")
        if step_size is None:
            usual = self.attack
            if isinstance(usual.eps, Tensor) or not usual.eps:  # there is no ratio to keep
                usual = Attack.of(1.0, usual.steps)
            step_size = eps * (usual.step_size / usual.eps)
        sizes: dict[str, Any] = {"eps": eps, "step_size": step_size}
        return replace(self, attack=replace(self.attack, **sizes))

    def cross_entropy(self, x: Tensor, y: Tensor) -> Tensor:
        start = attacks.uniform_start(x, self.attack, None)
        return attacks.pgd(self.network, x, attacks.cross_entropy(y), self.attack, start)

    def kl(self, x: Tensor) -> Tensor:
        network = self.exact if kl_needs_float32(self.attack) else self.network
        with torch.no_grad(), attacks.evaluating(network):
            objective = attacks.divergence_from(network(x))
        return attacks.pgd(network, x, objective, self.attack, attacks.gaussian_start(x, None))


def kl_needs_float32(attack: Attack) -> bool:
    # The random start is about as small as bfloat16's rounding, which blurs the direction of the
    # first step. Later steps correct that, but a one-step attack would stay weak.
    return attack.steps == 1


def attacks_live_model(method: partial[Loss], attack: Attack | None) -> bool:
    """Whether this method never uses the frozen copy, which then needs no refreshing."""
    if method.func is trades and attack:
        return kl_needs_float32(attack)
    return method.func is at and bool(method.keywords.get("train_mode"))


def standard(
    model: Network, x: Tensor, y: Tensor, attacker: None, label_smoothing: float = 0
) -> Loss:
    return lambda: F.cross_entropy(model(x), y, label_smoothing=label_smoothing)


def at(
    model: Network,
    x: Tensor,
    y: Tensor,
    attacker: Attacker,
    label_smoothing: float = 0,
    train_mode: Flag = False,
) -> Loss:
    """Adversarial training (Madry et al. 2018).

    With `train_mode`, the attack uses the batch's own statistics, and updates the running ones.
    """
    if train_mode:  # a plain function, because `pgd` puts a module in eval mode
        attacker = replace(attacker, network=lambda images: model(images))
    adversarial = attacker.cross_entropy(x, y)
    return standard(model, adversarial, y, None, label_smoothing)


def nfgsm(
    model: Network,
    x: Tensor,
    y: Tensor,
    attacker: Attacker,
    noise: Weight = 2,
    label_smoothing: float = 0,
    clip_start: bool = True,
    alpha: Weight = 1,
) -> Loss:
    """One gradient step from strong noise, with no projection (de Jorge et al. 2022)."""
    step = attacks.per_example(alpha * attacker.attack.eps, x)
    noisy = x + attacks.uniform_start(x, Attack.of(noise * attacker.attack.eps), None)
    if clip_start:
        noisy.clamp_(0, 1)
    with attacks.evaluating(attacker.network):
        gradient = attacks.input_gradient(attacker.network, noisy, attacks.cross_entropy(y))
    return standard(model, (noisy + step * gradient.sign()).clamp(0, 1), y, None, label_smoothing)


def trades(
    model: Network,
    x: Tensor,
    y: Tensor,
    attacker: Attacker,
    beta: Weight = 6,
    label_smoothing: float = 0,
) -> Loss:
    """The clean loss plus `beta` times the KL divergence under attack (Zhang et al. 2019)."""
    adversarial = attacker.kl(x)

    def loss() -> Tensor:
        clean = model(x)
        fit = F.cross_entropy(clean, y, label_smoothing=label_smoothing)
        return fit + beta * attacks.kl(clean, model(adversarial)).mean()

    return loss


def mart(
    model: Network,
    x: Tensor,
    y: Tensor,
    attacker: Attacker,
    beta: Weight = 6,
    label_smoothing: float = 0,
) -> Loss:
    """Misclassification-aware adversarial training (Wang et al. 2020)."""
    adversarial = attacker.cross_entropy(x, y)

    def loss() -> Tensor:
        clean, attacked = model(x), model(adversarial)
        p_best_wrong = attacked.softmax(1).scatter(1, y[:, None], 0.0).amax(1)
        weight = 1 - clean.softmax(1).gather(1, y[:, None]).squeeze(1)
        terms = beta * attacks.kl(clean, attacked) * weight - torch.log(1.0001 - p_best_wrong)
        return F.cross_entropy(attacked, y, label_smoothing=label_smoothing) + terms.mean()

    return loss
