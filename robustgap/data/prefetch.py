"""Batches of a memory-mapped array, read from disk while the device works on earlier ones."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

AHEAD = 2  # batches


def prefetched(x: np.ndarray, rows: Sequence[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    """`x[part]` on the device, for each part of `rows`."""

    def fill(array: np.ndarray, part: np.ndarray) -> None:
        array[...] = x[part]

    coming: deque[tuple[Tensor, Future[None]]] = deque()
    with ThreadPoolExecutor(1) as reader:
        for turn in range(len(rows) + AHEAD):
            if turn < len(rows):
                buffer = _buffer(len(rows[turn]), x, device)
                coming.append((buffer, reader.submit(fill, buffer.numpy(), rows[turn])))
            if turn >= AHEAD:
                buffer, filling = coming.popleft()
                filling.result()
                yield buffer.to(device, non_blocking=True)


def _buffer(count: int, x: np.ndarray, device: torch.device) -> Tensor:
    """Only a copy from pinned memory does not wait. Torch reuses it once the copy has ended."""
    shape, dtype = (count, *x.shape[1:]), torch.uint8 if x.dtype == np.uint8 else torch.float32
    if device.type == "cuda":
        with suppress(RuntimeError):  # a host may refuse to pin more
            return torch.empty(shape, dtype=dtype, pin_memory=True)
    return torch.empty(shape, dtype=dtype)
