"""How much worse the model gets when its weights are perturbed at random."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction

import torch
from torch import Tensor, nn

from robustgap.config.schema import NonNegativeFloat, PositiveFloat, PositiveInt, validated
from robustgap.devices import room
from robustgap.errors import Refusal
from robustgap.measures.numerics import Undefined, finite, loss, norm, wrong
from robustgap.measures.probe import Probe
from robustgap.models.attack_model import AttackModel, FrozenCopy, make_attack_model
from robustgap.models.memory_format import set_memory_format
from robustgap.store.values import Value

KEPT_NOISE_BYTES = 2**29  # the limit on a CPU. It allows ten draws for a ResNet-18.


@validated
def pacbayes_flat(
    probe: Probe,
    pgd: bool = False,
    threshold: PositiveFloat = 0.1,
    draws: PositiveInt = 10,
    lowest: PositiveFloat = 1e-5,
    highest: PositiveFloat = 2.0,
    tolerance: PositiveFloat = 0.02,
) -> Value:
    """1 / the largest std of Gaussian weight noise that raises the error by under `threshold`."""
    passes = _noise_test(probe, pgd, threshold, draws, lambda _, sigma: sigma)
    return _inverse_sigma(probe, passes, lowest, highest, tolerance)


@validated
def pacbayes_mag_flat(
    probe: Probe,
    pgd: bool = False,
    threshold: PositiveFloat = 0.1,
    draws: PositiveInt = 10,
    lowest: PositiveFloat = 1e-5,
    highest: PositiveFloat = 2.0,
    tolerance: PositiveFloat = 0.02,
    floor: NonNegativeFloat = 1e-6,
) -> Value:
    """Like `pacbayes_flat`, but the noise on a weight w has variance (sigma * w)^2 + `floor`."""
    passes = _noise_test(
        probe, pgd, threshold, draws, lambda w, sigma: (sigma * w).square_().add_(floor).sqrt_()
    )
    return _inverse_sigma(probe, passes, lowest, highest, tolerance)


def _inverse_sigma(
    probe: Probe, passes: Callable[[float], bool], lowest: float, highest: float, tolerance: float
) -> Value:
    """1 / the largest sigma for which `passes` is true, found by bisection on a log scale."""
    if lowest >= highest:
        raise Refusal(f"lowest={lowest} must be below highest={highest}.")
    low, high, n = lowest, highest, len(probe.examples(few=True))
    if passes(high):
        return Value(1 / high, n=n, flags=("censored",))
    while high / low > 1 + tolerance:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return Value(1 / low, n=n, flags=("censored",) if low == lowest and not passes(low) else ())


def _noise_test(
    probe: Probe,
    pgd: bool,
    threshold: float,
    draws: int,
    deviation: Callable[[Tensor, float], Tensor | float],
) -> Callable[[float], bool]:
    """A function of sigma: does such noise raise the fused model's error by under `threshold`?"""
    examples = probe.examples(pgd, few=True)
    weights = list(probe.networks.used(probe.networks.fused).values())
    fast, parameters = _writable_fused_copy(probe)
    batches = list(examples.batches(probe.batch_size))
    noise = _gaussian_draws(probe, weights, draws)

    def mistakes(x: Tensor, y: Tensor) -> int:
        logits = fast(x)  # large noise can make the logits overflow, which counts as a mistake
        return int((wrong(logits, y) | ~logits.isfinite().all(1)).sum())

    # Count mistakes exactly, so that rounding cannot decide a rise that equals the threshold.
    allowed = Fraction(str(threshold)) * len(examples)
    limit = draws * (sum(int(wrong(finite(fast(x)), y).sum()) for x, y in batches) + allowed)

    def passes(sigma: float) -> bool:
        total, left = 0, draws * len(examples)
        for draw in range(draws):
            for p, weight, unit in zip(parameters, weights, noise(draw), strict=True):
                p.copy_((unit * deviation(weight, sigma)).add_(weight))
            fast.refresh()
            for x, y in batches:
                total, left = total + mistakes(x, y), left - len(x)
                if total >= limit or total + left < limit:  # the rest cannot change the answer
                    return total < limit
        raise AssertionError("the loop returns at its last batch, or earlier")

    return passes


def _writable_fused_copy(probe: Probe) -> tuple[AttackModel, list[nn.Parameter]]:
    """A fast copy of the fused model, and the parameters to write to before each `refresh`."""
    for channels_last in True, False:  # with channels-last, `fast` and `model` share their weights
        model, used = probe.networks.scratch(probe.networks.fused)
        set_memory_format(model.requires_grad_(False), channels_last)
        fast = make_attack_model(model, probe.networks.x)
        if isinstance(fast, FrozenCopy):
            break
    return fast, list(used.values())


def _gaussian_draws(
    probe: Probe, weights: list[nn.Parameter], draws: int
) -> Callable[[int], Iterable[Tensor]]:
    """A function that returns the i-th noise draw. The draws are cached if they fit in memory."""

    def draw(number: int) -> Iterable[Tensor]:
        return _standard_normal(weights, probe.generator("pacbayes", number))

    needed = draws * sum(weight.nbytes for weight in weights)
    fits = probe.shared(
        ("pacbayes fits", draws), lambda: needed <= room(probe.device, KEPT_NOISE_BYTES)
    )
    if not fits:
        return draw
    return lambda number: probe.shared(("pacbayes", number), lambda: list(draw(number)))


def _standard_normal(like: list[nn.Parameter], generator: torch.Generator) -> Iterable[Tensor]:
    """Draw on the CPU, so that every device gets the same noise. A GPU gets it in one transfer."""
    if like[0].is_cpu:
        return (torch.randn(tensor.shape, generator=generator) for tensor in like)
    sizes = [tensor.numel() for tensor in like]
    flat = torch.empty(sum(sizes))
    for part in flat.split(sizes):
        part.normal_(generator=generator)
    parts = flat.to(like[0].device).split(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@validated
def average_flat(probe: Probe, rho: NonNegativeFloat = 0.5, draws: PositiveInt = 10) -> Value:
    """The mean rise of the PGD loss when each weight tensor moves randomly by `rho` of its norm."""
    model, used = probe.networks.scratch(probe.networks.plain)
    model.requires_grad_(False)
    named = probe.networks.weights_and_biases(probe.networks.plain)
    parameters, weights = [used[name] for name in named], list(named.values())
    index = probe.positions(few=True)
    # Reuse the random starts of the unperturbed attack, so that rho=0 gives 0.
    batches = [(*probe.train.batch(i), probe.starts("train", i)) for i in probe.split(index)]
    base = loss(probe.logits(pgd=True), probe.examples().y)[: len(index)]
    fast, rows = make_attack_model(model, probe.networks.x, probe.precision), []
    for draw in range(draws):
        directions = _standard_normal(weights, probe.generator("average_flat", draw))
        for parameter, weight, direction in zip(parameters, weights, directions, strict=True):
            parameter.copy_(weight + direction * (rho * norm([weight]) / norm([direction])).float())
        fast.refresh()
        losses = [
            loss(model(probe.worst_case(x, y, starts, model, fast)), y) for x, y, starts in batches
        ]
        rows.append(torch.cat(losses) - base)
    rises = torch.stack(rows)
    if not rises.isfinite().all():
        raise Undefined("the loss is not finite under the perturbed weights")
    stderr = None
    if min(rises.shape) > 1:  # the draws and the examples both add variance
        stderr = math.sqrt(rises.mean(1).var() / draws + rises.mean(0).var() / len(index))
    return Value(float(rises.mean()), stderr, len(index), details={"draws": draws})
