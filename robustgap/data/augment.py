"""Augmentations. They work on a complete batch, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

Size = tuple[int, int]


class Augmentation(Protocol):
    """Random numbers are drawn in a separate step, so that batches can be prefetched from disk."""

    def draw(
        self,
        count: int,
        stored: Sequence[int],
        size: Size,
        device: torch.device,
        rng: Generator | None,
    ) -> Tensor:
        """The random numbers for `count` images, which have the height and width `stored`."""

    def apply(self, x: Tensor, size: Size, draws: Tensor) -> Tensor:
        """Turn stored NCHW images, uint8 or float32, into augmented images of `size`."""


@dataclass(frozen=True)
class CropFlip:
    """Zero padding, a random crop and an optional horizontal flip, done in one gather."""

    padding: int
    flip: bool

    def draw(
        self,
        count: int,
        stored: Sequence[int],
        size: Size,
        device: torch.device,
        rng: Generator | None,
    ) -> Tensor:
        height, width = (side + 2 * self.padding for side in stored)
        choices = len(_windows(height, width, size, self.flip, device)[0])
        return torch.randint(choices, (count,), generator=rng, device=device)

    def apply(self, x: Tensor, size: Size, draws: Tensor) -> Tensor:
        count, channels = x.shape[:2]
        x = F.pad(x, (self.padding,) * 4)
        rows, columns = _windows(x.shape[2], x.shape[3], size, self.flip, x.device)
        pixels = rows.index_select(0, draws) + columns.index_select(0, draws)
        pixels = pixels.flatten(2).expand(-1, channels, -1)
        return x.flatten(2).gather(2, pixels).view(count, channels, *size)


@lru_cache(maxsize=8)
def _windows(
    height: int, width: int, size: Size, flip: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The row and column offsets of every possible crop. Their sum indexes the flattened image."""
    rows = torch.arange(height, device=device).unfold(0, size[0], 1) * width
    columns = torch.arange(width, device=device).unfold(0, size[1], 1)
    if flip:
        columns = torch.cat([columns, columns.flip(1)])
    rows, columns = rows.repeat_interleave(len(columns), 0), columns.repeat(len(rows), 1)
    return rows[:, None, :, None], columns[:, None, None, :]
