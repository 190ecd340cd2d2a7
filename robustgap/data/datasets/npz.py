"""Read a user's .npz file a chunk at a time, since generated sets hold millions of images."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from robustgap.config import Dataset, ExtraData, absolute_path
from robustgap.data.arrays import ImageStream, Streams, chunk_slices, chunks_of, describe_shape
from robustgap.data.datasets import DatasetInfo
from robustgap.data.validation import canonical_labels, canonical_stream, check_classes
from robustgap.errors import Refusal

KINDS = {"x": "x|images?|imgs?|data|inputs?", "y": "y|labels?|targets?"}


def read(dataset: Dataset, _data_dir: Path) -> Streams:
    path = absolute_path(dataset.path)
    streams = {part: _stream(path, *_array_names(path, part)) for part in ("train", "test")}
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


def _array_names(path: Path, part: str) -> list[str]:
    """The images and the labels of a part, such as `x_train`, `train_images` or `trainX`."""
    with _opened(path, f"x_{part}") as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    if not any("test" in key.lower() for key in keys):
        part = {"test": "val(?:id|idation)?"}.get(part, part)
    names = []
    for usual, words in KINDS.items():
        pattern = re.compile(rf"({words})[_ .-]?{part}|{part}[_ .-]?({words})", re.IGNORECASE)
        usual += "_train" if part == "train" else "_test"
        found = [usual] if usual in keys else list(filter(pattern.fullmatch, keys))
        if len(found) > 1:
            raise Refusal(f"{path} has both {' and '.join(found)}. Name the right one {usual}.")
        names.append(found[0] if found else usual)
    return names


def _stream(path: Path, images: str, labels: str) -> ImageStream:
    with _member(path, images) as file:
        shape, by_column, dtype = _header(file)
    with _member(path, labels) as file:
        y = canonical_labels(npy.read_array(file, allow_pickle=False), f"{labels} in {path}")

    def chunks() -> Iterator[np.ndarray]:
        with _member(path, images) as file:
            if by_column:  # in Fortran order, an image is not stored contiguously
                yield from chunks_of(npy.read_array(file, allow_pickle=False))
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
    with _opened(path, key) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        if key not in keys:
            raise Refusal(
                f"{path} has no array '{key}', only: {', '.join(keys)}. A dataset needs "
                "x_train, y_train, x_test and y_test; extra data needs image and label."
            )
        entry = archive.infolist()[keys.index(key)]
        with archive.open(entry) as file:
            # Without this check, memory would be allocated for whatever the header claims.
            shape, _, dtype = _header(file)
            if math.prod(shape) * dtype.itemsize > entry.file_size - file.tell():
                raise ValueError(
                    f"its header claims the shape {shape}, but it holds {entry.file_size:,} bytes"
                )
            file.seek(0)
            yield file


@contextmanager
def _opened(path: Path, key: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except Refusal:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, IsADirectoryError) as error:
        raise Refusal(
            f"Cannot read '{key}' from {path} ({error}). "
            "Copy the file again, or write it with numpy.savez from numeric arrays."
        ) from None


DATASETS = {"npz": DatasetInfo(read)}
