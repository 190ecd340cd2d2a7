"""Adversarial weight perturbation: equation 24 of Kim et al., with one ascent step."""

import torch
from torch import Tensor, nn

from robustgap.models.fusion import LAYERS, copy_all
from robustgap.training.methods import Loss


def awp_backward(model: nn.Module, loss: Loss, rho: float) -> Tensor:
    """Put the gradient at the perturbed weights w + v in `.grad`, and return the loss at w.

    The weights are restored bit for bit. Batch norm keeps only the statistics of the pass at w.
    """
    layers = (module for module in model.modules() if isinstance(module, LAYERS))
    weights: list[Tensor] = list({m.weight: None for m in layers if m.weight.requires_grad})
    unperturbed = loss()
    gradients = list(torch.autograd.grad(unperturbed, weights, materialize_grads=True))
    state = [*weights, *model.buffers()]
    with torch.no_grad():
        saved = [tensor.clone() for tensor in state]
        weight_norms = torch.stack(torch._foreach_norm(weights))
        gradient_norms = torch.stack(torch._foreach_norm(gradients))
        scales = torch.where(gradient_norms > 0, rho * weight_norms / gradient_norms, 0)
        torch._foreach_mul_(gradients, scales.unbind())
        torch._foreach_add_(weights, gradients)
    del gradients
    try:
        loss().backward()
    finally:
        with torch.no_grad():
            copy_all(state, saved)
    return unperturbed.detach()
