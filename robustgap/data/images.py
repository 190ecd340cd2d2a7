"""Labelled images that hand out float batches on a device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from robustgap.config.recipe import Augmentation
from robustgap.data.augmenting import augment
from robustgap.data.sources import centre, spans
from robustgap.data.splitting import shuffled

# Larger arrays stay mapped: the workers of one machine then share them through the page cache.
HOST_BYTES = 2**30
# The rest of a GPU's free memory is left to the model.
DEVICE_SHARE = 0.2


class Images:
    """NCHW images, uint8 or float32 in [0, 1], with int64 labels.

    `x` is a tensor, or a numpy array such as a read-only memmap. It is put on the device if it
    fits, and otherwise read batch by batch; the values are the same either way. `rows` picks
    some of the images and labels. `crop` is the side of the square that a model sees.
    """

    def __init__(
        self,
        x: Tensor | np.ndarray,
        y: Tensor | np.ndarray,
        device: torch.device | str | None = None,
        *,
        rows: np.ndarray | None = None,
        crop: int | None = None,
    ) -> None:
        if x.ndim != 4 or str(x.dtype).removeprefix("torch.") not in ("uint8", "float32"):
            raise ValueError(f"Images must be NCHW uint8 or float32, not {x.dtype} {x.shape}.")
        if tuple(y.shape) != (len(x),):
            raise ValueError(f"{len(x)} images need as many labels, not {tuple(y.shape)}.")
        if device is None:
            device = x.device if isinstance(x, Tensor) else "cpu"
        y = y if isinstance(y, Tensor) else torch.tensor(y)
        self.y = (y if rows is None else y[torch.tensor(rows)]).to(device, torch.int64)
        self.device = self.y.device
        self.shape = (x.shape[1], crop or x.shape[2], crop or x.shape[3])
        self._crop = crop
        self._rows = np.arange(len(x)) if rows is None else rows  # read only if `_x` is an array
        self._x: Tensor | np.ndarray
        if isinstance(x, Tensor) and x.device == self.device:
            self._x = (x if rows is None else x[torch.tensor(rows)]).detach()
        else:
            x = x.numpy(force=True) if isinstance(x, Tensor) else x
            fits = len(self) * x[:1].nbytes <= _room(self.device)
            self._x = _upload(x, self._rows, self.device) if fits else x

    def __len__(self) -> int:
        return len(self.y)

    def batch(
        self,
        index: Tensor | slice,
        aug: Augmentation | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Fresh float32 images in [0, 1] and their labels. `generator` is on the device."""
        if isinstance(index, slice):
            index = self._indices(index)
        if isinstance(self._x, Tensor):
            x = self._x.index_select(0, index)
        else:
            x = torch.from_numpy(self._x[self._rows[index.cpu().numpy()]]).to(self.device)
        if aug is not None:
            x = augment(x, self.shape[1:], aug, generator)
        elif self._crop:
            x = x[centre(x.shape, self._crop)]
        if x.dtype == torch.uint8:
            x = x.float().div_(255)
        return x.contiguous(), self.y.index_select(0, index)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.batch(slice(start, start + size))

    def take(self, index: Tensor | slice) -> "Images":
        index = self._indices(index) if isinstance(index, slice) else index.to(self.device)
        if isinstance(self._x, Tensor):
            return Images(self._x[index], self.y[index], crop=self._crop)
        # The constructor wants a label for each stored image, of which `rows` reads only ours.
        labels = np.zeros(len(self._x), np.int64)
        labels[self._rows] = self.y.cpu().numpy()
        rows = self._rows[index.cpu().numpy()]
        return Images(self._x, labels, self.device, rows=rows, crop=self._crop)

    def sample(self, n: int, seed: int) -> "Images":
        """At most `n` images in a seeded order that is the same for every `n` and device."""
        return self.take(torch.from_numpy(shuffled(len(self), seed, "sample")[:n]))

    def _indices(self, span: slice) -> Tensor:
        start, stop, step = span.indices(len(self))
        return torch.arange(start, max(start, stop), step, device=self.device)


def _room(device: torch.device) -> float:
    """The bytes that one set of images may take on the device."""
    if device.type != "cuda":
        return HOST_BYTES
    # What an earlier run of this process has freed is still held by torch's allocator.
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return DEVICE_SHARE * (torch.cuda.mem_get_info(device)[0] + reusable)


def _upload(x: np.ndarray, rows: np.ndarray, device: torch.device) -> Tensor:
    """Copy piece by piece, so that the host never holds a second copy."""
    dtype = torch.uint8 if x.dtype == np.uint8 else torch.float32
    placed = torch.empty((len(rows), *x.shape[1:]), dtype=dtype, device=device)
    for span in spans(len(rows), x.shape[1:]):
        placed[span] = torch.from_numpy(x[rows[span]])
    return placed
