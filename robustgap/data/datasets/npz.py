"""Read a user's .npz file a chunk at a time, since generated sets hold millions of images."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from robustgap.config import Dataset, ExtraData, absolute_path
from robustgap.data.arrays import ImageStream, Streams, chunk_slices, describe_shape
from robustgap.data.datasets import DatasetInfo
from robustgap.data.validation import canonical_labels, canonical_stream, check_classes
from robustgap.errors import Refusal


def read(dataset: Dataset, _data_dir: Path) -> Streams:
    path = absolute_path(dataset.path)
    streams = {part: _stream(path, f"x_{part}", f"y_{part}") for part in ("train", "test")}
    train, test = streams.values()
    if train.shape != test.shape:
        raise Refusal(
            f"{path} has training images of {describe_shape(train.shape)} but test images of "
            f"{describe_shape(test.shape)}. Give both the same shape."
        )
    check_classes(train.y, test.y, str(path))
    return streams


def read_extra(extra: ExtraData) -> Streams:
    return {"extra": _stream(absolute_path(extra.path), "image", "label")}


def _stream(path: Path, images: str, labels: str) -> ImageStream:
    with _member(path, images) as file:
        shape, by_column, dtype = _header(file)
    with _member(path, labels) as file:
        y = canonical_labels(npy.read_array(file, allow_pickle=False), f"{labels} in {path}")

    def chunks() -> Iterator[np.ndarray]:
        with _member(path, images) as file:
            if by_column:  # in Fortran order, an image is not stored contiguously
                array = npy.read_array(file, allow_pickle=False)
                yield from (array[span] for span in chunk_slices(shape[0], shape[1:]))
                return
            _header(file)
            for span in chunk_slices(shape[0], shape[1:]):
                size = (span.stop - span.start, *shape[1:])
                content = file.read(math.prod(size) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(size)

    return canonical_stream(chunks, shape, y, f"{images} in {path}")


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never loaded")
    return shape, by_column, dtype


@contextmanager
def _member(path: Path, key: str) -> Iterator[IO[bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            if key not in keys:
                raise Refusal(
                    f"{path} has no array '{key}', only: {', '.join(keys)}. A dataset needs "
                    "x_train, y_train, x_test and y_test; extra data needs image and label."
                )
            with archive.open(archive.namelist()[keys.index(key)]) as file:
                yield file
    except Refusal:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, IsADirectoryError) as error:
        raise Refusal(
            f"Cannot read '{key}' from {path} ({error}). "
            "Copy the file again, or write it with numpy.savez from numeric arrays."
        ) from None


DATASETS = {"npz": DatasetInfo(read)}
