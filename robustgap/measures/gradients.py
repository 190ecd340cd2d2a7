"""The norms of each example's own gradient: equations 22 and 23 of Kim et al."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from robustgap.measures import numerics
from robustgap.measures.probe import Probe
from robustgap.store.values import Value

# In parameters. For a larger model a loop over examples is quicker than vmap, and far smaller.
TOGETHER_UP_TO = 50_000


def x_grad_norm(probe: Probe, pgd: bool = False) -> Value:
    norms = probe.map(partial(numerics.input_gradient_norms, probe.forward), probe.examples(pgd))
    return numerics.flag_zero_gradients(numerics.mean(norms), norms)


@torch.enable_grad()
def w_grad_norm(probe: Probe, pgd: bool = False) -> Tensor:
    model, used = probe.networks.scratch(probe.model, share=True)
    examples = probe.examples(pgd, few=True)
    if sum(p.numel() for p in used.values()) <= TOGETHER_UP_TO:
        with suppress(RuntimeError):  # vmap cannot run every model
            return probe.map(partial(_norms_together, model, used), examples)
    return probe.map(partial(_norms_in_turn, model, used), examples)


def _norms_in_turn(
    model: nn.Module, parameters: dict[str, nn.Parameter], x: Tensor, y: Tensor
) -> Tensor:
    logits, norms = [], []
    for image, label in zip(x.split(1), y.split(1), strict=True):
        logits.append(model(image))
        loss = numerics.loss(logits[-1], label).sum()
        norms.append(
            numerics.norm(
                torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
            )
        )
    numerics.finite(torch.cat(logits))  # once a batch, since this waits for the device
    return torch.stack(norms)


def _norms_together(
    model: nn.Module, parameters: dict[str, nn.Parameter], x: Tensor, y: Tensor
) -> Tensor:
    """Each example gets its own view of the weights, and so its own gradient."""
    views = {name: p.expand(len(x), *p.shape) for name, p in parameters.items()}
    logits = torch.vmap(partial(functional_call, model))(views, x[:, None])[:, 0]
    loss = numerics.loss(numerics.finite(logits), y).sum()
    gradients = torch.autograd.grad(loss, list(views.values()), materialize_grads=True)
    return torch.cat([g.reshape(len(x), -1) for g in gradients], 1).double().norm(dim=1)
