"""From a recipe's data settings to checked sources, all without torch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np

from robustgap.config import checks
from robustgap.config.identity import content_digest
from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data import digits, folder, npz, prepared
from robustgap.data.availability import NAMED, OWN, command
from robustgap.data.sources import Source, Stream, Streams, collect, describe
from robustgap.data.splitting import split, subset
from robustgap.errors import Refusal

# A user's data above this size is converted once, and from then on mapped.
IN_MEMORY_BYTES = 64 * 2**20

Reader = Callable[[Path], Streams]


def open_source(data: Dataset | ExtraData, data_dir: Path, *, repair: bool = False) -> Source:
    """All the images of a dataset or of extra data. `repair` verifies a user's converted data."""
    if data.name == "digits":
        return _digits()
    try:
        if data.name in OWN:
            return _own(data, data_dir, repair)
        return prepared.read(data_dir, data.name)
    except prepared.Damaged as damage:
        raise Refusal(f"{damage} Make it again with: {command(data_dir, data)}") from None


def crop_of(dataset: Dataset) -> int | None:
    """The side of the model's input, where the stored images are larger."""
    return NAMED[dataset.name].shape[1] if dataset.name == "reduced_imagenet" else None


def seen_shape(dataset: Dataset, source: Source) -> tuple[int, ...]:
    crop = crop_of(dataset)
    return (source.shape[0], crop, crop) if crop else source.shape


def open_extra(
    dataset: Dataset, source: Source, extra: ExtraData, data_dir: Path
) -> tuple[Source, np.ndarray]:
    """A source with the one part `extra`, and the rows of it to use."""
    if extra.name == "heldout":
        more = Source({"extra": source.x["train"]}, {"extra": source.y["train"]}, source.digest)
        rows = split(dataset, source).unused
        if not len(rows):
            raise Refusal(
                "extra_data=heldout needs training images that the run does not use, and there "
                "are none. Lower dataset.train_size."
            )
    else:
        more = open_source(extra, data_dir)
        rows = np.arange(len(more.y["extra"]))
        seen = seen_shape(dataset, source)
        if more.shape not in (source.shape, seen) or more.classes != source.classes:
            raise Refusal(
                f"The extra data ({extra.path or extra.name}) is {describe(more.shape)} in "
                f"{more.classes} classes, but the dataset is {describe(seen)} in "
                f"{source.classes}. Use extra data that matches, or extra_data=none."
            )
    return more, rows[subset(len(rows), extra.size, dataset.split_seed, "extra_data.size")]


@cache
def _digits() -> Source:
    return collect(digits.read())


def _own(data: Dataset | ExtraData, data_dir: Path, repair: bool) -> Source:
    path = checks.path(data.path or "")
    digest = data.digest or content_digest(path)
    _check_unchanged(path, digest)
    reader: Reader
    if isinstance(data, ExtraData):
        name, reader = f"extra-{digest}", npz.read_extra
    else:
        name = f"{data.name}-{digest}"
        reader = npz.read_dataset if data.name == "npz" else folder.read
    if not prepared.exists(data_dir, name) and (source := _in_memory(reader, path, digest)):
        return source
    prepared.ensure(data_dir, name, partial(_streams, reader, path, digest), repair=repair)
    return prepared.read(data_dir, name)


@lru_cache(maxsize=2)
def _in_memory(reader: Reader, path: Path, digest: str) -> Source | None:
    """The data, if it is small."""
    streams = _streams(reader, path, digest)
    small = sum(stream.nbytes for stream in streams.values()) <= IN_MEMORY_BYTES
    return collect(streams) if small else None


def _streams(reader: Reader, path: Path, digest: str) -> Streams:
    """What is read is filed under `digest`, so it must not change during the reading."""

    def chunks(stream: Stream) -> Iterator[np.ndarray]:
        yield from stream.chunks()
        _check_unchanged(path, digest)

    streams = reader(path).items()
    return {part: replace(stream, chunks=partial(chunks, stream)) for part, stream in streams}


def _check_unchanged(path: Path, digest: str) -> None:
    if (now := content_digest(path)) != digest:
        raise Refusal(
            f"{path} has changed since this work was planned (digest {now}, not {digest}). "
            "Put the earlier data back, or give the command again to start on the new data."
        )
