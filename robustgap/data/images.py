"""Labelled images that hand out float batches on a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robustgap.config.recipe import Augmentation
from robustgap.data.augmenting import augment, draw_windows
from robustgap.data.prefetch import prefetched
from robustgap.data.sources import centre, spans
from robustgap.data.splitting import shuffled
from robustgap.devices import room

# Larger arrays stay mapped: the workers of one machine then share them through the page cache.
HOST_BYTES = 2**30


@dataclass(frozen=True)
class Pick:
    """The images of one batch, and how each is augmented."""

    index: Tensor
    aug: Augmentation | None = None
    window: Tensor | None = None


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
            fits = len(self) * x[:1].nbytes <= room(self.device, HOST_BYTES)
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
            return next(self.read([self.pick(self._indices(index), aug, generator)], index))
        return next(self.read([self.pick(index, aug, generator)]))

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        parts = self._indices(slice(None)).split(size) if len(self) else ()
        return self.read([Pick(index) for index in parts], slice(None))

    def pick(
        self, index: Tensor, aug: Augmentation | None, generator: torch.Generator | None
    ) -> Pick:
        """Draw a batch's random numbers now, to `read` it later."""
        if aug is None:
            return Pick(index)
        sides = self._x.shape[2:], self.shape[1:]
        return Pick(index, aug, draw_windows(len(index), *sides, aug, self.device, generator))

    def read(
        self, picks: Sequence[Pick], span: slice | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """One batch a pick. Mapped images are fetched ahead, and no batch waits for the device.

        If the picks together are the `span` of the images, saying so spares the one wait that
        brings their indices to the host.
        """
        raw: Iterator[Tensor]
        if isinstance(stored := self._x, Tensor):
            raw = (stored.index_select(0, pick.index) for pick in picks)
        elif picks:
            rows = self._rows[span or torch.cat([pick.index for pick in picks]).cpu().numpy()]
            ends = np.cumsum([len(pick.index) for pick in picks])
            raw = prefetched(stored, np.split(rows, ends[:-1]), self.device)
        for pick in picks:
            x = next(raw)
            if pick.aug is not None and pick.window is not None:
                x = augment(x, self.shape[1:], pick.aug, pick.window)
            elif self._crop:
                x = x[centre(x.shape, self._crop)]
            if x.dtype == torch.uint8:
                x = x.float().div_(255)
            yield x.contiguous(), self.y.index_select(0, pick.index)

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


def _upload(x: np.ndarray, rows: np.ndarray, device: torch.device) -> Tensor:
    """Copy piece by piece, so that the host never holds a second copy."""
    dtype = torch.uint8 if x.dtype == np.uint8 else torch.float32
    placed = torch.empty((len(rows), *x.shape[1:]), dtype=dtype, device=device)
    for span in spans(len(rows), x.shape[1:]):
        placed[span] = torch.from_numpy(x[rows[span]])
    return placed
