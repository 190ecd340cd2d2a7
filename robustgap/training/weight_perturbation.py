"""Taking the gradient after one ascent step on the weights.

AWP is equation 24 of Kim et al., and SAM is algorithm 1 of Foret et al. 2021.
"""

import torch
from torch import Tensor, nn

from robustgap.errors import Refusal
from robustgap.models.copies import restoring_buffers
from robustgap.models.tracing import LAYERS, parameters_in_use
from robustgap.training.methods import Loss


def awp_weights(model: nn.Module, example: Tensor) -> list[Tensor]:
    """The model's trainable weight matrices."""
    # A layer may be used only in training, as an auxiliary head is.
    matrices = {m._parameters.get("weight") for m in model.modules() if isinstance(m, LAYERS)}
    named = dict(model.named_parameters())
    if any(p.dim() > 1 and p not in matrices for p in named.values()):
        matrices |= {
            named[n] for n, is_matrix in parameters_in_use(model, example).items() if is_matrix
        }
    weights: list[Tensor] = [p for p in named.values() if p in matrices and p.requires_grad]
    if not weights:
        raise Refusal(
            "AWP perturbs weight matrices, and this model trains none. Use optimizer=sgd."
        )
    return weights


def perturbed_backward(
    model: nn.Module, weights: list[Tensor], loss: Loss, rho: float, sam: bool = False
) -> Tensor:
    """Put the gradient at the perturbed weights w + v in `.grad`, and return the loss at w.

    AWP moves each tensor by `rho` of its norm. With `sam`, all of them together move by `rho`.
    The weights are restored bit for bit. Batch norm keeps only the statistics of the pass at w.
    """
    unperturbed = loss()
    gradients = torch.autograd.grad(unperturbed, weights, materialize_grads=True)
    with restoring_buffers(model, weights):
        with torch.no_grad():
            norms = torch.stack(torch._foreach_norm(gradients))
            # Not in place, because two parameters that are added share one gradient.
            if sam:
                norm = norms.norm()
                moves = torch._foreach_mul(gradients, torch.where(norm > 0, rho / norm, 0))
            else:
                scales = rho * torch.stack(torch._foreach_norm(weights)) / norms
                moves = torch._foreach_mul(gradients, torch.where(norms > 0, scales, 0).unbind())
            torch._foreach_add_(weights, moves)
        del gradients, moves
        loss().backward()
    return unperturbed.detach()
