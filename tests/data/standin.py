"""Small synthetic stand-ins for named data, in the form that `prepare` writes."""

from pathlib import Path

import numpy as np

from robustgap.config import Dataset
from robustgap.data import cache
from robustgap.data.arrays import ImageStream
from robustgap.data.datasets import dataset_info, imagenet


def write_standin(data_dir, names=("cifar10", "carmon"), images=200):
    """`images` training or extra images, and half as many test images, for each name.

    A class is a fixed pattern under noise, so a model can learn it. Every class occurs.
    """
    for name in names:
        shape = dataset_info(Dataset("cifar10" if name == "carmon" else name)).sizes.shape
        if name == "reduced_imagenet":
            shape = (3, imagenet.SIDE, imagenet.SIDE)
        classes = 100 if name == "cifar100" else 10
        counts = {"extra": images} if name == "carmon" else {"train": images, "test": images // 2}
        patterns = np.random.RandomState(0).randint(192, size=(classes, *shape), dtype=np.uint8)
        noise = np.random.RandomState(len(counts))
        streams = {}
        for part, count in counts.items():
            y = np.arange(max(count, classes)) % classes
            x = patterns[y] + noise.randint(64, size=(len(y), *shape), dtype=np.uint8)
            streams[part] = ImageStream.of(x, y)
        cache.ensure(Path(data_dir), name, streams.copy)
