"""The real training step, with the rules of a method, a regulariser and an augmentation."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from numbers import Real
from typing import Any, NamedTuple

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from robustgap.config import Recipe
from robustgap.data.images import Data
from robustgap.errors import Refusal
from robustgap.models.attack_model import FrozenCopy
from robustgap.planning.trial.blame import (
    Doubt,
    Notes,
    blaming,
    explain,
    fresh_globals,
    is_broken_rule,
)
from robustgap.randomness import seed_all
from robustgap.store.nested_state import graph_leaves, pack
from robustgap.store.tensors import Tensors, cpu_copy
from robustgap.training.batches import epoch_batches
from robustgap.training.factory import choose_precision, create_model
from robustgap.training.logged_numbers import BatchLog
from robustgap.training.step import Step
from robustgap.training.train_state import BatchFunction

FEW = 8  # images in a batch
DRAWS = 30
RATE = 0.01  # a small learning rate, because a run that diverges breaks no rule
Batch = tuple[Tensor, Tensor, Tensor]


class Pass(NamedTuple):
    """One call of the model."""

    has_graph: bool
    input_has_gradient: bool
    is_evaluating: bool
    is_in_range: bool


class WatchedStep:
    def __init__(self, recipe: Recipe, data: Data, notes: Notes) -> None:
        self.model, self.recipe, self.notes = create_model(recipe, data), recipe, notes
        example = data.train.batch(slice(0, 2))[0]
        examples = len(data.train) + len(data.extra or ())
        precision = choose_precision(recipe, self.model, data)
        self.step = Step(self.model, recipe, precision, example, examples)
        self.steps, self.passes = 0, list[Pass]()
        self.running = recipe.model.target  # the plug-in whose code is being run
        # The plug-in that put gradients on the weights, and its passes.
        self.leak = "", list[Pass]()
        self.trace: list[tuple[str, Tensor]] = []  # what each plug-in computed in the last step
        # The layers that train in another way than they are evaluated.
        kinds = "BatchNorm", "Dropout"
        layers = [m for m in self.model.modules() if any(k in type(m).__name__ for k in kinds)]
        self.layers = [m for m in layers if m.training and getattr(m, "p", None) != 0]
        # A plain function, so that a copy of the model does not copy this object.
        self.model.register_forward_hook(lambda *call: self._record(*call))
        self.has_attacked = False  # through attacker.network
        if isinstance(self.step.frozen, FrozenCopy):
            self.step.frozen.net.register_forward_pre_hook(lambda _, x: self._record_attack(*x))
        state, named = self.step.state, recipe.functions()
        watchers: dict[str, tuple[BatchFunction | None, Callable[..., Any]]] = {
            "aug": (state.transform, self._augment),
            "method": (state.method, self._prepare),
            "regularizer": (state.regularizer, self._prepare),
        }
        for group, (part, watcher) in watchers.items():
            if part and not named[group].built_in:
                part.function = partial(watcher, part, part.function)

    def __call__(self, batch: Batch, seed: int, lr: float = RATE, epoch: int = 1) -> None:
        x, y, indices = (tensor.clone() for tensor in batch)
        seed_all(seed)
        self.trace = []
        self.step.context |= {"epoch": epoch, "indices": indices}
        self.step(x, y, lr)
        self.steps += 1

    def saved(self) -> Tensors:
        return load(save(cpu_copy(self.step.state.state_dict())))

    def load(self, saved: Tensors) -> "WatchedStep":
        self.step.state.load_state_dict(saved)
        self.steps = 1  # or more
        return self

    def weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.model.parameters()])

    def _record(self, module: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
        with suppress(RuntimeError):  # inside torch.vmap, no value can be read
            if module is self.model and inputs:
                x = inputs[0].detach()
                evaluating = bool(self.layers) and not any(m.training for m in self.layers)
                in_range = not (x.min() < -0.01 or x.max() > 1.01)
                gradients = torch.is_grad_enabled(), inputs[0].requires_grad
                self.passes.append(Pass(*gradients, evaluating, in_range))
                self.trace += [(self.running, x.clone())]
                self.trace += [(self.recipe.model.target, logits.detach().clone())]

    def _record_attack(self, x: Tensor) -> None:
        self.has_attacked |= x.requires_grad

    def _run(self, part: BatchFunction, function: Callable[[], Any]) -> tuple[Any, list[Pass]]:
        """Run a plug-in's code. Returns its result, and its calls of the model."""
        self.passes, self.running, self.has_attacked = [], part.target, False
        had_gradients = self._has_gradients()
        with blaming(part.target, self.notes):
            result = function()
        if self._has_gradients() and not had_gradients:
            self.leak = part.target, self.passes
        self.running = self.recipe.model.target
        if isinstance(result, Tensor):
            self.trace.append((part.target, result.detach().clone()))
        return result, self.passes

    def _augment(self, part: BatchFunction, function: Any, x: Tensor, **extras: Any) -> Any:
        shape, brightest = x.shape, float(x.max())
        result, _ = self._run(part, partial(function, x, **extras))
        if not isinstance(result, Tensor) or result.shape != shape:
            return result  # the step refuses it
        if not result.is_floating_point() or result.dtype == torch.float64:
            raise Refusal(f"{part.target} returns {result.dtype}. Return float32 images in [0, 1].")
        low, high = map(float, result.detach().aminmax())
        if not -1e-3 <= low <= high <= 1 + 1e-3:
            raise Refusal(
                f"{part.target} returns pixels from {low:.3g} to {high:.3g}, but images must stay "
                "in [0, 1], where the attack works. Clamp them, and do not normalise them: the "
                "model does that."
            )
        if not self.steps and 0 < high < brightest / 128:
            raise Refusal(
                f"{part.target} returns pixels of at most {high:.3g}. Its batch is already in "
                "[0, 1], so do not divide it by 255."
            )
        return result

    def _prepare(
        self, part: BatchFunction, function: Any, model: Any, x: Tensor, *args: Any, **extras: Any
    ) -> Any:
        """Call a method or a regulariser, which attacks and returns its loss function."""
        images, statistics = x.detach().clone(), self._statistics()
        loss, passes = self._run(part, partial(function, model, x, *args, **extras))
        attacked = any(one.input_has_gradient for one in passes)
        is_unused = attacked or not all(one.has_graph for one in passes)
        if is_unused and not all(map(torch.equal, statistics, self._statistics())):
            self.notes.append(
                f"{part.target} changes the batch norm statistics before its loss, as an attack on "
                "`model` in training mode does. Unless you mean that, use attacker.network, or "
                "`with robustgap.attacks.evaluating(model):`."
            )
        if part is self.step.state.method and self.recipe.regularizer and not x.equal(images):
            self.notes.append(f"{part.target} changes x in place, and the regulariser gets that x.")
        return partial(self._loss, part, loss, count()) if callable(loss) else loss

    def _loss(self, part: BatchFunction, loss: Any, calls: Iterator[int]) -> Any:
        is_repeated = next(calls) > 0
        before = cpu_copy(pack(part.state)) if is_repeated else {}
        value, passes = self._run(part, loss)
        if is_repeated:
            again = "Your optimizer calls the loss function several times in a step"
            if not passes and self._is_used_up(value):
                raise Doubt(f"{part.target} must call the model inside its loss function. {again}.")
            if self.has_attacked or save(before) != save(cpu_copy(pack(part.state))):
                what = "attacks" if self.has_attacked else "changes its state"
                self.notes.append(f"{part.target} {what} inside its loss function. {again}.")
            return value
        self._check_gradients(part)
        self._check_value(part, value, passes)
        if part is self.step.state.method:
            self._check_passes(part, passes)
        return value

    def _is_used_up(self, value: object) -> bool:
        """Whether an earlier backward pass has freed a part of its graph."""
        if isinstance(value, Tensor) and value.requires_grad:
            weights = [p for p in self.model.parameters() if p.requires_grad]
            try:
                torch.autograd.grad(value, weights, retain_graph=True, allow_unused=True)
            except RuntimeError:
                return True
        return False

    def _has_gradients(self) -> bool:
        return any(p.grad is not None and p.grad.any() for p in self.model.parameters())

    def _check_gradients(self, part: BatchFunction) -> None:
        """This comes after the loss function, which may still clear them."""
        target, passes = self.leak
        if target != part.target or not self._has_gradients():
            return
        if passes and not any(one.input_has_gradient for one in passes):
            raise Refusal(
                f"{part.target} calls backward() on a loss of its own, but only the loss that it "
                "returns trains the model. Add that loss to it, or call model.zero_grad()."
            )
        self.notes.append(
            f"The attack of {part.target} leaves gradients on the weights. They are discarded, "
            "and only the returned loss trains the model. torch.autograd.grad is faster."
        )

    def _check_value(self, part: BatchFunction, value: object, passes: list[Pass]) -> None:
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            shape = f" of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
            raise Refusal(
                f"The loss of {part.target} is a {type(value).__name__}{shape}. It must be a "
                "tensor with one number, such as the batch's mean."
            )
        tensor = torch.as_tensor(value)
        if not tensor.isfinite():
            if not self.steps:
                raise Doubt(
                    f"The first loss of {part.target} is {tensor.item()}, and not finite. Look for "
                    "a logarithm of 0, a division by 0, or a mean of no examples."
                )
            return
        reaches = not set(self.model.parameters()).isdisjoint(graph_leaves(tensor))
        # torch.utils.checkpoint can hide the weights from the graph.
        hidden = any(one.input_has_gradient and not one.has_graph for one in passes)
        is_off = part is self.step.state.regularizer and tensor == 0
        if not (reaches or (hidden and tensor.requires_grad) or is_off):
            raise Doubt(
                f"The loss of {part.target} does not reach the weights. Compute it with `model` "
                "and not attacker.network, without .detach(), .item() or torch.no_grad(). A "
                "gradient inside it needs create_graph=True."
            )

    def _check_passes(self, part: BatchFunction, passes: list[Pass]) -> None:
        if passes and all(one.is_evaluating for one in passes):
            self.notes.append(
                f"{part.target} leaves the model in eval mode, so batch norm and dropout do not "
                "train. Unless you mean that, call model.train() before the loss."
            )
        if not all(one.is_in_range for one in passes):
            self.notes.append(
                f"{part.target} trains on pixels outside [0, 1]. Unless you mean that, clamp the "
                "images, and do not normalise them: the model does that."
            )

    def _statistics(self) -> list[Tensor]:
        return [b.clone() for name, b in self.model.named_buffers() if "running_" in name]


