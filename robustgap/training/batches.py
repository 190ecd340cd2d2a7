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
    """The batches depend only on the seed and the epoch, so resuming needs no generator state."""
    device, size = train.device, recipe.batch_size
    generator = torch.Generator(device).manual_seed(derive_seed(recipe.seed, "batches", epoch))
    order = torch.randperm(len(train), generator=generator, device=device)
    if extra is None and len(train) % size == 1:
        # Batch norm cannot train on one image, so add the first image to the last batch.
        order = torch.cat([order, order[:1]])
    extra_per_batch = 0 if extra is None else size // 2
    # Draw all random numbers first, so that memory-mapped images can be prefetched.
    train_picks, extra_picks = [], []
    for index in order.split(size - extra_per_batch)[: batches_per_epoch(train, recipe)]:
        train_picks.append(train.pick(index, aug, generator))
        if extra is not None:
            count = min(extra_per_batch, len(index))
            drawn = torch.randint(len(extra), (count,), generator=generator, device=device)
            extra_picks.append(extra.pick(drawn, aug, generator))
    if extra is None:
        yield from train.read(train_picks)
        return
    batches = zip(train.read(train_picks), extra.read(extra_picks), strict=True)
    for (x, y), (extra_x, extra_y) in batches:
        yield torch.cat([x, extra_x]), torch.cat([y, extra_y])
