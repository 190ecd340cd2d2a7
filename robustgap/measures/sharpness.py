"""The rise of the loss after one ascent step on the weights: equations 19 and 20 of Kim et al."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robustgap.config.schema import (
    NonNegativeFloat,
    PositiveInt,
    validated,
)
from robustgap.data.images import Images
from robustgap.measures.numerics import Undefined, finite, loss, mean, norm
from robustgap.measures.probe import Probe
from robustgap.store.values import Value


@validated
def estimated_sharpness(
    probe: Probe, pgd: bool = False, rho: NonNegativeFloat = 0.1, batch_size: PositiveInt = 128
) -> Value:
    return _sharpness(probe, pgd, rho, batch_size, adaptive=False)


@validated
def estimated_inv_sharpness(
    probe: Probe, pgd: bool = False, rho: NonNegativeFloat = 0.1, batch_size: PositiveInt = 128
) -> Value:
    return _sharpness(probe, pgd, rho, batch_size, adaptive=True)


@torch.no_grad()
def _sharpness(probe: Probe, pgd: bool, rho: float, batch_size: int, adaptive: bool) -> Value:
    examples = probe.examples(pgd)
    size = min(batch_size, len(examples))
    model, used = probe.networks.scratch(probe.model)
    parameters = list(used.values())
    weights = list(probe.networks.used(probe.model).values())
    # Sharpness grows as the batch shrinks, so a last, smaller batch is left out.
    batches, rises = len(examples) // size, []
    for index in torch.arange(batches * size).split(size):
        batch = examples.take(index)
        before, gradients = _loss_and_gradients(model, parameters, batch, probe.batch_size)
        if adaptive:
            for weight, g in zip(weights, gradients, strict=True):
                g.mul_(weight.abs())
        if (length := norm(gradients)) == 0:
            continue
        for parameter, weight, g in zip(parameters, weights, gradients, strict=True):
            g.copy_(g.double().div_(length))  # in place, as a WRN's layers are large
            parameter.add_(g.mul_(weight.abs()) if adaptive else g, alpha=rho)
        rises.append(probe.map(lambda x, y: loss(model(x), y), batch).mean() - before)
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.copy_(weight)
    if not rises:
        raise Undefined("the gradient is exactly 0, so there is no direction to ascend")
    flags = ("skipped_batches",) if len(rises) < batches else ()
    value = mean(torch.stack(rises))
    return replace(value, n=len(rises) * size, flags=flags, details={"batches": len(rises)})


@torch.enable_grad()
def _loss_and_gradients(
    model: nn.Module, parameters: list[nn.Parameter], batch: Images, at_once: int
) -> tuple[Tensor, list[Tensor]]:
    """Of the batch's mean loss, summed over pieces that fit in memory."""
    losses = []
    totals = [torch.zeros_like(p) if p.grad is None else p.grad.zero_() for p in parameters]
    for parameter, total in zip(parameters, totals, strict=True):
        parameter.grad = total
    for x, y in batch.batches(at_once):
        part = loss(finite(model(x)), y).sum() / len(batch)
        part.backward(inputs=parameters)  # adds to `totals`, one layer at a time
        losses.append(part.detach())
    return torch.stack(losses).sum(), totals