def try_steps(recipe: Recipe, data: Data, notes: Notes) -> None:
    """Take the first steps of a run, and one more after saving and loading."""
    run = WatchedStep(recipe, data, notes)
    # Always the same images, so that what a plug-in remembers about them matters.
    batch = next(epoch_batches(data.train, data.extra, recipe, 1, run.step.state.augmentation))
    run(batch, seed=1)
    if not run.weights().isfinite().all():
        raise Doubt(
            "The first step makes the weights infinite or NaN, though its loss is finite. Look for "
            "a square root of 0 or a division by 0, and add a small number there."
        )
    run.saved()
    last = 0 if data.extra else len(data.train) % recipe.batch_size
    x, y, indices = (tensor[: max(2, last) if last else None] for tensor in batch)
    run((x, y, indices), seed=2)  # an epoch's last batch may be smaller
    _try_resuming(run, data, batch, epoch=1)
    state = run.step.state
    if state.optimizer.has_modes:
        state.update_average()  # calls its eval() and train()
    for _ in range(DRAWS):  # an augmentation may take a branch only now and then
        run.step.transformed(batch[0].clone(), BatchLog(len(batch[0])))
    functions = filter(None, [state.method, state.regularizer, state.transform])
    if recipe.epochs > 1 and any("epoch" in function.extras for function in functions):
        try:
            _try_resuming(run, data, batch, recipe.epochs)
        except Exception as error:  # it may need what the epochs before would have left
            if is_broken_rule(error):
                raise
            plugins = [one for one in recipe.functions().values() if not one.built_in]
            notes.append(
                f"After a jump to epoch {recipe.epochs}: {explain(error, plugins)}. Ignore this if "
                "it only needs the epochs in between."
            )


def _try_resuming(run: WatchedStep, data: Data, batch: Batch, epoch: int) -> None:
    saved = run.saved()
    run(batch, seed=3, epoch=epoch)
    run.saved()
    with fresh_globals(list(run.recipe.functions().values())):
        resumed = WatchedStep(run.recipe, data, run.notes).load(saved)
    resumed(batch, seed=3, epoch=epoch)
    for (target, expected), (_, actual) in zip(run.trace, resumed.trace, strict=False):
        same_shape = expected.shape == actual.shape
        if not (same_shape and torch.allclose(expected, actual, 1e-5, 1e-6, equal_nan=True)):
            place = "a buffer" if target == run.recipe.model.target else "`state`"
            run.notes.append(
                f"{target} computes another step after saving and loading, so a resumed run "
                f"would be wrong. Keep all that changes in {place}, and draw random numbers from "
                "the global generators."
            )
            return
