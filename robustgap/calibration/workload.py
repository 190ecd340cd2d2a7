"""A recipe's real work on made-up images of the real shape."""

import dataclasses
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustgap import devices
from robustgap.config import Attack, Recipe
from robustgap.data.datasets import Sizes, dataset_sizes
from robustgap.data.images import Data, Images
from robustgap.training.factory import create_model
from robustgap.training.step import Step

# An attack this small costs the same as any other, and leaves results that can be compared.
TINY_EPS = 1e-6
CUDA_CONTEXT_BYTES = 0.6e9  # which torch's own count leaves out


def synthetic_data(known: Sizes, device: torch.device) -> Data:
    generator = torch.Generator().manual_seed(0)

    def images(count: int) -> Images:
        x = torch.randint(256, (count, *known.shape), dtype=torch.uint8, generator=generator)
        return Images(x, torch.randint(known.classes, (count,), generator=generator), device)

    splits = images(known.train), images(known.val), images(known.test)
    # Unequal, so that a mix-up of channels shows.
    mean = tuple(0.3 + 0.4 * (1 + channel) / known.shape[0] for channel in range(known.shape[0]))
    return Data(*splits, None, known.classes, mean, tuple(m / 2 for m in mean), "made up", None)


def batches_of(recipe: Recipe, images: int, device: torch.device) -> Data:
    return synthetic_data(
        dataclasses.replace(dataset_sizes(recipe.dataset), train=images, val=2, test=2), device
    )


def tiny(attack: Attack) -> Attack:
    return Attack.of(TINY_EPS, attack.steps, norm=attack.norm)


def precision_of(recipe: Recipe, model: nn.Module, data: Data) -> str:
    return devices.choose_precision(recipe.precision, model, data.train.device)


def new_step(recipe: Recipe, data: Data, precision: str | None = None) -> Step:
    model = create_model(recipe, data)
    recipe = dataclasses.replace(recipe, attack=recipe.attack and tiny(recipe.attack))
    precision = precision or precision_of(recipe, model, data)
    return Step(model, recipe, precision, data.train.batch(slice(0, 2))[0])


def stepping(step: Step, data: Data, size: int) -> Callable[[], Tensor]:
    """One step with the fetching of its batch. A rate of 0 keeps the numbers ordinary."""
    index = torch.arange(size, device=data.train.device)
    return lambda: step(*data.train.batch(index, step.parts.augmentation), 0.0)


def seconds(work: Callable[[], object], device: torch.device, least: float = 0) -> float:
    """Of one call, averaged over calls that take `least` seconds together."""
    calls, began = 0, time.perf_counter()
    while True:
        for _ in range(max(1, calls)):  # a GPU is waited for seldom, as in training
            work()
            calls += 1
        torch.zeros((), device=device).item()
        if (elapsed := time.perf_counter() - began) >= least:
            return elapsed / calls


def difference(found: list[Tensor], expected: list[Tensor]) -> float:
    """Relative, over all entries together. NaN if either has one."""
    ours, theirs = (
        torch.cat([t.detach().cpu().double().flatten() for t in side]) for side in (found, expected)
    )
    return float((ours - theirs).norm() / theirs.norm())


def device_bytes(device: torch.device) -> float:
    """The most that this process has held of a GPU."""
    return torch.cuda.max_memory_reserved(device) + CUDA_CONTEXT_BYTES
