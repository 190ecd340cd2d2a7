"""What runs will cost, from counts of operations. The built-in models need no torch for it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from robustgap.config import Component, MeasureConfig, Recipe
from robustgap.config.recipe import TEST_SELECTION_SIZE
from robustgap.data.datasets import Sizes, dataset_sizes

GPU_FLOP_PER_SECOND = 1e14  # assumed
# Measured on one core, as docs/performance.md describes.
CORE_FLOP_PER_SECOND = 4.4e10
CORE_SECONDS_A_PASS = 2e-3  # of one batch, whatever its size: this rules tiny models
# Assumed, until `calibrate` has measured a job's memory.
CUDA_PROCESS_BYTES, CPU_PROCESS_BYTES = 2.5e9, 0.8e9
FLOP_AN_ACTIVATION_BYTE = 200


@dataclass(frozen=True)
class ModelSize:
    flop: float  # of one image's forward pass
    parameters: float  # with 10 classes


# By function, depth, width and image shape.
SIZES: dict[tuple[str, int | None, int | None, tuple[int, ...]], ModelSize] = {
    ("resnet", 18, 64, (3, 32, 32)): ModelSize(1.11e9, 1.12e7),
    ("wide_resnet", 28, 10, (3, 32, 32)): ModelSize(1.05e10, 3.65e7),
    ("wide_resnet", 34, 10, (3, 32, 32)): ModelSize(1.33e10, 4.62e7),
    ("preact_resnet", 18, 64, (3, 32, 32)): ModelSize(1.11e9, 1.12e7),
    ("preact_resnet", 50, 64, (3, 64, 64)): ModelSize(1.04e10, 2.35e7),
    ("small_cnn", None, 32, (1, 28, 28)): ModelSize(1.99e7, 3.12e5),
    ("tiny_cnn", 2, 16, (1, 8, 8)): ModelSize(8.35e4, 5.08e3),
    ("tiny_resnet", 2, 16, (1, 8, 8)): ModelSize(1.57e5, 7.42e3),
    ("tiny_preact", 2, 16, (1, 8, 8)): ModelSize(1.57e5, 7.42e3),
    ("tiny_cnn", 4, 16, (3, 32, 32)): ModelSize(2.60e6, 7.09e4),
    ("tiny_resnet", 4, 16, (3, 32, 32)): ModelSize(6.27e6, 1.57e5),
    ("tiny_preact", 4, 16, (3, 32, 32)): ModelSize(6.27e6, 1.57e5),
}
_counted: dict[str, ModelSize | None] = {}
# The forward passes in each method's loss, and those that its attack adds to its steps.
FORWARDS = {"trades": (2, 1), "mart": (2, 0)}


def model_size(recipe: Recipe) -> ModelSize | None:
    """None for a model that is not in the table, unless `count` has seen it."""
    model, shape = recipe.model, dataset_sizes(recipe.dataset).shape
    key = model.identity()["function"], model.params.get("depth"), model.params.get("width"), shape
    return (SIZES.get(key) if model.built_in else None) or _counted.get(_kind(recipe))


def count_model_size(recipe: Recipe) -> None:
    """Find the size of a model that the table lacks. This imports torch, and the model's file."""
    if model_size(recipe) or _kind(recipe) in _counted:
        return
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from robustgap import models

    known = dataset_sizes(recipe.dataset)
    try:
        net = models.build(recipe.model, known.shape, known.classes).eval()
        with FlopCounterMode(display=False) as counter:
            net(torch.zeros(2, *known.shape))
        found = ModelSize(counter.get_total_flops() / 2, sum(p.numel() for p in net.parameters()))
    except Exception:  # anyone's model may need a GPU, or a file that only the nodes have
        found = None
    _counted[_kind(recipe)] = found


def passes(recipe: Recipe) -> int:
    """The cost of training on one image, in forward passes. A user's method counts as AT.

    A gradient for the input costs one more pass, and one for the weights two more.
    """
    loss, extra = FORWARDS.get(recipe.method.identity()["function"], (1, 0))
    attack = extra + 2 * recipe.attack.steps if recipe.attack else 0
    return attack + 3 * loss * (2 if recipe.optimizer.rho else 1)


def validation_images(recipe: Recipe) -> int:
    known = dataset_sizes(recipe.dataset)
    return known.val if recipe.selection.split == "val" else min(known.test, TEST_SELECTION_SIZE)


