"""How far the logits move inside the attack's ball: equations 16 and 17 of Kim et al."""

from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from torch import Tensor

from robustgap import attacks
from robustgap.config.schema import ANY_CASE, validated
from robustgap.measures.numerics import Undefined
from robustgap.measures.probe import Probe


def kl_divergence(probe: Probe) -> Tensor:
    """For each example, the largest KL(p(x) || p(x')) that PGD finds in the attack's ball."""
    values = []
    for x, clean, start in _batches(probe, "kl_divergence"):
        moved = probe.ascend(x, attacks.divergence_from(clean), probe.attack, start)
        values.append(attacks.kl(clean.double(), probe.forward(moved).double()))
    return torch.cat(values)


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
        return (numerator / distance(point))[distance(point) > 0]

    values = torch.cat([ratios(*batch) for batch in _batches(probe, "local_lip")])
    if not len(values):
        raise Undefined("the attack moved no image")
    return values


def _batches(probe: Probe, name: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Images, logits and small random starts, because at x itself PGD has no gradient to follow."""
    for index, clean in zip(*map(probe.split, (probe.positions(), probe.logits())), strict=True):
        yield probe.train.batch(index)[0], clean, probe.noise(attacks.gaussian_start, index, name)
