"""The replaceable parts of a training run. The trainer uses them only through `Parts`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from robustgap.config import Recipe
from robustgap.data.augment import Augmentation, CropFlip
from robustgap.training.optimizers import Optimizer, create_optimizer
from robustgap.training.schedules import Schedule, step_decay

# File format 1 stores the tensors of these two parts without the part's name as a prefix.
UNPREFIXED = ("eval_model", "optimizer")


@dataclass
class Parts:
    """Any attribute with `state_dict` and `load_state_dict` is saved and restored with the run."""

    eval_model: (
        nn.Module
    )  # the model to validate, and to store as `best`, `last` and the kept epochs
    optimizer: Optimizer
    schedule: Schedule
    augmentation: Augmentation | None

    def state_dict(self) -> dict[str, Tensor]:
        return {
            prefix + key: tensor
            for prefix, part in self._stateful()
            for key, tensor in part.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for prefix, part in self._stateful():
            keys = [key for key in state if key.startswith(prefix)] if prefix else part.state_dict()
            part.load_state_dict({key.removeprefix(prefix): state[key] for key in keys})

    def _stateful(self) -> list[tuple[str, Any]]:
        return [
            ("" if name in UNPREFIXED else f"{name}/", part)
            for name, part in vars(self).items()
            if hasattr(part, "state_dict")
        ]


def create_parts(recipe: Recipe, model: nn.Module) -> Parts:
    return Parts(
        eval_model=model,
        optimizer=create_optimizer(model, recipe.optimizer),
        schedule=step_decay(recipe),
        augmentation=CropFlip(recipe.aug.padding, recipe.aug.flip) if recipe.aug else None,
    )
