"""Random crops and flips of a whole batch in one gather."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from robustgap.config.recipe import Augmentation


def draw_windows(
    count: int,
    stored: Sequence[int],
    size: tuple[int, int],
    aug: Augmentation,
    device: torch.device,
    generator: torch.Generator | None,
) -> Tensor:
    """For each of `count` images, the number of a random window of `size` in the padded image."""
    height, width = (side + 2 * aug.padding for side in stored)
    choices = len(_windows(height, width, size, aug.flip, device)[0])
    return torch.randint(choices, (count,), generator=generator, device=device)


def augment(x: Tensor, size: tuple[int, int], aug: Augmentation, window: Tensor) -> Tensor:
    """Cut each image's window from NCHW `x`, padded with zeros."""
    count, channels = x.shape[:2]
    x = F.pad(x, (aug.padding,) * 4)
    rows, columns = _windows(x.shape[2], x.shape[3], size, aug.flip, x.device)
    pixels = rows.index_select(0, window) + columns.index_select(0, window)
    pixels = pixels.flatten(2).expand(-1, channels, -1)
    return x.flatten(2).gather(2, pixels).view(count, channels, *size)


@lru_cache(maxsize=8)
def _windows(
    height: int, width: int, size: tuple[int, int], flip: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For every possible window, two offsets whose sum is a pixel's place in the flat image."""
    rows = torch.arange(height, device=device).unfold(0, size[0], 1) * width
    columns = torch.arange(width, device=device).unfold(0, size[1], 1)
    if flip:
        columns = torch.cat([columns, columns.flip(1)])
    rows, columns = rows.repeat_interleave(len(columns), 0), columns.repeat(len(rows), 1)
    return rows[:, None, :, None], columns[:, None, None, :]