def measure_passes(
    measure: Component, measuring: MeasureConfig, recipe: Recipe, known: Sizes
) -> float:
    """About how many forward passes of one image a measure takes, when it follows `errors`."""
    examples = min(measuring.sampling.examples, known.train)
    few, given = min(measuring.sampling.few_examples, examples), measure.params
    attack, draws = 2 * measuring.attack.steps + 1, given.get("draws", 10)
    tested = min(given.get("examples") or measuring.sampling.few_examples, known.test)
    sigmas = 7  # of a search's ten, since a draw stops once its answer is certain
    return 1 + {
        "errors": (known.train + known.test) * (attack + 3),
        "clean_errors": known.train + known.test,
        "gap_autoattack": 2 * tested * 3000,
        "local_dispersion": tested * draws * 2 * (recipe.attack or measuring.attack).steps,
        "boundary_thickness": few * (2 * given.get("steps", 10) + 2 + given.get("points", 128)),
        "average_flat": few * draws * attack,
        "w_grad_norm": few * 30,  # one image at a time
        **dict.fromkeys(("pacbayes_flat", "pacbayes_mag_flat"), few * draws * sigmas),
        **dict.fromkeys(("kl_divergence", "local_lip"), examples * attack),
        **dict.fromkeys(("estimated_sharpness", "estimated_inv_sharpness"), examples * 4),
        **dict.fromkeys(("num_params", "path_norm", "euclid_init_norm"), 0),
        **dict.fromkeys(("log_prod_of_spec", "log_prod_of_fro"), 0),
    }.get(measure.identity()["function"], examples)


def training_flop(recipe: Recipe) -> float | None:
    """Of the training steps. Extra data takes the place of other images, so it adds none."""
    model, images = model_size(recipe), dataset_sizes(recipe.dataset).train * recipe.epochs
    return model.flop * passes(recipe) * images if model else None


def disk_bytes(recipe: Recipe) -> float | None:
    """The bytes of init, best, last and the kept epochs."""
    model = model_size(recipe)
    return 4 * model.parameters * (3 + len(recipe.keep_epochs or ())) if model else None


def state_bytes(recipe: Recipe) -> float | None:
    """Of the weights and the optimizer's state, which a run resumes from."""
    model = model_size(recipe)
    return (
        4 * model.parameters * (3 if recipe.optimizer.algorithm == "adam" else 2) if model else None
    )


def host_bytes(recipe: Recipe, eval_batch_size: int, on_cpu: bool) -> float | None:
    """Of one run: torch itself, checkpoints on their way to disk and, on a CPU, activations."""
    model, state = model_size(recipe), state_bytes(recipe)
    if model is None or state is None:
        return None
    if not on_cpu:
        return CUDA_PROCESS_BYTES + 5 * state
    images = max(recipe.batch_size, eval_batch_size)
    return CPU_PROCESS_BYTES + 7 * state + images * model.flop / FLOP_AN_ACTIVATION_BYTE


def core_seconds(recipe: Recipe) -> float | None:
    """Of the whole training on one CPU core."""
    if (operations := training_flop(recipe)) is None:
        return None
    calls = (
        passes(recipe)
        * math.ceil(dataset_sizes(recipe.dataset).train / recipe.batch_size)
        * recipe.epochs
    )
    return operations / CORE_FLOP_PER_SECOND + calls * CORE_SECONDS_A_PASS


def time_left(
    left: Sequence[tuple[Recipe, int]], timed: Sequence[tuple[Recipe, float]], on_cpu: bool = False
) -> list[tuple[float, str]]:
    """The seconds of each training, with the source of that estimate.

    `left` has the epochs that remain of each training, and `timed` the seconds of finished ones.
    """
    spent: dict[object, float] = defaultdict(float)
    done: dict[object, float] = defaultdict(float)
    for recipe, seconds in timed:
        spent[_kind(recipe)] += seconds
        done[_kind(recipe)] += passes(recipe) * recipe.epochs
        if operations := training_flop(recipe):
            spent["flop"] += seconds
            done["flop"] += operations
    each = []
    for recipe, epochs in left:
        kind, operations = _kind(recipe), (training_flop(recipe) or 0) * epochs / recipe.epochs
        if kind in done:
            each.append((passes(recipe) * epochs * spent[kind] / done[kind], "same model"))
        elif training_flop(recipe) is None:
            each.append((0.0, "unknown"))
        elif "flop" in done:
            each.append((operations * spent["flop"] / done["flop"], "other models"))
        elif on_cpu:
            each.append(((core_seconds(recipe) or 0) * epochs / recipe.epochs, "measured"))
        else:
            each.append((operations / GPU_FLOP_PER_SECOND, "assumed"))
    return each


def _kind(recipe: Recipe) -> str:
    return repr((recipe.model, recipe.dataset))
