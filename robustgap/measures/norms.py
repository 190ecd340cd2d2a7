"""Measures that depend only on the weights: equations 7 to 11 of Kim et al."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustgap.measures.model_copies import layers, unwrapped_key
from robustgap.measures.numerics import Undefined, norm
from robustgap.measures.probe import Probe
from robustgap.models import Normalize, fusion
from robustgap.store.values import Value


def num_params(probe: Probe) -> Value:
    """The number of weights and biases in the conv and linear layers of the fused model."""
    fused_layers, flags = _fused_layers(probe)
    parameters = nn.ModuleList(fused_layers).parameters()  # tied weights count once
    return Value(float(sum(p.numel() for p in parameters)), flags=flags)


@torch.no_grad()
def path_norm(probe: Probe) -> float:
    """The sum of the fused model's logits, with all parameters squared and an all-ones input."""
    model = fusion.copy_model(probe.networks.fused, share=True).double()
    for parameter in model.parameters():
        parameter.square_()  # safe, because `double` has copied the parameters
    started = False

    def undo_normalization(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # Reset the first layer's input to ones, in case `forward` normalised it. Zeros are padding.
        nonlocal started
        first, started = not started, True
        return ((inputs[0] != 0).double(), *inputs[1:]) if first else inputs

    for module in list(model.modules()):
        if isinstance(module, Normalize):
            fusion.replace_module(model, module, nn.Identity())
        elif isinstance(module, fusion.LAYERS):
            module.register_forward_pre_hook(undo_normalization)
    ones = torch.ones(1, *probe.networks.shape, dtype=torch.float64, device=probe.device)
    return float(model(ones).sum())


def log_prod_of_spec(probe: Probe) -> Value:
    """The sum of log(spectral norm^2) over the weight matrices of the fused model."""

    def largest_squared_singular_value(matrix: Tensor) -> Tensor:
        # It equals the top eigenvalue of the smaller Gram matrix, which is far cheaper than an SVD.
        matrix = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        return torch.linalg.eigvalsh(matrix @ matrix.T)[-1]

    return _log_product(probe, largest_squared_singular_value)


def log_prod_of_fro(probe: Probe) -> Value:
    """The sum of log(Frobenius norm^2) over the weight matrices of the fused model."""
    return _log_product(probe, lambda matrix: matrix.square().sum())


def euclid_init_norm(probe: Probe) -> float:
    """The L2 distance from the initial weights, averaged over the conv and linear layers."""
    if probe.init is None:
        raise Undefined("no initial weights were given")
    init, used, distances = probe.init, probe.networks.used(probe.model), []
    for name, layer in layers(probe.model, used.values()).items():
        key = unwrapped_key(f"{name}.weight".lstrip("."))
        if key not in init or init[key].shape != layer.weight.shape:
            raise Undefined(f"the initial weights have no '{key}' of {tuple(layer.weight.shape)}")
        weight = layer.weight.detach().double()
        distances.append(float(norm([weight - init[key].detach().to(weight)])))
    return math.fsum(distances) / len(distances)


def _log_product(probe: Probe, factor: Callable[[Tensor], Tensor]) -> Value:
    fused_layers, flags = _fused_layers(probe)
    logs = [factor(layer.weight.detach().flatten(1).double()).log() for layer in fused_layers]
    return Value(float(torch.stack(logs).sum()), flags=flags)


def _fused_layers(probe: Probe) -> tuple[list[fusion.Layer], tuple[str, ...]]:
    """The conv and linear layers in use, and a flag if other layers have weight matrices too."""
    used = probe.networks.used(probe.networks.fused).values()
    fused_layers = list(layers(probe.networks.fused, used).values())
    counted = {id(layer.weight) for layer in fused_layers}
    others = any(p.squeeze().dim() > 1 and id(p) not in counted for p in used)
    return fused_layers, ("other_layers",) if others else ()
