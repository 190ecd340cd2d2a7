"""How far the logits move inside the attack's ball: equations 16 and 17 of Kim et al."""

from collections.abc import Iterator

import torch
from torch import Tensor

from robustgap import attacks
from robustgap.config import checks
from robustgap.measures.numerics import Undefined
from robustgap.measures.probe import Probe


def kl_divergence(probe: Probe) -> Tensor:
    values = []
    for x, clean, start in _batches(probe, "kl_divergence"):
        moved = probe.ascend(x, attacks.divergence_from(clean), probe.attack, start)
        values.append(attacks.kl(clean.double(), probe.forward(moved).double()))
    return torch.cat(values)


def local_lip(probe: Probe, ascend: str = "numerator") -> Tensor:
    whole_ratio = checks.choice("ascend", ascend, ("numerator", "ratio")) == "ratio"

    def ratios(x: Tensor, clean: Tensor, start: Tensor) -> Tensor:
        def distance(point: Tensor) -> Tensor:
            return (point - x).flatten(1).abs().amax(1)

        def change(point: Tensor) -> Tensor:
            moved = probe.networks.attacked(point) - clean
            return moved / distance(point).clamp(min=1e-12)[:, None] if whole_ratio else moved

        point = probe.ascend(x, lambda moved: moved.abs().sum(1), probe.attack, start, change)
        numerator = (probe.forward(point).double() - clean).abs().sum(1)
        return (numerator / distance(point))[distance(point) > 0]

    values = torch.cat([ratios(*batch) for batch in _batches(probe, "local_lip")])
    if not len(values):
        raise Undefined("the attack moved no image")
    return values


def _batches(probe: Probe, name: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Images, their logits, and a small start: at the image itself neither gradient exists."""
    for index, clean in zip(*map(probe.split, (probe.positions(), probe.logits())), strict=True):
        yield probe.train.batch(index)[0], clean, probe.noise(attacks.gaussian_start, index, name)
