"""Learning rate schedules."""

import math
from collections.abc import Callable

from robustgap.config import Recipe

Schedule = Callable[[float], float]
"""Gives a step's learning rate from the epochs before it. 2.5 is the middle of the third epoch."""


def step_decay(recipe: Recipe) -> Schedule:
    """The rate is multiplied by `lr_decay` at the first new epoch after each milestone."""

    def lr(epochs: float) -> float:
        # The margin is for rounding: 0.6 * 100 may come out slightly above 60.
        passed = sum(math.floor(epochs) >= at * recipe.epochs - 1e-9 for at in recipe.milestones)
        return recipe.lr * recipe.lr_decay**passed

    return lr
