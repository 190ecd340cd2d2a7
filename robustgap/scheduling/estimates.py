"""What trainings will cost in time and disk, worked out without torch."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from robustgap.config.recipe import Recipe
from robustgap.data.availability import known_size

GPU_FLOP_PER_SECOND = 1e14  # assumed
# Measured on one core, as docs/performance.md describes.
CORE_FLOP_PER_SECOND = 4.4e10
CORE_SECONDS_A_PASS = 2e-3  # of one batch, whatever its size: this rules tiny models


@dataclass(frozen=True)
class Size:
    flop: float  # of one image's forward pass
    parameters: float  # with 10 classes


# By function, depth, width and image shape.
SIZES: dict[tuple[str, int | None, int | None, tuple[int, ...]], Size] = {
    ("resnet", 18, 64, (3, 32, 32)): Size(1.11e9, 1.12e7),
    ("wide_resnet", 28, 10, (3, 32, 32)): Size(1.05e10, 3.65e7),
    ("wide_resnet", 34, 10, (3, 32, 32)): Size(1.33e10, 4.62e7),
    ("preact_resnet", 18, 64, (3, 32, 32)): Size(1.11e9, 1.12e7),
    ("preact_resnet", 50, 64, (3, 64, 64)): Size(1.04e10, 2.35e7),
    ("small_cnn", None, 32, (1, 28, 28)): Size(1.99e7, 3.12e5),
    ("tiny_cnn", 2, 16, (1, 8, 8)): Size(8.35e4, 5.08e3),
    ("tiny_resnet", 2, 16, (1, 8, 8)): Size(1.57e5, 7.42e3),
    ("tiny_preact", 2, 16, (1, 8, 8)): Size(1.57e5, 7.42e3),
}
# The forward passes in each method's loss, and those that its attack adds to its steps.
FORWARDS = {"trades": (2, 1), "mart": (2, 0)}


def size(recipe: Recipe) -> Size | None:
    model, known = recipe.model, known_size(recipe.dataset)
    if known is None or not model.built_in:
        return None
    name = model.target.rpartition(".")[2]
    return SIZES.get((name, model.params.get("depth"), model.params.get("width"), known[1]))


def passes(recipe: Recipe) -> int:
    """The cost of training on one image, in forward passes. A user's method counts as AT.

    A gradient for the input costs one more pass, and one for the weights two more.
    """
    loss, extra = FORWARDS.get(recipe.method.identity()["function"], (1, 0))
    attack = extra + 2 * recipe.attack.steps if recipe.attack else 0
    return attack + 3 * loss * (2 if recipe.optimizer.rho else 1)


def flop(recipe: Recipe) -> float | None:
    """Of the training steps. Extra data takes the place of other images, so it adds none."""
    model, known = size(recipe), known_size(recipe.dataset)
    return model.flop * passes(recipe) * known[0] * recipe.epochs if model and known else None


def disk(recipe: Recipe) -> float | None:
    """The bytes of init, best, last and the kept epochs."""
    model = size(recipe)
    return 4 * model.parameters * (3 + len(recipe.keep_epochs or ())) if model else None


@dataclass(frozen=True)
class Time:
    seconds: float
    basis: dict[str, int]  # trainings, by where their figure comes from


def core_seconds(recipe: Recipe) -> float | None:
    """Of the whole training on one CPU core."""
    operations, known = flop(recipe), known_size(recipe.dataset)
    if operations is None or known is None:
        return None
    calls = passes(recipe) * math.ceil(known[0] / recipe.batch_size) * recipe.epochs
    return operations / CORE_FLOP_PER_SECOND + calls * CORE_SECONDS_A_PASS


def time_left(
    left: Sequence[tuple[Recipe, int]], timed: Sequence[tuple[Recipe, float]], on_cpu: bool = False
) -> Time:
    """`left` has the epochs that remain of each training, `timed` the seconds of finished ones."""
    spent: dict[object, float] = defaultdict(float)
    done: dict[object, float] = defaultdict(float)
    for recipe, seconds in timed:
        spent[_kind(recipe)] += seconds
        done[_kind(recipe)] += passes(recipe) * recipe.epochs
        if operations := flop(recipe):
            spent["flop"] += seconds
            done["flop"] += operations
    total, basis = 0.0, Counter[str]()
    for recipe, epochs in left:
        kind, operations = _kind(recipe), (flop(recipe) or 0) * epochs / recipe.epochs
        if kind in done:
            total += passes(recipe) * epochs * spent[kind] / done[kind]
            basis["same model"] += 1
        elif flop(recipe) is None:
            basis["unknown"] += 1
        elif "flop" in done:
            total += operations * spent["flop"] / done["flop"]
            basis["other models"] += 1
        elif on_cpu:
            total += (core_seconds(recipe) or 0) * epochs / recipe.epochs
            basis["measured"] += 1
        else:
            total += operations / GPU_FLOP_PER_SECOND
            basis["assumed"] += 1
    return Time(total, dict(basis))


def _kind(recipe: Recipe) -> str:
    return repr((recipe.model, recipe.dataset))
