"""The arithmetic that several measures share. Statistics are computed in float64."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from robustgap.attacks import Network, input_gradient
from robustgap.store.values import Value

ZERO_SHARE = "zero_gradient_share"


class Undefined(Exception):
    """The measure has no value on this model. The message becomes the NaN's reason."""


def mean(values: Tensor) -> Value:
    """The mean of per-example values, with its standard error."""
    values, n = values.detach().double(), len(values)
    if n == 0:
        return Value.absent("there was no example to average over")
    if nans := int(values.isnan().sum()):
        return Value.absent(f"{nans} of {n} per-example values are NaN")
    stderr = float(values.std()) / math.sqrt(n) if n > 1 and values.isfinite().all() else None
    return Value(float(values.mean()), stderr, n)


def finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise Undefined("the model's outputs are not finite")
    return logits


def loss(logits: Tensor, y: Tensor) -> Tensor:
    """Each example's cross-entropy, as softplus(logsumexp(other logits) - z_y).

    The usual formula rounds 1 - p_y to 0 for a confident example, so that the true class is
    missing from the gradient.
    """
    logits, index = logits.double(), y[:, None]
    others = logits.scatter(1, index, -math.inf).logsumexp(1)
    return torch.nn.functional.softplus(others - logits.gather(1, index)[:, 0], threshold=40)


def wrong(logits: Tensor, y: Tensor) -> Tensor:
    return logits.argmax(1) != y


def norm(tensors: Iterable[Tensor]) -> Tensor:
    """The L2 norm of all entries together, in float64 because small squares underflow float32."""
    return torch.stack([torch.linalg.vector_norm(t, dtype=torch.float64) for t in tensors]).norm()


def input_gradient_norms(network: Network, x: Tensor, y: Tensor) -> Tensor:
    return input_gradient(network, x, lambda z: loss(z, y)).flatten(1).double().norm(dim=1)


def flag_zero_gradients(value: Value, norms: Tensor) -> Value:
    """Record the share of input gradients that are exactly 0, and flag the value if any is."""
    share = float((norms == 0).double().mean())
    flags = (*value.flags, "zero_gradients") if share else value.flags
    return replace(value, flags=flags, details={**value.details, ZERO_SHARE: share})
