"""Folding each batch norm into the layer before it. The pairs are found by tracing the model."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from robustgap.errors import first_line

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (*CONVS, nn.Linear)

Layer = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear

TOLERANCE = 1e-4  # for logits. It is relative to the largest logit if that is above 1.


class Unfusable(Exception):
    """The message says why this model has no fused form."""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, (*LAYERS, _BatchNorm)) or super().is_leaf_module(module, name)


@torch.no_grad()  # a TorchScript copy would otherwise stay tied to the original
def copy_model(model: nn.Module, share: bool = False) -> nn.Module:
    """A deep copy. Unlike `deepcopy`, it also works for a model that holds non-leaf tensors.

    With `share`, the parameters use the model's memory. Replace them, but never write to them.
    """
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    if share:
        plain = (p for p in model.parameters() if type(p) is nn.Parameter)
        computed |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in plain}
    return copy.deepcopy(model, computed)


def fold_pairs(model: nn.Module) -> list[tuple[str, str]]:
    """The names of the (conv or linear, batch norm) pairs that `fold_into` can safely merge.

    In each pair, only the batch norm uses the layer's output, and both are called once.
    A model that cannot be traced has no pairs.
    """
    try:
        pairs = _pairs(model)
    except Unfusable:
        return []
    return [pair for pair in pairs if all(_is_plain(model.get_submodule(name)) for name in pair)]


@torch.no_grad()
def fold_into(targets: Sequence[Any], layers: Sequence[Any], bns: Sequence[Any]) -> None:
    """Set each target's weight and bias so that it computes `bn(layer(x))` in eval mode.

    All pairs are computed together, because on a GPU each operation costs a kernel launch.
    """
    sizes, like = [bn.num_features for bn in bns], bns[0].running_var

    def joined(tensors: list[Tensor | None], default: float) -> Tensor:
        blank = like.new_full((max(sizes),), default)
        parts = zip(tensors, sizes, strict=True)
        return torch.cat([blank[:size] if tensor is None else tensor for tensor, size in parts])

    variances = torch._foreach_add([bn.running_var for bn in bns], [bn.eps for bn in bns])
    scale = torch.cat(variances).rsqrt_().mul_(joined([bn.weight for bn in bns], 1))
    bias = joined([layer.bias for layer in layers], 0)
    bias.sub_(torch.cat([bn.running_mean for bn in bns])).mul_(scale)
    bias.add_(joined([bn.bias for bn in bns], 0))
    copy_all([target.bias for target in targets], bias.split(sizes))
    for target, layer, part in zip(targets, layers, scale.split(sizes), strict=True):
        torch.mul(layer.weight, part.view(-1, *[1] * (layer.weight.dim() - 1)), out=target.weight)


def copy_all(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copy each source to its target, with one kernel launch per pair of dtypes.

    Dtypes are not mixed, because older CUDA builds of torch write all targets in one dtype.
    """
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def fuse(model: nn.Module, x: Tensor) -> nn.Module:
    """A frozen copy of an eval-mode model with its batch norms folded, checked on the images `x`.

    A batch norm that cannot be merged into the layer before it becomes a separate 1x1 layer.
    """
    if isinstance(model, torch.jit.ScriptModule):
        raise Unfusable("a TorchScript model does not show its layers")
    for name, module in model.named_modules():
        if isinstance(module, LAYERS) and not isinstance(module.weight, nn.Parameter):
            raise Unfusable(f"the weight of '{name}' is computed, not stored")
    fused = copy_model(model, share=True).requires_grad_(False)
    in_use = _batch_norms_in_use(fused, x)
    for names in _pairs(fused) if in_use else []:
        layer, bn = map(fused.get_submodule, names)
        assert isinstance(layer, LAYERS) and isinstance(bn, _BatchNorm)
        if in_use[bn] == layer.weight.dim():  # else the two act on different axes
            _absorb(layer, bn)
            replace_module(fused, bn, nn.Identity())
    for bn, dimensions in _batch_norms_in_use(fused, x).items():
        if bn.running_var is None:
            raise Unfusable("a batch norm keeps no running statistics")
        replace_module(fused, bn, _absorb(_identity_layer(bn.num_features, dimensions, x), bn))
    if not same_logits(model, fused, x):
        raise Unfusable("its logits change when batch norm is folded")
    return fused


@torch.no_grad()
def same_logits(model: nn.Module, other: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    expected = model(x)
    return bool((other(x) - expected).abs().max() <= TOLERANCE * expected.abs().max().clamp(min=1))


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Put `new` wherever `old` is registered: one module can have several names."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is old:
                parent._modules[name] = new.eval()


def _pairs(model: nn.Module) -> list[tuple[str, str]]:
    try:
        # Trace a shallow copy, because tracing stores constants as attributes of the root module.
        graph = _Tracer().trace(copy.copy(model))
    except Exception as error:  # a user's code can fail in any way on the tracer's proxy tensors
        raise Unfusable(f"torch.fx cannot trace it ({first_line(error)})") from None
    uses = Counter(str(node.target) for node in graph.nodes if node.op == "call_module")
    uses.update(str(n.target).rpartition(".")[0] for n in graph.nodes if n.op == "get_attr")

    def used_once(node: fx.Node) -> nn.Module | None:
        once = node.op == "call_module" and uses[str(node.target)] == 1
        return model.get_submodule(str(node.target)) if once else None

    pairs = []
    for node in graph.nodes:
        if len(node.users) == 1 and isinstance(layer := used_once(node), LAYERS):
            (consumer,) = node.users
            bn = used_once(consumer)
            if isinstance(bn, _BatchNorm) and _fits(layer, bn):
                pairs.append((str(node.target), str(consumer.target)))
    return pairs


def _fits(layer: Layer, bn: _BatchNorm) -> bool:
    # A linear layer acts on the last axis, and a batch norm on the second.
    if isinstance(layer, nn.Linear) and isinstance(bn, nn.BatchNorm2d | nn.BatchNorm3d):
        return False
    return bn.running_var is not None and bn.num_features == len(layer.weight)


def _is_plain(module: nn.Module) -> bool:
    """Whether this is one of torch's own modules. A subclass or a hook could compute anything."""
    built_in = type(module).__module__.startswith("torch.nn.modules.")
    return built_in and not module._forward_hooks and not module._forward_pre_hooks


@torch.no_grad()
def _batch_norms_in_use(model: nn.Module, x: Tensor) -> dict[_BatchNorm, int]:
    """The batch norms that the model calls, each with the number of dimensions of its input."""
    seen: dict[_BatchNorm, int] = {}
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                hook = module.register_forward_hook(lambda bn, _, out: seen.update({bn: out.dim()}))
                hooks.enter_context(hook)
        model(x)
    return seen


def _identity_layer(channels: int, dimensions: int, like: Tensor) -> Layer:
    # Create it on the meta device, so that no random numbers are drawn.
    layer: Layer
    if dimensions == 2:
        layer = nn.Linear(channels, channels, bias=False, device="meta")
    else:
        layer = CONVS[dimensions - 3](channels, channels, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.eye(channels).to(like).view(layer.weight.shape))
    return layer


def _absorb(layer: Layer, bn: _BatchNorm) -> Layer:
    # Use new tensors, because another layer may share the old ones.
    weight, bias = torch.empty_like(layer.weight), layer.weight.new_empty(bn.num_features)
    fold_into([SimpleNamespace(weight=weight, bias=bias)], [layer], [bn])
    layer.weight, layer.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    return layer
