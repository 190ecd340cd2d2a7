"""Learning rate schedules."""

import math
from collections.abc import Callable

from robustgap.config import Recipe

# Maps the number of epochs trained to a learning rate. 2.5 is the middle of the third epoch.
Schedule = Callable[[float], float]


def step_decay(recipe: Recipe) -> Schedule:
    """Multiply the learning rate by `lr_decay` at the first new epoch after each milestone."""

    def lr(epochs: float) -> float:
        # 1e-9 allows for rounding: 0.6 * 100 may come out slightly above 60.
        passed = sum(math.floor(epochs) >= at * recipe.epochs - 1e-9 for at in recipe.milestones)
        return recipe.lr * recipe.lr_decay**passed

    return lr
