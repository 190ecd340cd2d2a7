"""Making sure that anyone's model is a fixed, differentiable function from one image to its logits.

What has only one meaning is adapted, such as a final softmax. Anything else is refused.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robustgap.attacks import Network, evaluating
from robustgap.devices import exact_float32
from robustgap.errors import Refusal, one_line
from robustgap.models.tracing import FunctionHook, final_activations

TO_PROBABILITIES = ("softmax", "log_softmax", "sigmoid", "log_sigmoid")
# These may follow one of those, if they keep all of its values.
KEEPS_VALUES = (
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "__getitem__"),
    *("contiguous", "clone", "float", "to", "log", "exp"),
)
LARGE_IMAGE = 3 * 64 * 64  # above this many values, two images are checked instead of four
PROBABILITIES = (
    "The model returns probabilities, and the logits behind them cannot be found. Losses and "
    "attacks need logits, so return those, without the final softmax or sigmoid."
)


@dataclass(eq=False)
class LogitsForward:
    """Replaces a model's `forward`, so that its modules and weights keep their names."""

    forward: Callable[[Tensor], Any]
    copy_input: bool = False
    key: str | int | None = None  # of the logits, in an output that has several parts
    skip_softmax: bool = False  # or the sigmoid, if the model ends in one
    take_log: bool = False  # of probabilities whose logits cannot be found

    def __call__(self, x: Tensor) -> Tensor:
        logits_of: dict[int, tuple[Tensor, Tensor]] = {}  # holds each key's tensor alive

        def track(name: str, arguments: list[Tensor], result: Any) -> None:
            earlier = logits_of.get(id(arguments[0])) if arguments else None
            follows = earlier and name in KEEPS_VALUES and result.numel() == earlier[1].numel()
            if name in TO_PROBABILITIES or follows:
                logits_of[id(result)] = result, earlier[1] if earlier else arguments[0]

        with FunctionHook(track) if self.skip_softmax else nullcontext():
            output = self.forward(x.clone() if self.copy_input else x)
        if not isinstance(output, Tensor):  # in training mode, a model may add auxiliary outputs
            output = _parts(output)[next(iter(_parts(output))) if self.key is None else self.key]
        if self.skip_softmax:
            output = logits_of[id(output)][1]
        output = output.reshape(len(x), -1)
        if self.take_log:
            output = (output + torch.finfo(output.dtype).tiny).log()
        return torch.cat([torch.zeros_like(output), output], 1) if output.shape[1] == 1 else output


def adapt(
    model: nn.Module,
    images: Tensor,
    classes: int,
    for_training: bool = False,
    for_audit: bool = False,
) -> tuple[nn.Module, list[str]]:
    """Check the model on a few images. Returns it, changed in place, and what was adapted.

    The audit also takes a model that is random, has no gradient, or returns only probabilities.
    """
    x = images[: 2 if images[0].numel() > LARGE_IMAGE else 4]
    x = torch.cat([x, 1 - x]) if len(x) == 1 else x
    forward = LogitsForward(model.forward)
    with evaluating(model), exact_float32(x.device), torch.no_grad():
        with _failing_on(f"images of shape {tuple(x.shape[1:])}"):
            output = model(given := x.clone())
        notes = list(_configure(forward, x, given, output, classes, for_audit))
        if notes or for_training:
            model = _with_forward(model, forward)
        logits = model(x) if notes else output
        if logits.isfinite().all():  # otherwise each measure gives this as its reason
            with _naming_unregistered(model):
                if not for_audit or (is_random(model, x) and _unregistered(model)):
                    _check_gradient(model, x, logits)
                alone = _logits_alone(model, x, logits, for_audit)
            if alone.dim() != 2:  # a `squeeze` removes a batch of one
                model = _with_forward(model, LogitsForward(model.forward))
    return model, notes


