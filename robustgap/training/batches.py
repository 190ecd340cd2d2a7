"""The batches of one epoch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from robustgap.config import Recipe, derive_seed
from robustgap.data.augment import Augmentation
from robustgap.data.images import Images


def batches_per_epoch(train: Images, recipe: Recipe) -> int:
    return math.ceil(len(train) / recipe.batch_size)


def epoch_batches(
    train: Images, extra: Images | None, recipe: Recipe, epoch: int, aug: Augmentation | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """They depend on the seed and the epoch alone, so a resumed run needs no generator state."""
    device, size = train.device, recipe.batch_size
    generator = torch.Generator(device).manual_seed(derive_seed(recipe.seed, "batches", epoch))
    order = torch.randperm(len(train), generator=generator, device=device)
    if extra is None and len(train) % size == 1:
        # Batch norm cannot train on one image, so the last gets the first for company.
        order = torch.cat([order, order[:1]])
    borrowed = 0 if extra is None else size // 2
    # All of the epoch's draws come first, so that mapped images can be fetched ahead.
    own, more = [], []
    for index in order.split(size - borrowed)[: batches_per_epoch(train, recipe)]:
        own.append(train.pick(index, aug, generator))
        if extra is not None:
            count = min(borrowed, len(index))
            drawn = torch.randint(len(extra), (count,), generator=generator, device=device)
            more.append(extra.pick(drawn, aug, generator))
    if extra is None:
        yield from train.read(own)
        return
    for (x, y), (more_x, more_y) in zip(train.read(own), extra.read(more), strict=True):
        yield torch.cat([x, more_x]), torch.cat([y, more_y])
