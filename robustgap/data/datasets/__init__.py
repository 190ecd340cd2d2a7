"""The data sets. Nothing here imports torch until a download is read.

To add one, write a module in this folder whose `DATASETS` maps its name to a `DatasetInfo`, and
the file conf/dataset/<name>.yaml.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

from robustgap.config import Dataset
from robustgap.data.arrays import Streams
from robustgap.data.datasets import plugin
from robustgap.data.splits import split_sizes
from robustgap.errors import Refusal, suggest


@dataclass(frozen=True)
class Sizes:
    train: int
    val: int
    test: int
    shape: tuple[int, ...]  # of the model's input
    classes: int


@dataclass(frozen=True)
class DatasetInfo:
    read: Callable[[Dataset, Path], Streams]  # is called with the data set's settings and data_dir
    sizes: Sizes | None = None  # before splitting. None if they must be read from the files.
    source: str | None = None  # where `prepare` gets it. None if it needs no preparing.
    crop: int | None = None  # the side of the model's input, if the stored images are larger


def dataset_info(dataset: Dataset) -> DatasetInfo:
    name = dataset.name
    if dataset.function:
        return DatasetInfo(plugin.read)
    if name not in _all_datasets():
        raise Refusal(f"There is no dataset '{name}'. {suggest(name, _all_datasets())}")
    return _all_datasets()[name]


@cache
def dataset_sizes(dataset: Dataset) -> Sizes:
    """The sizes of a run's splits. A named data set does not have to be downloaded for this."""
    info = dataset_info(dataset)
    if (full := info.sizes) is None:
        train, test = info.read(dataset, Path()).values()
        classes = 1 + int(max(train.y.max(), test.y.max()))
        full = Sizes(len(train.y), 0, len(test.y), train.shape, classes)
    return Sizes(*split_sizes(dataset, full.train, full.test), full.shape, full.classes)


@cache
def _all_datasets() -> dict[str, DatasetInfo]:
    modules = (import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
    return {name: info for m in modules for name, info in getattr(m, "DATASETS", {}).items()}