def _with_forward(model: nn.Module, forward: LogitsForward) -> nn.Module:
    if hasattr(type(model), "__deepcopy__"):  # a TorchScript or fx copy would lose `forward`
        # Under the name `module`, the weights still match those of `init`.
        model = nn.Sequential(OrderedDict(module=model)).eval()
        forward.forward = model.forward
    model.forward = forward
    return model


def _configure(
    forward: LogitsForward, x: Tensor, given: Tensor, output: Any, classes: int, for_audit: bool
) -> Iterator[str]:
    """Set `forward` up so that it returns logits, and yield a note for each change."""
    if given._version or not torch.equal(given, x):  # `clamp_` may leave the values as they are
        forward.copy_input = True
        yield "The model changes its input in place, so it is given a copy."
    if not isinstance(output, Tensor):
        forward.key = _find_logits(output, len(x), classes)
        yield f"The model returns a {type(output).__name__}. Its part {forward.key!r} is used."
        output = _parts(output)[forward.key]
    if not _has_rows(output, len(x)):
        raise Refusal(
            f"For {len(x)} images the model returns {output.dtype} of shape {tuple(output.shape)}. "
            "It must return one row of logits per image. Wrap it in a module that does."
        )
    rows = output.reshape(len(x), -1)
    if rows.shape[1] == 1:
        yield "The model has one logit z. It is read as the logits (0, z) of classes 0 and 1."
    elif output.dim() > 2:
        yield f"The model's output of shape {tuple(output.shape)} is flattened to rows."
    are_shares, are_logs = bool(((rows >= 0) & (rows <= 1)).all()), bool((rows <= 0).all())
    if are_shares or are_logs:
        forward.skip_softmax = True
        try:
            logits = forward(x)[:, -rows.shape[1] :]
        except KeyError:  # the output did not come from one of TO_PROBABILITIES
            forward.skip_softmax = False
        else:
            possible = logits.softmax(1), logits.log_softmax(1), logits.sigmoid()
            fits = any(_close(rows, one, 1e-4) for one in (*possible, logits.sigmoid().log()))
            if not fits and not (for_audit and is_random(forward, x)):
                raise Refusal(
                    "The model ends in a softmax that is not over each image's classes, or that is "
                    "not its last step. Give that softmax dim=1, or remove it."
                )
            yield "The model ends in a softmax or a sigmoid. The logits before it are used."
    has_no_logits = are_shares and not forward.skip_softmax
    if has_no_logits and _close(rows.sum(1), torch.ones_like(rows[:, 0]), 1e-4):
        if not for_audit:
            raise Refusal(PROBABILITIES)
        forward.take_log = True
        yield "The model returns probabilities. Their logarithms are used as logits."


def is_random(model: Network, x: Tensor, calls: int = 12) -> bool:
    """It takes many calls to tell, because a model may pick one of only two networks."""
    first = model(x)
    if not first.isfinite().all():
        return False
    return not _close(first[None], torch.stack([model(x) for _ in range(calls - 1)]), 1e-4)


