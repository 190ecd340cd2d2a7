"""The canonical form of image data, which every reader produces: NCHW, uint8 or float32."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class ImageStream:
    """Images that can be read in order, a chunk at a time, and their labels."""

    shape: tuple[int, ...]  # of one image
    dtype: np.dtype
    y: np.ndarray
    chunks: Callable[[], Iterable[np.ndarray]]

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "ImageStream":
        return cls(x.shape[1:], x.dtype, np.asarray(y, np.int64), lambda: chunks_of(x))

    @property
    def nbytes(self) -> int:
        return len(self.y) * math.prod(self.shape) * self.dtype.itemsize


Streams = dict[str, ImageStream]  # the keys are `train` and `test`, or `extra` for extra data


@dataclass(frozen=True)
class ImageArrays:
    """All the images and labels of a dataset, by part, in memory or memory-mapped."""

    x: dict[str, np.ndarray]
    y: dict[str, np.ndarray]
    digest: str

    @property
    def classes(self) -> int:
        return 1 + max(int(labels.max()) for labels in self.y.values())

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.x.values())).shape[1:]


def read_into_memory(streams: Streams) -> ImageArrays:
    x = {part: np.concatenate(list(stream.chunks())) for part, stream in streams.items()}
    y = {part: stream.y for part, stream in streams.items()}
    return ImageArrays(x, y, data_digest(x, y))


def data_digest(x: dict[str, np.ndarray], y: dict[str, np.ndarray]) -> str:
    """A hash of the pixels and labels alone. Runs record it, so it must never change."""
    digest = hashlib.sha256()
    for part in sorted(x):
        digest.update(f"{part} {x[part].dtype.name} {x[part].shape}".encode())
        for chunk in chunks_of(x[part]):
            digest.update(chunk.tobytes())
        digest.update(y[part].astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def chunk_slices(count: int, shape: Sequence[int]) -> Iterator[slice]:
    """Slices that cover `count` images of a shape, a few megabytes at a time."""
    step = max(1, CHUNK_VALUES // max(1, math.prod(shape)))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def chunks_of(*arrays: np.ndarray) -> Iterator[np.ndarray]:
    return (x[span] for x in arrays for span in chunk_slices(len(x), x.shape[1:]))


def center_crop(shape: Sequence[int], side: int) -> tuple[slice, ...]:
    """The index of the central square of NCHW images."""
    top, left = (shape[2] - side) // 2, (shape[3] - side) // 2
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def describe_shape(shape: Sequence[int]) -> str:
    channels, height, width = shape
    return f"{height}x{width} with {channels} channel{'s' if channels > 1 else ''}"


def channel_moments(x: np.ndarray, rows: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation. They are computed on the CPU for any device."""
    total, squares = np.zeros((2, x.shape[1]))
    for span in chunk_slices(len(rows), x.shape[1:]):
        chunk = x[rows[span]].astype(np.float64)
        total += chunk.sum((0, 2, 3))
        squares += np.einsum("nchw,nchw->c", chunk, chunk)
    count, scale = len(rows) * x[0, 0].size, 255 if x.dtype == np.uint8 else 1
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0)) / scale
    # A constant channel gets a standard deviation of 1, to avoid dividing by zero.
    return tuple((mean / scale).tolist()), tuple(np.where(std < 1e-6, 1.0, std).tolist())
