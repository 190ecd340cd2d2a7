"""Read a user's image folder: `train/<class>/*`, and `test/<class>/*` or `val/<class>/*`."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from robustgap.config import Dataset, absolute_path
from robustgap.config.identity import visible_files
from robustgap.data.arrays import ImageStream, Streams, chunk_slices
from robustgap.data.datasets import DatasetInfo
from robustgap.errors import Refusal

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Only these formats are allowed, because some of Pillow's other decoders run external programs.
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
GREY_MODES = {"1", "L", "LA", "I;16"}


def read(dataset: Dataset, _data_dir: Path) -> Streams:
    root = absolute_path(dataset.path)
    test = next((root / name for name in ("test", "val") if (root / name).is_dir()), None)
    if test is None or not (root / "train").is_dir():
        raise Refusal(f"{root} must hold train/<class>/ and either test/<class>/ or val/<class>/.")
    parts = {"train": _by_class(root / "train"), "test": _by_class(test)}
    classes = sorted(parts["train"])
    if unknown := sorted(parts["test"].keys() - parts["train"].keys()):
        raise Refusal(f"{test / unknown[0]} is not a class of {root / 'train'}. Rename it.")
    if len(classes) < 2:
        raise Refusal(f"{root / 'train'} has only one class. A classifier needs two or more.")
    shape = _shape([file for part in parts.values() for files in part.values() for file in files])
    return {
        name: stream([part.get(label, []) for label in classes], shape, _pixels)
        for name, part in parts.items()
    }


def stream(
    by_class: list[list[Path]],
    shape: tuple[int, int, int],
    pixels: Callable[[Image.Image, int], np.ndarray],
) -> ImageStream:
    """Stream the files class by class. `pixels(image, channels)` returns an HWC or HW array."""
    files = [file for members in by_class for file in members]
    y = np.repeat(np.arange(len(by_class)), [len(members) for members in by_class])

    def decode(file: Path) -> np.ndarray:
        with _opened(file) as image:
            return np.atleast_3d(pixels(image, shape[0])).transpose(2, 0, 1)

    def chunks() -> Iterator[np.ndarray]:
        # Threads help, because Pillow releases the GIL while it decodes and resizes.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for span in chunk_slices(len(files), shape):
                yield np.stack(list(pool.map(decode, files[span])))

    return ImageStream(shape, np.dtype(np.uint8), y, chunks)


def image_files(folder: Path) -> list[Path]:
    files = [file for file in visible_files(folder) if file.suffix.lower() in SUFFIXES]
    if not files:
        raise Refusal(f"{folder} holds no images ({' '.join(sorted(SUFFIXES))}). Add some.")
    return sorted(files, key=lambda file: _normalized(file.as_posix()))


def _normalized(name: str) -> str:
    """One Unicode form for a name, because macOS and Linux encode accented letters differently."""
    return unicodedata.normalize("NFC", name)


def _by_class(part: Path) -> dict[str, list[Path]]:
    folders = [entry for entry in part.iterdir() if entry.is_dir() and entry.name[0] != "."]
    if not folders:
        raise Refusal(f"{part} has no class folders. Put the images in {part}/<class>/.")
    return {_normalized(folder.name): image_files(folder) for folder in folders}


def _shape(files: list[Path]) -> tuple[int, int, int]:
    """The images' shape, from the headers. It has one channel if all are grey, and else three."""
    grey, size = True, (0, 0)
    for file in files:
        with _opened(file) as image:
            size = image.size if file is files[0] else size
            grey = grey and image.mode in GREY_MODES
            if image.size != size:
                raise Refusal(
                    f"{file} is {image.width}x{image.height}, but {files[0]} is "
                    f"{size[0]}x{size[1]}. Resize all images to one size."
                )
            if image.mode.startswith(("I", "F")) and image.mode != "I;16":
                raise Refusal(f"{file} has pixels of no fixed range. Save it as an 8-bit image.")
    return 1 if grey else 3, size[1], size[0]


def _pixels(image: Image.Image, channels: int) -> np.ndarray:
    if image.mode == "I;16":  # Pillow's own conversion clips at 255 instead of scaling
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode == "P":  # a palette may be transparent
        image = image.convert("RGBA")
    return np.asarray(image.convert("L" if channels == 1 else "RGB"))


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except Refusal:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise Refusal(f"Cannot read the image {file} ({error}). Replace or remove it.") from None


DATASETS = {"folder": DatasetInfo(read)}
