"""Measures of the weights alone: equations 7 to 11 of Kim et al."""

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
    found, flags = _fused_layers(probe)
    count = sum(p.numel() for p in nn.ModuleList(found).parameters())  # tied weights count once
    return Value(float(count), flags=flags)


@torch.no_grad()
def path_norm(probe: Probe) -> float:
    model = fusion.copy_model(probe.networks.fused, share=True).double()
    for parameter in model.parameters():
        parameter.square_()  # of the float64 copy
    started = False

    def undo_normalization(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # A model may normalise in its own `forward`. Zeros can only be padding, and stay.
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
    def largest_squared_singular_value(matrix: Tensor) -> Tensor:
        # The top eigenvalue of the smaller Gram matrix: exact, and far cheaper than an SVD.
        matrix = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        return torch.linalg.eigvalsh(matrix @ matrix.T)[-1]

    return _log_product(probe, largest_squared_singular_value)


def log_prod_of_fro(probe: Probe) -> Value:
    return _log_product(probe, lambda matrix: matrix.square().sum())


def euclid_init_norm(probe: Probe) -> float:
    if probe.init is None:
        raise Undefined("no initial weights were given")
    model, used = probe.model, probe.networks.used(probe.model)
    init, distances = probe.init, []
    for name, layer in layers(model, used.values()).items():
        key = unwrapped_key(f"{name}.weight".lstrip("."))
        if key not in init or init[key].shape != layer.weight.shape:
            raise Undefined(f"the initial weights have no '{key}' of {tuple(layer.weight.shape)}")
        weight = layer.weight.detach().double()
        distances.append(float(norm([weight - init[key].detach().to(weight)])))
    return math.fsum(distances) / len(distances)


def _log_product(probe: Probe, factor: Callable[[Tensor], Tensor]) -> Value:
    found, flags = _fused_layers(probe)
    logs = [factor(layer.weight.detach().flatten(1).double()).log() for layer in found]
    return Value(float(torch.stack(logs).sum()), flags=flags)


def _fused_layers(probe: Probe) -> tuple[list[fusion.Layer], tuple[str, ...]]:
    """The layers in use, and a flag if the model has weight matrices of another kind too."""
    used = probe.networks.used(probe.networks.fused).values()
    found = list(layers(probe.networks.fused, used).values())
    counted = {id(layer.weight) for layer in found}
    others = any(p.squeeze().dim() > 1 and id(p) not in counted for p in used)
    return found, ("other_layers",) if others else ()
