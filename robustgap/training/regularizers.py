"""Regularisers. Each is `f(model, x, y, attack, **settings)`.

Like a method, it returns a function that computes a loss, which is added to the method's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from robustgap import attacks
from robustgap.config import Attack
from robustgap.training.methods import Loss

NO_GRADIENT = 1e-20  # an input gradient below this has no direction in float32


def grad_align(model: nn.Module, x: Tensor, y: Tensor, attack: Attack, weight: float = 0.2) -> Loss:
    """`weight` times the mean of 1 - cos between the input gradients at x and at a nearby point."""
    both = torch.cat([x, x + attacks.uniform_start(x, attack, None)])

    def loss() -> Tensor:
        points = both.detach().requires_grad_()
        # Only the plain attention kernel has a second derivative.
        with attacks.evaluating(model), sdpa_kernel(SDPBackend.MATH):
            total = F.cross_entropy(model(points), y.repeat(2), reduction="sum")
        gradients = torch.autograd.grad(total, points, create_graph=True)[0].flatten(1)
        # Scale first, because the square of a confident example's gradient underflows.
        largest = gradients.detach().abs().amax(1, keepdim=True)
        here, nearby = torch.where(
            largest > NO_GRADIENT, gradients / largest.clamp(min=NO_GRADIENT), 1
        ).chunk(2)
        has_direction = (largest > NO_GRADIENT).view(2, -1).all(0)
        return weight * ((1 - F.cosine_similarity(here, nearby)) * has_direction).mean()

    return loss
