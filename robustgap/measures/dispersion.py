"""Local dispersion, and the bound on the gap that uses it: equations 9 to 12 of Tian and Mao."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robustgap import attacks
from robustgap.config import schema
from robustgap.measures.numerics import mean
from robustgap.measures.probe import Probe
from robustgap.store.values import Value


@schema.validated
def local_dispersion(
    probe: Probe,
    sigma: schema.NonNegativeFloat = 0.01,
    draws: schema.TwoOrMore = 8,
    examples: schema.PositiveInt | None = None,
    clip: bool = True,
    random_start: bool = True,
    lipschitz: schema.NonNegativeFloat = 1.0,
    loss_bound: schema.NonNegativeFloat = 1.0,
    failure_probability: Annotated[schema.PositiveFloat, Field(lt=1)] = 0.05,
) -> Value:
    """How far apart the attack Q moves two noisy copies of a test image, in squared L2 distance.

    It is computed as twice the variance of Q(x + noise, y), summed over the pixels.
    """
    count = examples or probe.sampling.few_examples
    attack = probe.training_attack or probe.attack

    def offsets(x: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(x.shape, generator=generator)
        return torch.stack([sigma * noise, attacks.uniform_start(x, attack, generator)], 1)

    def dispersion(index: Tensor) -> Tensor:
        x, y = probe.test.batch(index)
        probe.forward(x)  # checks for NaN logits, which would look like an attack with no effect
        running_mean = torch.zeros_like(x, dtype=torch.float64)
        squares = torch.zeros_like(running_mean)
        for draw in range(draws):
            noise, start = probe.noise(offsets, index, "local_dispersion", draw).unbind(1)
            noisy = (x + noise).clamp(0, 1) if clip else x + noise
            objective = attacks.cross_entropy(y)
            attacked = probe.ascend(noisy, objective, attack, start if random_start else None)
            delta = attacked - running_mean  # Welford's running variance
            running_mean += delta / (draw + 1)
            squares += delta * (attacked - running_mean)
        return 2 * squares.flatten(1).sum(1) / (draws - 1)

    values = torch.cat([dispersion(index) for index in probe.split(probe.order("test")[:count])])
    value = mean(values)
    # The sum of the three `bound_` terms is an upper bound on the gap. m and d are as in the paper.
    m, d = len(probe.train), probe.networks.shape.numel()
    l2_radius = attack.eps * (math.sqrt(d) if attack.norm == "linf" else 1)
    details = {
        "sigma": sigma,
        "draws": draws,
        "lipschitz": lipschitz,
        "loss_bound": loss_bound,
        "failure_probability": failure_probability,
        "bound_dispersion": 2 * lipschitz * math.sqrt(value.value / m),
        "bound_radius": 2 * (lipschitz * l2_radius + loss_bound) / math.sqrt(m),
        "bound_confidence": 2 * loss_bound * math.sqrt(-math.log(failure_probability) / (2 * m)),
    }
    per_example = tuple(float(f"{number:.6g}") for number in values.tolist())
    return replace(value, details=details, per_example=per_example)
