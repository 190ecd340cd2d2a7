"""Local dispersion and the bound that it enters: equations 9 to 12 of Tian and Mao."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robustgap import attacks
from robustgap.config import Attack
from robustgap.config.schema import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TwoOrMore,
    validated,
)
from robustgap.measures.numerics import mean
from robustgap.measures.probe import Probe
from robustgap.store.values import Value


@validated
def local_dispersion(
    probe: Probe,
    sigma: NonNegativeFloat = 0.01,
    draws: TwoOrMore = 8,
    examples: PositiveInt | None = None,
    clip: bool = True,
    random_start: bool = True,
    lipschitz: NonNegativeFloat = 1.0,
    loss_bound: NonNegativeFloat = 1.0,
    failure_probability: Annotated[PositiveFloat, Field(lt=1)] = 0.05,
) -> Value:
    """Twice the summed per-pixel variance of Q(x + noise, y), averaged over test examples."""
    count = examples or probe.sampling.few_examples
    assumed = {
        "lipschitz": lipschitz,
        "loss_bound": loss_bound,
        "failure_probability": failure_probability,
    }
    attack = probe.training_attack or probe.attack

    def offsets(x: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(x.shape, generator=generator)
        return torch.stack([sigma * noise, attacks.uniform_start(x, attack, generator)], 1)

    def dispersion(index: Tensor) -> Tensor:
        x, y = probe.test.batch(index)
        probe.forward(x)  # NaN logits would pass for an attack that moves nothing
        centre = torch.zeros_like(x, dtype=torch.float64)
        squares = torch.zeros_like(centre)
        for draw in range(draws):
            noise, start = probe.noise(offsets, index, "local_dispersion", draw).unbind(1)
            noisy = (x + noise).clamp(0, 1) if clip else x + noise
            objective = attacks.cross_entropy(y)
            attacked = probe.ascend(noisy, objective, attack, start if random_start else None)
            step = attacked - centre  # Welford's running variance
            centre += step / (draw + 1)
            squares += step * (attacked - centre)
        return 2 * squares.flatten(1).sum(1) / (draws - 1)

    values = torch.cat([dispersion(index) for index in probe.split(probe.order("test")[:count])])
    value = mean(values)
    terms = _bound(value.value, len(probe.train), probe.networks.shape.numel(), attack, **assumed)
    return replace(
        value,
        details={"sigma": sigma, "draws": draws, **assumed, **terms},
        per_example=tuple(float(f"{one:.6g}") for one in values.tolist()),
    )


def _bound(
    dispersion: float,
    m: int,
    d: int,
    attack: Attack,
    lipschitz: float,
    loss_bound: float,
    failure_probability: float,
) -> dict[str, float]:
    """The three terms whose sum bounds the gap, for `m` training examples of dimension `d`."""
    radius = attack.eps * (math.sqrt(d) if attack.norm == "linf" else 1)  # of the ball, in L2
    return {
        "bound_dispersion": 2 * lipschitz * math.sqrt(dispersion / m),
        "bound_radius": 2 * (lipschitz * radius + loss_bound) / math.sqrt(m),
        "bound_confidence": 2 * loss_bound * math.sqrt(-math.log(failure_probability) / (2 * m)),
    }
