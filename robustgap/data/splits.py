"""The training, validation and test splits. They depend only on the split seed and the sizes."""

from dataclasses import dataclass

import numpy as np

from robustgap.config import Dataset, derive_seed
from robustgap.data.arrays import ImageArrays
from robustgap.errors import Refusal

MOST_VALIDATION = 1024


@dataclass(frozen=True)
class Split:
    """Sorted row numbers. `test` indexes the test images, and the others the training images."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    unused: np.ndarray


def shuffled(count: int, seed: int, purpose: str) -> np.ndarray:
    # RandomState is the one generator whose output numpy promises never to change.
    return np.random.RandomState(derive_seed(seed, purpose) % 2**32).permutation(count)


def split_sizes(dataset: Dataset, train_images: int, test_images: int) -> tuple[int, int, int]:
    """The sizes of the training, validation and test splits, from those of the source."""
    val = _size(dataset.val_size, train_images // 10, MOST_VALIDATION)
    train = _size(dataset.train_size, train_images - val, dataset.limit)
    test = _size(dataset.test_size, test_images, dataset.limit)
    if val < 0 or not 0 < train <= train_images - val:
        raise Refusal(
            f"{max(train, 0):,} training and {val:,} validation images cannot be taken from the "
            f"{train_images:,} training images of {dataset.name}. "
            "Change dataset.train_size or dataset.val_size."
        )
    return train, val, test


def split_indices(dataset: Dataset, source: ImageArrays) -> Split:
    """A smaller training set is part of a larger one, and both have the same validation set."""
    train_images, test_images = len(source.y["train"]), len(source.y["test"])
    train, val, test = split_sizes(dataset, train_images, test_images)
    order = shuffled(train_images, dataset.split_seed, "train")
    return Split(
        train=np.sort(order[val : val + train]),
        val=np.sort(order[:val]),
        test=subset(test_images, test, dataset.split_seed, "dataset.test_size"),
        unused=np.sort(order[val + train :]),
    )


def _size(asked: int | None, available: int, limit: int | None) -> int:
    return min(available, limit or available) if asked is None else asked


def subset(count: int, size: int | None, seed: int, key: str) -> np.ndarray:
    """`size` of the `count` rows, drawn at random because files are often sorted by class."""
    if size is None:
        return np.arange(count)
    if not 0 < size <= count:
        raise Refusal(f"{key}={size} does not fit: choose from 1 to {count}, or null for all.")
    return np.sort(shuffled(count, seed, key)[:size])
