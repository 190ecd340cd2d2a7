"""One training step. Nothing in it waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustgap.attacks import Network
from robustgap.config import Recipe
from robustgap.devices import autocast
from robustgap.errors import Refusal
from robustgap.models.attack_model import make_attack_model
from robustgap.models.copies import copy_model, restoring_buffers
from robustgap.store.nested_state import pack, unpack
from robustgap.training import methods
from robustgap.training.logged_numbers import BatchLog, EpochLog
from robustgap.training.methods import Attacker, Loss
from robustgap.training.train_state import TrainState
from robustgap.training.weight_perturbation import awp_weights, perturbed_backward


class AutocastModel(nn.Module):
    """The `model` that a training method receives. Its logits are float32 in every precision."""

    def __init__(self, net: nn.Module, precision: str) -> None:
        super().__init__()

        def call(x: Tensor) -> Tensor:
            with autocast(x.device, precision):
                return net(x).float()

        self.net, self.precision = net, precision
        self.call: Network = call  # replaced by its compiled version

    def forward(self, x: Tensor) -> Tensor:
        return self.call(x)

    def __deepcopy__(self, _memo: object) -> "AutocastModel":
        """A plain copy would still call the original network."""
        return AutocastModel(copy_model(self.net), self.precision)


class Batch(NamedTuple):
    """A batch after its attack."""

    loss: Loss
    log: BatchLog


class Step:
    def __init__(
        self, model: nn.Module, recipe: Recipe, precision: str, example: Tensor, examples: int = 0
    ) -> None:
        """`example` is a few images, and `examples` the number of training and extra images."""
        self.model, self.recipe = model, recipe
        # What a method can ask for. The trainer keeps the epoch and the indices up to date.
        self.context: dict[str, Any] = {"epoch": 1, "indices": None, "examples": examples}
        self.context["label_smoothing"] = recipe.label_smoothing or 0.0
        self.state = TrainState(recipe, model, precision)
        self.functions = list(filter(None, [self.state.method, self.state.regularizer]))
        self.extras = {name for function in self.functions for name in function.extras}
        uses_awp = self.state.optimizer.rho and not recipe.optimizer.sam
        self.perturbed = awp_weights(model, example) if uses_awp else []
        self.frozen = make_attack_model(model, example, precision)
        self.trained = AutocastModel(model, precision)
        self.attacked: Network = self.frozen  # replaced by its compiled version
        self.replay: Callable[[Tensor, Tensor], Tensor] | None = None  # `backward` as a CUDA graph
        self.uses_copy = not methods.attacks_live_model(self.state.method.function, recipe.attack)
        self.batch: Batch | None = None  # what `backward` last worked on
        self.logged = EpochLog()

    def __call__(self, x: Tensor, y: Tensor, lr: float) -> Tensor:
        log = BatchLog(len(x))
        value = (self.replay or self.backward)(self.transformed(x, log), y)
        batch, self.batch = self.batch, None
        assert batch
        self.logged.add(log)
        self.logged.add(batch.log)
        self.state.update(lr, value, partial(self._backward_again, batch.loss))
        return value

    def transformed(self, x: Tensor, log: BatchLog) -> Tensor:
        if not self.state.transform:
            return x
        changed = self.state.transform(self._context(x) | {"log": log}, x)
        if not isinstance(changed, Tensor) or changed.shape != x.shape:
            raise Refusal(
                f"{self.state.transform.target} must return one tensor with the shape of its "
                "batch. To change the labels too, write a method."
            )
        return changed

    def _context(self, x: Tensor) -> dict[str, Any]:
        functions = filter(None, [*self.functions, self.state.transform])
        # A trial or a calibration has no indices.
        if self.context["indices"] is None and any("indices" in f.extras for f in functions):
            indices = torch.arange(len(x), device=x.device) % (self.context["examples"] or len(x))
            return self.context | {"indices": indices}
        return self.context

    def backward(self, x: Tensor, y: Tensor) -> Tensor:
        """Run the attack, put the weight gradients in `.grad`, and return the loss."""
        self.batch = self.attack(x, y, self.trained)
        return self._differentiate(self.batch.loss)

    def attack(self, x: Tensor, y: Tensor, trained: AutocastModel) -> Batch:
        attacker, log = None, BatchLog(len(x))
        if self.recipe.attack:
            if self.uses_copy:
                self.frozen.refresh()
            attacker = Attacker(self.attacked, self.recipe.attack, self.model)
        context = self._context(x) | {"log": log}
        terms = [self.state.method(context, trained, x, y, attacker)]
        if self.state.regularizer:
            # In float32 and uncompiled, because a regulariser may need second derivatives.
            terms.append(
                self.state.regularizer(context, self.model, x, y, self.recipe.selection.attack)
            )

        for function, term in zip(self.functions, terms, strict=True):
            if not callable(term):
                raise Refusal(
                    f"{function.target} must return a function that computes the loss, as in "
                    "`return lambda: loss(model(x))`."
                )

        def loss() -> Tensor:
            total = reduce(torch.add, (term() for term in terms))
            self.state.optimizer.zero_grad()  # a method's own attack may have called backward()
            log.is_open = False  # any later call is at other weights
            return total.squeeze() if total.dim() else total

        return Batch(loss, log)

    @contextmanager
    def spare_states(self) -> Iterator[None]:
        """Let the method, the regulariser and the augmentation work on copies of their states."""
        device = next(self.model.parameters()).device
        with ExitStack() as stack:
            for function in filter(None, [*self.functions, self.state.transform]):
                stack.callback(setattr, function, "state", function.state)
                # deepcopy refuses a tensor that has a graph, such as the last batch's logits.
                packed = pack(function.state, device, weights=())
                function.state = unpack({name: t.detach() for name, t in packed.items()}, device)
            yield

    def _differentiate(self, loss: Loss) -> Tensor:
        rho = self.state.optimizer.rho
        if rho and self.recipe.optimizer.sam:
            trainable: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
            return perturbed_backward(self.model, trainable, loss, rho, sam=True)
        if rho:
            return perturbed_backward(self.model, self.perturbed, loss, rho)
        value = loss()
        value.backward()
        return value.detach()

    def _backward_again(self, loss: Loss) -> Tensor:
        with restoring_buffers(self.model):  # batch norm counts each batch once
            return self._differentiate(loss)