def _parts(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    return getattr(output, "__dict__", {})


def _has_rows(part: object, count: int) -> bool:
    if not (isinstance(part, Tensor) and part.is_floating_point()):
        return False
    return part.shape[:1] == (count,) and sum(size > 1 for size in part.shape[1:]) <= 1


def _find_logits(output: Any, count: int, classes: int) -> str | int:
    parts = {k: p.reshape(count, -1) for k, p in _parts(output).items() if _has_rows(p, count)}
    if "logits" in parts:
        return "logits"
    widths = {classes, 1} if classes <= 2 else {classes}
    parts = {key: p for key, p in parts.items() if p.shape[1] in widths} or parts
    # A model may return its logits twice, or its probabilities beside them.
    keys = list(parts)
    for key in reversed(parts):
        others = [parts[other] for other in keys if other != key]
        derived = (one for p in others for one in (p, p.softmax(1), p.log_softmax(1), p.sigmoid()))
        if any(_close(parts[key], one, 1e-5) for one in derived):
            keys.remove(key)
    if len(keys) != 1:
        problem = f"its parts {keys} could each be" if keys else "no part of it has the shape of"
        raise Refusal(
            f"The model returns a {type(output).__name__}, and {problem} the logits. Wrap it in a "
            "module that returns only one row of logits per image."
        )
    return keys[0]


def _check_gradient(model: nn.Module, x: Tensor, logits: Tensor) -> None:
    """Call the model again, as an attack does."""
    with torch.enable_grad(), _failing_on("images that need a gradient, as an attack's do"):
        with torch.jit.optimized_execution(False):  # optimising would hide TorchScript's steps
            again = model(given := x.clone().requires_grad_())
        activations = final_activations(again)
        gradient = None
        if again.requires_grad:
            # Unequal weights, because the logits may have a constant sum.
            total = (again * torch.arange(again.shape[1], device=x.device)).sum()
            gradient = torch.autograd.grad(total, given, allow_unused=True)[0]
    if not _close(logits, again, 1e-4):
        raise Refusal(
            "Two calls of the model in eval mode give different outputs, so an attack's result "
            "would be luck. Turn the randomness off: F.dropout, for example, needs "
            "training=self.training."
        )
    # A sigmoid that is scaled up may only be a cap on the logits.
    if activations and logits.min() >= 0 and (logits.max() <= 1 or "softmax" in activations):
        raise Refusal(PROBABILITIES)
    # A network that has died in training has no gradient either, but it ignores its input.
    if gradient is None or (not gradient.any() and not _close(logits, logits[:1], 1e-6)):
        raise Refusal(
            "No gradient reaches the model's input, so attacks would fail and the model would "
            "look robust. Remove torch.no_grad(), .detach() or rounding from its forward. To "
            "freeze a backbone, use requires_grad_(False)."
        )


def _logits_alone(model: nn.Module, x: Tensor, logits: Tensor, may_be_random: bool) -> Tensor:
    """The output for the last image as a batch of its own. It must equal that image's logits."""
    with _failing_on("a batch of one image"):
        alone = model(x[-1:])
    same = alone.numel() == logits.shape[1] and _close(logits[-1], alone.flatten(), 1e-3)
    if not same and not (may_be_random and is_random(model, x)):
        raise Refusal(
            "An image's logits depend on the other images in its batch, or on the batch's size. "
            "A usual cause is batch norm without running statistics, or in training mode. Make "
            "the model treat each image separately in eval mode."
        )
    return alone


def _close(expected: Tensor, other: Tensor, tolerance: float) -> bool:
    if expected.shape[1:] != other.shape[1:]:
        return False
    return bool((expected - other).abs().max() <= tolerance * expected.abs().max() + 1e-7)


@contextmanager
def _naming_unregistered(model: nn.Module) -> Iterator[None]:
    """Add the usual cause to a refusal, if eval() cannot reach some of the model's layers."""
    try:
        yield
    except Refusal as error:
        if place := _unregistered(model):
            raise Refusal(
                f"The model keeps modules in the plain {place}, so eval() does not reach them, and "
                f"they stay in training mode. Use nn.ModuleList or nn.ModuleDict. {error}"
            ) from None
        raise


def _unregistered(model: nn.Module) -> str | None:
    """The attribute, such as "list 'members'", that holds modules left in training mode."""
    registered = set(model.modules())
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            members = (one for one in tree_leaves(value) if isinstance(one, nn.Module))
            if any(one.training and one not in registered for one in members):
                return f"{type(value).__name__} '{f'{prefix}.{name}'.lstrip('.')}'"
    return None


@contextmanager
def _failing_on(what: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, torch.OutOfMemoryError):
        raise
    except Exception as error:  # anyone's code can raise anything
        raise Refusal(
            f"The model fails on {what} ({one_line(error)}). It must take any number of NCHW "
            "images. Check that the model and the data belong together."
        ) from error
