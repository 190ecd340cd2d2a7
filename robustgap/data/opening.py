"""From a recipe's data settings to checked sources and row numbers, all without torch."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from robustgap.config.identity import content_digest
from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data import digits, folder, npz, prepared
from robustgap.data.availability import NAMED, OWN, command, located
from robustgap.data.sources import Source, Streams, collect, describe
from robustgap.data.splitting import Split, subset
from robustgap.errors import Refusal

# A user's data above this size is converted once, and from then on mapped.
IN_MEMORY_BYTES = 64 * 2**20


def open_source(data: Dataset | ExtraData, data_dir: Path, *, verify: bool = False) -> Source:
    """All the images of a dataset or of an extra-data file. `verify` hashes prepared files."""
    if data.name == "digits":
        return _digits()
    if data.name in OWN:
        return _own(data, data_dir, verify)
    try:
        return prepared.read(data_dir, data.name, verify=verify)
    except Refusal as refusal:
        raise Refusal(f"{refusal}\nThis makes it again: {command(data, data_dir)}") from None


def crop_of(dataset: Dataset) -> int | None:
    """The side of the model's input, where the stored images are larger."""
    return NAMED[dataset.name].shape[1] if dataset.name == "reduced_imagenet" else None


def open_extra(
    dataset: Dataset, source: Source, split: Split, extra: ExtraData, data_dir: Path
) -> tuple[Source, np.ndarray]:
    """A source with the one part `extra`, and the rows of it to use."""
    if extra.name == "heldout":
        if not len(split.unused):
            raise Refusal(
                "extra_data=heldout needs training images that the run does not use, and there "
                "are none. Lower dataset.train_size."
            )
        more = Source({"extra": source.x["train"]}, {"extra": source.y["train"]}, source.digest)
        rows = split.unused
    else:
        more = open_source(extra, data_dir)
        rows = np.arange(len(more.y["extra"]))
        crop = crop_of(dataset)
        seen = (source.shape[0], crop, crop) if crop else source.shape
        if more.shape not in (source.shape, seen) or more.classes != source.classes:
            raise Refusal(
                f"The extra data ({extra.path or extra.name}) is {describe(more.shape)} in "
                f"{more.classes} classes, but {dataset.name} is {describe(seen)} in "
                f"{source.classes}. Use extra data that matches, or extra_data=none."
            )
    return more, rows[subset(len(rows), extra.size, dataset.split_seed, "extra_data.size")]


@cache
def _digits() -> Source:
    return collect(digits.read())


def _own(data: Dataset | ExtraData, data_dir: Path, verify: bool) -> Source:
    path = located(data.path or "")
    digest = content_digest(path)
    if data.digest not in (None, digest):
        raise Refusal(
            f"{path} has changed since this run was planned (digest {digest}, not {data.digest}). "
            "Put the earlier data back, or give the command again to plan runs on the new data."
        )
    if isinstance(data, ExtraData):
        name, reader = f"extra-{digest}", npz.read_extra
    else:
        name = f"{data.name}-{digest}"
        reader = npz.read_dataset if data.name == "npz" else folder.read
    if not prepared.exists(data_dir, name):
        found = _read(reader, path, digest)
        if isinstance(found, Source):
            return found
        prepared.ensure(data_dir, name, lambda: found)
    return prepared.read(data_dir, name, verify=verify)


@lru_cache(maxsize=2)
def _read(reader: Callable[[Path], Streams], path: Path, _digest: str) -> Source | Streams:
    """Small data in memory; large data as streams, to be converted."""
    streams = reader(path)
    small = sum(stream.nbytes for stream in streams.values()) <= IN_MEMORY_BYTES
    return collect(streams) if small else streams
