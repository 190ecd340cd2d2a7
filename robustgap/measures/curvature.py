"""Traces of the Hessian of the loss in the weights, by Hutchinson's estimator.

One random vector over all weights is too noisy: the blocks between layers are large, and add
nothing to the trace. So the Hessian is split in two, and each part is probed without those blocks.
The Gauss-Newton part gets random vectors over the logits. The rest is the curvature of the logits
themselves. It gets one vector per parameter tensor, and its trace is zero in a ReLU network.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from robustgap.config.schema import PositiveInt, validated
from robustgap.data.images import Images
from robustgap.measures.numerics import Undefined, finite, mean, norm
from robustgap.measures.probe import Probe
from robustgap.store.values import Value

# Each group of examples gets its own random vectors. The groups' estimates are then independent,
# so their spread includes both the choice of the examples and the estimator's own noise.
GROUPS = 16
DRAWS_PER_CURVATURE_DRAW = 8  # the second part costs a pass for each tensor, so it gets fewer

Traces = dict[str, Tensor]  # by parameter, with one estimate per group


@validated
def hessian_trace(probe: Probe, pgd: bool = False, draws: PositiveInt = 8) -> Value:
    """The trace of the Hessian of the mean loss, over all parameters."""
    traces, shares = _traces(probe, probe.networks.model, pgd, draws)
    totals = torch.stack(list(traces.values())).sum(0)
    return _estimate(probe, float(shares @ totals), totals, draws)


@validated
def weight_curvature_index(probe: Probe, pgd: bool = True, draws: PositiveInt = 8) -> Value:
    """The sum over weight matrices of sqrt(squared Frobenius norm times the Hessian's trace)."""
    matrices = probe.networks.matrices(probe.networks.plain)
    traces, shares = _traces(probe, probe.networks.plain, pgd, draws)
    norms = torch.stack([norm([matrix]) for matrix in matrices.values()]).cpu()
    by_group = torch.stack([traces[name] for name in matrices], 1) * norms**2
    products = shares @ by_group
    value = float(products.clamp(min=0).sqrt().sum())
    # The jackknife's pseudo-values, which leave out one group each.
    without = (products - shares[:, None] * by_group) / (1 - shares[:, None])
    pseudo_values = (len(shares) - 1) * (value - without.clamp(min=0).sqrt().sum(1))
    flags = ("negative_trace",) if (products < 0).any() else ()
    return replace(_estimate(probe, value, pseudo_values, draws), flags=flags)


def _estimate(probe: Probe, value: float, by_group: Tensor, draws: int) -> Value:
    if not math.isfinite(value):
        raise Undefined("the second derivative of the loss is not finite")
    details: dict[str, float] = {"draws": draws, "groups": len(by_group)}
    return Value(value, mean(by_group).stderr, len(probe.positions(few=True)), details=details)


def _traces(probe: Probe, network: nn.Module, pgd: bool, draws: int) -> tuple[Traces, Tensor]:
    """The estimates of each parameter's trace, and each group's share of the examples."""
    examples = probe.examples(pgd, few=True)
    groups = torch.arange(len(examples)).tensor_split(min(GROUPS, len(examples)))

    @torch.enable_grad()
    @sdpa_kernel(SDPBackend.MATH)  # only the plain attention kernel has a second derivative
    def estimate() -> Traces:
        model, used = probe.networks.scratch(network, share=True)
        parameters, rows = list(used.values()), []
        # A wrong label keeps p - y away from zero, however confident the model is.
        first = Images(
            probe.networks.x[:1], probe.forward(probe.networks.x[:1]).argmin(1), probe.device
        )
        generator = probe.generator("curved")
        curved = _logit_curvature(model, parameters, first, 1, generator).cpu() != 0
        chosen = [p for p, is_curved in zip(parameters, curved, strict=True) if is_curved]
        for number, index in enumerate(groups):
            group, generator = examples.take(index), probe.generator("hutchinson", number)
            given = group, probe.batch_size, generator
            parts = [_gauss_newton(model, parameters, *given) for _ in range(draws)]
            rows.append(torch.stack(parts).mean(0).cpu())
            if chosen:
                count = math.ceil(draws / DRAWS_PER_CURVATURE_DRAW)
                parts = [_logit_curvature(model, chosen, *given) for _ in range(count)]
                rows[-1][curved] += torch.stack(parts).mean(0).cpu()
        return dict(zip(used, torch.stack(rows, 1), strict=True))

    shares = torch.tensor([len(index) for index in groups]).double() / len(examples)
    return probe.shared(("traces", network is probe.networks.model, pgd, draws), estimate), shares


def _gauss_newton(
    model: nn.Module,
    parameters: list[nn.Parameter],
    group: Images,
    batch_size: int,
    generator: torch.Generator,
) -> Tensor:
    """One draw of |J's|^2 for each parameter, where s has the covariance diag(p) - pp'."""
    totals, signs = [torch.zeros_like(parameter) for parameter in parameters], None
    for number, (x, _) in enumerate(group.batches(batch_size)):
        logits = finite(model(x))
        signs = signs or _signs((len(group), logits.shape[1]), logits, generator).split(batch_size)
        p = logits.detach().double().softmax(1)
        s = p.sqrt() * signs[number]
        s = (s - p * s.sum(1, keepdim=True)).float()
        gradients = torch.autograd.grad(logits, parameters, s, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient
    return torch.stack([norm([total]) for total in totals]) ** 2 / len(group)


def _logit_curvature(
    model: nn.Module,
    parameters: list[nn.Parameter],
    group: Images,
    batch_size: int,
    generator: torch.Generator,
) -> Tensor:
    """One draw of v'Hv for each parameter, where H is the Hessian of (p - y)'z with p fixed."""
    vectors = [_signs(parameter.shape, parameter, generator) for parameter in parameters]
    forms = torch.zeros(len(parameters), dtype=torch.float64, device=group.device)
    for x, y in group.batches(batch_size):
        logits = finite(model(x))
        others = logits.detach().double().softmax(1).scatter(1, y[:, None], 0)
        residual = others.scatter(1, y[:, None], -others.sum(1, keepdim=True)).float()
        gradients = torch.autograd.grad(
            logits, parameters, residual, create_graph=True, materialize_grads=True
        )
        for at, (parameter, g, v) in enumerate(zip(parameters, gradients, vectors, strict=True)):
            if g.requires_grad:
                forms[at] += (_product(g, parameter, v) * v).sum(dtype=torch.float64)
    return forms / len(group)


def _product(gradient: Tensor, parameter: Tensor, vector: Tensor) -> Tensor:
    try:
        return torch.autograd.grad(gradient, parameter, vector, True, materialize_grads=True)[0]
    except RuntimeError as error:
        if not any(words in str(error) for words in ("not implemented", "differentiate twice")):
            raise
        raise Undefined(f"the model has no second derivative: {error}") from None


def _signs(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that every device gets the same signs."""
    return (2.0 * torch.randint(2, shape, dtype=torch.int8, generator=generator) - 1).to(
        like.device
    )
