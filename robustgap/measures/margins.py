"""The loss, the margins and the certainty: all are read from the logits."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from robustgap import attacks
from robustgap.config import Attack
from robustgap.config.schema import ANY_CASE, NonNegativeFloat, PositiveInt, TwoOrMore, validated
from robustgap.measures.numerics import Undefined, loss
from robustgap.measures.probe import Probe
from robustgap.store.values import Value

Squash = Annotated[Literal["softmax", "sigmoid"], ANY_CASE]


def average_ce(probe: Probe, pgd: bool = False) -> Tensor:
    """The cross-entropy of each example."""
    return loss(probe.logits(pgd), probe.examples().y)


@validated
def prob_margin(probe: Probe, pgd: bool = False, squash: Squash = "softmax") -> Tensor:
    """For each example, the probability of its label minus the largest other probability."""
    p, index = _probabilities(probe.logits(pgd), squash), probe.examples().y[:, None]
    return p.gather(1, index)[:, 0] - p.scatter(1, index, -math.inf).amax(1)


@validated
def inverse_margin(
    probe: Probe,
    pgd: bool = False,
    percentile: Annotated[NonNegativeFloat, Field(lt=100)] = 10,
    squash: Squash = "softmax",
) -> Value:
    """1 / margin^2, where the margin is the given percentile of `prob_margin`."""
    margins = prob_margin(probe, pgd, squash).cpu().numpy()
    margin = float(np.percentile(margins, percentile))
    value = 1 / margin**2 if margin**2 else math.inf
    return Value(value, n=len(margins), details={"margin": margin})


@validated
def boundary_thickness(
    probe: Probe,
    eps: NonNegativeFloat = 1.0,
    steps: PositiveInt = 10,
    step_size: NonNegativeFloat = 0.2,
    low: float = 0.0,
    high: float = 0.75,
    points: TwoOrMore = 128,
    squash: Squash = "softmax",
) -> Tensor:
    """The length of the part of the line from x to an L2 attack on x where low < p_i - p_j < high.

    i and j are the predicted classes at the two ends. Examples with i = j are left out.
    """
    attack = Attack(eps, steps, step_size, "l2")
    along = torch.linspace(0, 1, points, device=probe.device)
    thicknesses = []
    for x, _ in probe.examples(few=True).batches(probe.batch_size):
        before = probe.forward(x).argmax(1)
        attacked = probe.ascend(x, attacks.cross_entropy(before), attack)
        after = probe.forward(attacked).argmax(1)
        changed = (before != after).nonzero()[:, 0]
        inside = torch.zeros(len(x), dtype=torch.float64, device=probe.device)
        # Evaluate all (example, point) pairs, one batch at a time.
        for pairs in probe.split(torch.arange(len(changed) * points, device=probe.device)):
            row, share = changed[pairs // points], along[pairs % points].view(-1, 1, 1, 1)
            p = _probabilities(probe.networks.fast(x[row].lerp(attacked[row], share)), squash)
            lead = (p.gather(1, before[row, None]) - p.gather(1, after[row, None]))[:, 0]
            inside.index_add_(0, row, ((low < lead) & (lead < high)).double())
        distance = (x - attacked).flatten(1).double().norm(dim=1)
        thicknesses.append((distance * inside / points)[changed])
    values = torch.cat(thicknesses)
    if not len(values):
        raise Undefined("the attack changed no prediction")
    return values


def _probabilities(logits: Tensor, squash: str) -> Tensor:
    return logits.double().softmax(1) if squash == "softmax" else logits.double().sigmoid()


def adversarial_certainty(probe: Probe) -> Tensor:
    """The variance of each attacked example's logits across the classes (Zhang et al. 2023)."""
    return probe.logits(pgd=True).double().var(1, correction=0)
