"""Random crops and flips of a whole batch in one gather."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from robustgap.config.recipe import Augmentation


def augment(
    x: Tensor, size: tuple[int, int], aug: Augmentation, generator: torch.Generator | None
) -> Tensor:
    """For each image of NCHW `x`, a random window of `size` in the zero-padded image."""
    count, channels = x.shape[:2]
    x = F.pad(x, (aug.padding,) * 4)
    rows, columns = _windows(x.shape[2], x.shape[3], size, aug.flip, x.device)
    window = torch.randint(len(rows), (count,), generator=generator, device=x.device)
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
