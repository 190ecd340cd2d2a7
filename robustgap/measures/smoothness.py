"""How far the logits move inside the attack's ball: equations 16 and 17 of Kim et al."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from torch import Tensor

from robustgap import attacks
from robustgap.config.schema import ANY_CASE, validated
from robustgap.measures.numerics import Undefined
from robustgap.measures.probe import Probe


def kl_divergence(probe: Probe) -> Tensor:
    """For each example, the largest KL(p(x) || p(x')) that PGD finds in the attack's ball."""

    def divergences(x: Tensor, clean: Tensor, start: Tensor) -> Tensor:
        moved = probe.ascend(x, attacks.divergence_from(clean), probe.attack, start)
        return attacks.kl(clean.double(), probe.forward(moved).double())

    return _largest(probe, "kl_divergence", divergences)


@validated
def local_lip(
    probe: Probe, ascend: Annotated[Literal["numerator", "ratio"], ANY_CASE] = "numerator"
) -> Tensor:
    """For each example, |z(x) - z(x')|_1 / |x - x'|_inf, where z are logits and PGD finds x'."""

    def ratios(x: Tensor, clean: Tensor, start: Tensor) -> Tensor:
        def distance(point: Tensor) -> Tensor:
            return (point - x).flatten(1).abs().amax(1)

        def change(point: Tensor) -> Tensor:
            moved = probe.networks.attacked(point) - clean
            return moved / distance(point).clamp(min=1e-12)[:, None] if ascend == "ratio" else moved

        point = probe.ascend(x, lambda moved: moved.abs().sum(1), probe.attack, start, change)
        numerator = (probe.forward(point).double() - clean).abs().sum(1)
        return torch.where(distance(point) > 0, numerator / distance(point), -1)

    values = _largest(probe, "local_lip", ratios)
    values = values[values >= 0]
    if not len(values):
        raise Undefined("the attack moved no image")
    return values


def _largest(probe: Probe, name: str, attack: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """Each example's largest `attack(x, logits, start)` over the restarts.

    The starts are small and random, because at x itself PGD has no gradient to follow.
    """
    values = []
    for index, clean in zip(*map(probe.split, (probe.positions(), probe.logits())), strict=True):
        x, starts = probe.train.batch(index)[0], probe.restarts(attacks.gaussian_start, index, name)
        values.append(torch.stack([attack(x, clean, start) for start in starts]).amax(0))
    return torch.cat(values)
