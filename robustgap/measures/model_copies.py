"""The copies of a model that the measures work on. The caller's model is never changed."""

import gc
import re
from collections.abc import Iterable
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from robustgap.errors import Refusal, first_line
from robustgap.measures.numerics import Undefined, finite
from robustgap.models import fusion
from robustgap.models.attack_model import AttackModel, make_attack_model
from robustgap.models.memory_format import set_memory_format

KEPT_COPY_BYTES = 2**26  # the copies of a larger model are recreated for each measure


class ModelCopies:
    def __init__(self, model: nn.Module, x: Tensor, precision: str) -> None:
        """`x` is a few images, used to check that each copy gives the same logits as `model`."""
        self.x, self.shape, self.precision = x, x.shape[1:], precision
        try:
            model = fusion.copy_model(model)
        except (TypeError, RuntimeError) as error:
            raise Refusal(
                f"The measures work on a copy of the model, and copy.deepcopy fails on it "
                f"({error}). Remove the attribute that cannot be copied."
            ) from None
        self.model = _unwrapped(model).to(x.device, torch.float32)
        self.model.eval()
        set_memory_format(self.model, channels_last=False)
        for parameter in self.model.parameters():
            parameter.requires_grad, parameter.grad = False, None
        self.classes = _count_classes(self.model, x)
        self._used: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()

    @cached_property
    def fast(self) -> AttackModel:
        """A faster copy that computes the same function in float32."""
        return make_attack_model(self.model, self.x)

    @cached_property
    def attacked(self) -> AttackModel:
        """The copy that gives the attacks' step directions. Only those may use bfloat16."""
        exact = self.precision == "fp32"
        return self.fast if exact else make_attack_model(self.model, self.x, self.precision)

    @property
    def fused(self) -> nn.Module:
        if isinstance(self._fused, str):
            raise Undefined(f"the model has no fused form: {self._fused}")
        return self._fused

    @cached_property
    def _fused(self) -> nn.Module | str:  # a string is the reason why fusing failed
        finite(self.model(self.x))
        try:
            return fusion.fuse(self.model, self.x)
        except fusion.Unfusable as error:
            return str(error)

    def release(self) -> None:
        """Free a large model's copies after each measure, so that they do not pile up in memory."""
        if sum(p.nbytes for p in self.model.parameters()) > KEPT_COPY_BYTES:
            for name in "fast", "attacked", "_fused":
                vars(self).pop(name, None)
            gc.collect()  # tracing leaves reference cycles that keep entire models alive

    def used(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The parameters that the logits of `self.model` or `self.fused` depend on."""
        if model not in self._used:
            view = fusion.copy_model(model, share=True)
            named = {n: p for n, p in view.named_parameters() if p.is_floating_point()}
            with torch.enable_grad():
                for parameter in named.values():
                    parameter.requires_grad = True
                total = view(self.x).sum()
                if not total.requires_grad:
                    raise Undefined("the logits depend on no parameter")
                gradients = torch.autograd.grad(total, list(named.values()), allow_unused=True)
            self._used[model] = [n for n, g in zip(named, gradients, strict=True) if g is not None]
        parameters = dict(model.named_parameters())
        return {name: parameters[name] for name in self._used[model]}

    def scratch(
        self, model: nn.Module, share: bool = False
    ) -> tuple[nn.Module, dict[str, nn.Parameter]]:
        """A copy and its `used` parameters. Write to them only if `share` is false."""
        names, model = self.used(model), fusion.copy_model(model, share)
        parameters = dict(model.named_parameters())
        for name in names:
            parameters[name].requires_grad = True
        return model, {name: parameters[name] for name in names}


def layers(model: nn.Module, used: Iterable[Tensor]) -> dict[str, fusion.Layer]:
    """The conv and linear layers whose weights are among `used`."""
    ids = set(map(id, used))
    by_name = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, fusion.LAYERS) and not ids.isdisjoint(map(id, module.parameters()))
    }
    if not by_name:
        raise Undefined("the model shows no conv or linear layer")
    for name, layer in by_name.items():
        if not isinstance(layer.weight, nn.Parameter):
            raise Undefined(f"the weight of '{name}' is computed, not stored")
    return by_name


def unwrapped_key(key: str) -> str:
    """A state dict's key without the prefixes of the wrappers that `_unwrapped` removes."""
    return re.sub(r"^(module\.|_orig_mod\.)+", "", key)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Remove the wrappers of torch.compile and data parallelism. They have no parameters."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else _unwrapped(compiled)


def _count_classes(model: nn.Module, x: Tensor) -> int:
    try:
        logits = model(x)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Refusal(
            f"The model fails on images of shape {tuple(x.shape[1:])}: {first_line(error)}. "
            "Check that the model and the data belong together."
        ) from error
    shape = tuple(logits.shape) if isinstance(logits, Tensor) else ()
    if len(shape) != 2 or shape[0] != len(x) or shape[1] < 2:
        got = f"shape {shape}" if shape else f"a {type(logits).__name__}"
        raise Refusal(
            f"For {len(x)} images the model returns {got}. It must return a tensor with one row "
            "of two or more logits per image. Wrap it in a module that does."
        )
    return shape[1]
