"""Reduced ImageNet (Tian and Mao, appendix A): ten classes, each of five ImageNet classes."""

from pathlib import Path

import numpy as np
from PIL import Image

from robustgap.config import Dataset, absolute_path
from robustgap.data import cache
from robustgap.data.arrays import Streams
from robustgap.data.datasets import DatasetInfo, Sizes, folder
from robustgap.data.splits import shuffled
from robustgap.errors import Refusal

SOURCE = "This builds it from your ImageNet folder, with train/<wnid>/ and val/<wnid>/"
SIDE = 72
TRAIN_PER_CLASS = 5000
TEST_PER_CLASS = 1000

# The paper's table 1 gives the development kit's ids. These are their folders.
CLASSES = {
    "dog": ("n02107683", "n02085936", "n02094114", "n02087046", "n02100583"),
    "cat": ("n02124075", "n02123394", "n02123159", "n02123597", "n02123045"),
    "truck": ("n03345487", "n03417042", "n03930630", "n04461696", "n04467665"),
    "car": ("n03777568", "n04037443", "n04285008", "n03444034", "n03445924"),
    "beetle": ("n02167151", "n02168699", "n02169497", "n02172182", "n02174001"),
    "turtle": ("n01664065", "n01665541", "n01667114", "n01667778", "n01669191"),
    "crab": ("n01990800", "n01978287", "n01978455", "n01980166", "n01981276"),
    "fish": ("n01443537", "n02526121", "n02606052", "n02607072", "n02643566"),
    "snake": ("n01728572", "n01728920", "n01729322", "n01729977", "n01734418"),
    "spider": ("n01773157", "n01773549", "n01773797", "n01774384", "n01774750"),
}


def read(dataset: Dataset, data_dir: Path) -> Streams:
    """Pool ImageNet's training and validation images, then split each class at random.

    The paper must pool them too: it has 66,594 images, and 50 training folders hold 65,000 at most.
    """
    if not dataset.path:
        raise Refusal(cache.not_prepared(SOURCE, data_dir, dataset))
    root = absolute_path(dataset.path)
    parts: dict[str, list[list[Path]]] = {"train": [], "test": []}
    for name, wnids in CLASSES.items():
        folders = (root / part / wnid for wnid in wnids for part in ("train", "val"))
        files = [file for path in folders for file in _files(path)]
        if len(files) <= TRAIN_PER_CLASS:
            raise Refusal(
                f"{root} has {len(files):,} images of the class {name} ({' '.join(wnids)}), but "
                f"{TRAIN_PER_CLASS:,} are needed for training alone. Use a full copy of ImageNet."
            )
        order = shuffled(len(files), 0, name)
        train, rest = order[:TRAIN_PER_CLASS], order[TRAIN_PER_CLASS:]
        parts["train"].append([files[row] for row in sorted(train)])
        parts["test"].append([files[row] for row in sorted(rest[:TEST_PER_CLASS])])
    return {part: folder.stream(files, (3, SIDE, SIDE), _pixels) for part, files in parts.items()}


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        raise Refusal(
            f"There is no folder {path}. dataset.path must be ImageNet (ILSVRC 2012) "
            "with both train/ and val/ sorted into a folder for each class."
        )
    return folder.image_files(path)


def _pixels(image: Image.Image, _channels: int) -> np.ndarray:
    """Resize the short side and crop the centre, with the same rounding as torchvision."""
    width, height = (SIDE * side // min(image.size) for side in image.size)
    small = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    return np.asarray(small)[top : top + SIDE, left : left + SIDE]


SIZES = Sizes(50_000, 0, 2_500, (3, 64, 64), len(CLASSES))
DATASETS = {"reduced_imagenet": DatasetInfo(read, SIZES, SOURCE, crop=64)}
