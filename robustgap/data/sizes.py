"""The sizes of a run's data, known without torch and, for named data, without its files."""

from dataclasses import dataclass
from functools import cache

from robustgap.config import checks
from robustgap.config.recipe import Dataset
from robustgap.data import folder, npz
from robustgap.data.availability import NAMED, check_names
from robustgap.data.splitting import counts


@dataclass(frozen=True)
class Sizes:
    train: int
    val: int
    test: int
    shape: tuple[int, ...]  # as a model sees it
    classes: int


@cache
def sizes(dataset: Dataset) -> Sizes:
    check_names(dataset, None)
    if named := NAMED.get(dataset.name):
        split = counts(dataset, named.train_images, named.test_images)
        return Sizes(*split, named.shape, named.classes)
    read = npz.read_dataset if dataset.name == "npz" else folder.read
    train, test = read(checks.path(dataset.path)).values()
    classes = 1 + int(max(train.y.max(), test.y.max()))
    return Sizes(*counts(dataset, len(train.y), len(test.y)), train.shape, classes)
