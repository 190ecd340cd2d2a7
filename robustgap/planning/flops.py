"""Estimates a run's cost from operation counts. For the built-in models, it needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from robustgap.config import Component, MeasureConfig, Recipe
from robustgap.config.measure_config import APGD_STEPS, CURVE_IMAGES, checked_images
from robustgap.config.recipe import TEST_SELECTION_SIZE
from robustgap.data.datasets import Sizes, dataset_sizes

GPU_FLOP_PER_SECOND = 1e14  # assumed
# From one core of a 2.0 GHz Xeon: a float32 ResNet-18 AT step, and the times of study=mini.
CORE_FLOP_PER_SECOND = 4.4e10
CORE_SECONDS_PER_PASS = 2e-3  # per batch of any size; most of the time of a tiny model
# Assumed, until `calibrate` has measured a job's memory.
CUDA_PROCESS_BYTES, CPU_PROCESS_BYTES = 2.5e9, 0.8e9
FLOP_PER_ACTIVATION_BYTE = 200
CHECK_PASSES, CURVE_PASSES = 60, 160  # for each image of the attack check, and of the eps curve
SQUARE_QUERIES = 5000  # as in AutoAttack
VALIDATION_PASSES = 22  # per image: PGD-10, and the clean and the adversarial logits


@dataclass(frozen=True)
class ModelSize:
    flop: float  # per image, in one forward pass
    parameters: float  # with 10 classes


# By function, depth, width and image shape.
SIZES: dict[tuple[str, int | None, int | None, tuple[int, ...]], ModelSize] = {
    ("resnet", 18, 64, (3, 32, 32)): ModelSize(1.11e9, 1.12e7),
    ("wide_resnet", 28, 10, (3, 32, 32)): ModelSize(1.05e10, 3.65e7),
    ("wide_resnet", 34, 10, (3, 32, 32)): ModelSize(1.33e10, 4.62e7),
    ("preact_resnet", 18, 64, (3, 32, 32)): ModelSize(1.11e9, 1.12e7),
    ("preact_resnet", 50, 64, (3, 64, 64)): ModelSize(1.04e10, 2.35e7),
    ("fast_cnn", 2, 64, (3, 32, 32)): ModelSize(1.10e8, 1.87e6),
    ("small_cnn", None, 32, (1, 28, 28)): ModelSize(1.99e7, 3.12e5),
    ("tiny_cnn", 2, 16, (1, 8, 8)): ModelSize(8.35e4, 5.08e3),
    ("tiny_resnet", 2, 16, (1, 8, 8)): ModelSize(1.57e5, 7.42e3),
    ("tiny_preact", 2, 16, (1, 8, 8)): ModelSize(1.57e5, 7.42e3),
    ("tiny_cnn", 4, 16, (3, 32, 32)): ModelSize(2.60e6, 7.09e4),
    ("tiny_resnet", 4, 16, (3, 32, 32)): ModelSize(6.27e6, 1.57e5),
    ("tiny_preact", 4, 16, (3, 32, 32)): ModelSize(6.27e6, 1.57e5),
}
UNKNOWN = ModelSize(0, 0)  # so that such a model adds nothing to a total
_counted: dict[str, ModelSize] = {}
# By method: the forward passes in its loss, and the extra forward passes in its attack.
FORWARDS = {"trades": (2, 1), "mart": (2, 0)}


def model_size(recipe: Recipe) -> ModelSize:
    """UNKNOWN for a model that is not in the table, unless `count_model_size` has counted it."""
    listed = listed_size(recipe.model, dataset_sizes(recipe.dataset).shape)
    return listed or _counted.get(_kind(recipe), UNKNOWN)


def listed_size(model: Component, shape: tuple[int, ...]) -> ModelSize | None:
    key = model.identity()["function"], model.params.get("depth"), model.params.get("width"), shape
    return SIZES.get(key) if model.built_in else None


def count_model_size(recipe: Recipe) -> None:
    """Count the size of a model that is not in the table. This imports torch and the model."""
    if model_size(recipe) is not UNKNOWN or _kind(recipe) in _counted:
        return
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from robustgap import models

    sizes = dataset_sizes(recipe.dataset)
    try:
        net = models.build(recipe.model, sizes.shape, sizes.classes).eval()
        with FlopCounterMode(display=False) as counter:
            net(torch.zeros(2, *sizes.shape))
        size = ModelSize(counter.get_total_flops() / 2, sum(p.numel() for p in net.parameters()))
    except Exception:  # a user's model may need a GPU, or a file that only the nodes have
        size = UNKNOWN
    _counted[_kind(recipe)] = size


def passes(recipe: Recipe) -> int:
    """The cost of training on one image, in forward passes. A user's method counts as AT.

    The input gradient costs one more pass, and the weight gradient costs two more.
    """
    loss, extra = FORWARDS.get(recipe.method.identity()["function"], (1, 0))
    attack = extra + 2 * recipe.attack.steps if recipe.attack else 0
    # A regulariser counts as grad_align, which differentiates two input gradients.
    loss += 4 * bool(recipe.regularizer)
    return attack + 3 * loss * (2 if recipe.optimizer.rho else 1)


def validation_images(recipe: Recipe) -> int:
    sizes = dataset_sizes(recipe.dataset)
    return sizes.val if recipe.selection.split == "val" else min(sizes.test, TEST_SELECTION_SIZE)


def measure_passes(
    measure: Component,
    measuring: MeasureConfig,
    recipe: Recipe,
    sizes: Sizes,
    robust: Mapping[str, float] | None = None,
) -> float:
    """The approximate cost of a measure in single-image forward passes, once `errors` has run.

    `robust` is the share of each split that survives an attack. The default is all of it.
    """
    examples = min(measuring.sampling.examples, sizes.train)
    few, params = min(measuring.sampling.few_examples, examples), measure.params
    restarts = measuring.attack.restarts or 1
    attack, draws = restarts * (2 * measuring.attack.steps + 1), params.get("draws", 10)
    gap_attack = restarts * 2 * APGD_STEPS if params.get("attack") == "apgd" else attack
    wanted = params.get("examples") or measuring.sampling.few_examples
    tested, robust = min(wanted, sizes.test), robust or {"train": 1, "test": 1}
    audited = min(params.get("examples") or sizes.test, sizes.test)
    sigmas = 7  # the search tries ten, but stops drawing for a sigma once the answer is certain
    return 1 + {
        "errors": (min(params.get("examples") or sizes.train, sizes.train) + sizes.test)
        * (gap_attack + 3),
        "clean_errors": sizes.train + sizes.test,
        "gap_autoattack": tested * _autoattack_passes(sizes.classes, robust["test"])
        + params.get("train", True)
        * min(wanted, sizes.train)
        * _autoattack_passes(sizes.classes, robust["train"]),
        "attack_check": min(
            params.get("examples") or checked_images(measuring.sampling), sizes.test
        )
        * CHECK_PASSES,
        "audit": audited * _audit_passes(params, sizes.classes, robust["test"])
        + params.get("train", True)
        * min(audited, sizes.train)
        * _audit_passes(params, sizes.classes, robust["train"]),
        "audit_curve": min(audited, CURVE_IMAGES) * CURVE_PASSES,
        "local_dispersion": tested * draws * 2 * (recipe.attack or measuring.attack).steps,
        "boundary_thickness": few * (2 * params.get("steps", 10) + 2 + params.get("points", 128)),
        "average_flat": few * draws * attack,
        "worst_case_sharpness": few * 3 * (params.get("steps", 20) + 1),
        **dict.fromkeys(("hessian_trace", "weight_curvature_index"), few * 3 * draws),
        "w_grad_norm": few * 30,  # one image at a time
        **dict.fromkeys(("pacbayes_flat", "pacbayes_mag_flat"), few * draws * sigmas),
        **dict.fromkeys(("kl_divergence", "local_lip"), examples * attack),
        **dict.fromkeys(("estimated_sharpness", "estimated_inv_sharpness"), examples * 4),
        **dict.fromkeys(("num_params", "path_norm", "euclid_init_norm"), 0),
        **dict.fromkeys(("log_prod_of_spec", "log_prod_of_fro"), 0),
    }.get(measure.identity()["function"], examples)


def _audit_passes(params: Mapping[str, Any], classes: int, robust: float) -> float:
    """For a healthy model. Masked gradients turn on attacks that cost about ten times as much."""
    effort = params.get("effort", "standard")
    screened = min(3 if effort == "quick" else 9, classes - 1)
    own = 10 + robust * ((20 if effort == "quick" else 60) + 7 * screened)
    return own + (effort == "full") * robust * _autoattack_passes(classes, 1)


def _autoattack_passes(classes: int, robust: float) -> float:
    """All images get APGD. Only the survivors get the targeted APGD, FAB and Square."""
    return 2 * APGD_STEPS + robust * (min(9, classes - 1) * 5 * APGD_STEPS + SQUARE_QUERIES)


def training_flop(recipe: Recipe) -> float:
    """The FLOP of all training steps. Extra data replaces other images, so it adds nothing."""
    images = dataset_sizes(recipe.dataset).train * recipe.epochs
    return model_size(recipe).flop * passes(recipe) * images


def disk_bytes(recipe: Recipe) -> float:
    """The size of the stored weights: init, best, last and the kept epochs."""
    return 4 * model_size(recipe).parameters * (3 + len(recipe.keep_epochs or ()))


def state_bytes(recipe: Recipe) -> float:
    """The size of the checkpoint that a run resumes from: the weights and the optimizer state."""
    copies = (2 if recipe.optimizer.algorithm == "sgd" else 3) + bool(recipe.averaging)
    return 4 * model_size(recipe).parameters * copies


def host_bytes(recipe: Recipe, eval_batch_size: int, on_cpu: bool) -> float:
    """A run's host memory: torch, checkpoints waiting to be written and, on a CPU, activations."""
    model, state = model_size(recipe), state_bytes(recipe)
    if model is UNKNOWN:
        return 0
    if not on_cpu:
        return CUDA_PROCESS_BYTES + 5 * state
    images = max(recipe.batch_size, eval_batch_size)
    return CPU_PROCESS_BYTES + 7 * state + images * model.flop / FLOP_PER_ACTIVATION_BYTE


def core_seconds(recipe: Recipe) -> float:
    """The time of the entire training on one CPU core."""
    steps = math.ceil(dataset_sizes(recipe.dataset).train / recipe.batch_size) * recipe.epochs
    computing = training_flop(recipe) / CORE_FLOP_PER_SECOND
    return computing + passes(recipe) * steps * CORE_SECONDS_PER_PASS


def _kind(recipe: Recipe) -> str:
    return repr((recipe.model, recipe.dataset))
