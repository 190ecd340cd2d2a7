"""The norms of each example's own gradient: equations 22 and 23 of Kim et al."""

from functools import partial

import torch
from torch import Tensor

from robustgap.measures import numerics
from robustgap.measures.probe import Probe
from robustgap.store.values import Value


def x_grad_norm(probe: Probe, pgd: bool = False) -> Value:
    norms = probe.map(partial(numerics.input_gradient_norms, probe.forward), probe.examples(pgd))
    return numerics.noting_zero_gradients(numerics.mean(norms), norms)


@torch.enable_grad()
def w_grad_norm(probe: Probe, pgd: bool = False) -> Tensor:
    model, used = probe.networks.scratch(probe.model)
    parameters, norms = list(used.values()), []
    # One at a time: vmap is slower on a CPU, and holds a copy of the weights for each example.
    for x, y in probe.examples(pgd, few=True).batches(1):
        loss = numerics.loss(numerics.finite(model(x)), y).sum()
        norms.append(numerics.norm(torch.autograd.grad(loss, parameters, materialize_grads=True)))
    return torch.stack(norms)
