"""Copying models and their tensors."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel


@torch.no_grad()  # a TorchScript copy would otherwise stay tied to the original
def copy_model(model: nn.Module, share: bool = False, unwrap: bool = False) -> nn.Module:
    """A deep copy. Unlike `deepcopy`, it also works for a model that holds non-leaf tensors.

    With `share`, the parameters use the model's memory. Replace them, but never write to them.
    `unwrap` removes the wrappers of torch.compile and data parallelism, at any depth. Their copies
    would compile again, or wait for the other processes.
    """
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in tree_leaves(vars(module))  # such as a list of this epoch's losses
        if isinstance(value, Tensor) and not value.is_leaf
    }
    if share:
        plain = (p for p in model.parameters() if type(p) is nn.Parameter)
        computed |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in plain}
    if unwrap:
        while (inner := _wrapped(model)) is not None:
            model = inner
        for module in reversed(list(model.modules())):  # the innermost first
            if (inner := _wrapped(module)) is not None:
                inner = copy.deepcopy(inner, computed)
                named = nn.Sequential(OrderedDict(module=inner))  # the weights keep their names
                computed[id(module)] = named if isinstance(module, _PARALLEL) else inner
    return copy.deepcopy(model, computed)


def _wrapped(module: nn.Module) -> nn.Module | None:
    return module.module if isinstance(module, _PARALLEL) else getattr(module, "_orig_mod", None)


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Put `new` wherever `old` is registered: one module can have several names."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is old:
                parent._modules[name] = new.eval()


def copy_all(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copy each source to its target, with one kernel launch per pair of dtypes.

    Dtypes are not mixed, because older CUDA builds of torch write all targets in one dtype.
    """
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Give the tensors their present values again after the block, bit for bit."""
    tensors = list(tensors)
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            copy_all(tensors, saved)


@contextmanager
def restoring_buffers(model: nn.Module, weights: Iterable[Tensor] = ()) -> Iterator[None]:
    """Restore `weights` and the model's buffers, also one that a layer replaces by a new tensor."""
    held = [(m, *named) for m in model.modules() for named in m.named_buffers(recurse=False)]
    try:
        with restoring([*weights, *(buffer for _, _, buffer in held)]):
            yield
    finally:
        for module, name, buffer in held:
            module._buffers[name] = buffer
