"""The 500,000 pseudo-labelled Tiny Images of Carmon et al. (2019), which come as a pickle.

Loading the pickle runs no code, not even numpy's. The names that numpy writes are mapped to plain
placeholder classes, any other name is refused, and the two arrays are built from their raw bytes.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from robustgap.config import Dataset, ExtraData, absolute_path
from robustgap.data import cache
from robustgap.data.arrays import ImageStream, Streams, describe_shape
from robustgap.data.validation import canonical_labels, canonical_stream
from robustgap.errors import Refusal

CARMON_FILE = "ti_500K_pseudo_labeled.pickle"
SHAPE = (3, 32, 32)
CLASSES = 10


def not_prepared(dataset: Dataset, extra: ExtraData, data_dir: Path) -> str:
    path = _pickle_path(extra, data_dir)
    source = (
        f"Convert {path} with"
        if path.is_file()
        else f"Download {CARMON_FILE} from the link in the README of the GitHub repository "
        f"yaircarmon/semisup-adv, save it as {path}, and run"
    )
    return (
        f"{cache.not_prepared(source, data_dir, dataset, extra)}\n"
        "Or do without it: extra_data=none for a run, 'grid.extra_data=[none]' for a study."
    )


def _pickle_path(extra: ExtraData, data_dir: Path) -> Path:
    return absolute_path(extra.path or data_dir / CARMON_FILE)


def read(dataset: Dataset, extra: ExtraData, data_dir: Path) -> Streams:
    path = _pickle_path(extra, data_dir)
    if not path.is_file():
        raise Refusal(not_prepared(dataset, extra, data_dir))
    with path.open("rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()
            x, y = (content[key].build() for key in ("data", "extrapolated_targets"))
        except OSError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
            raise Refusal(
                f"Cannot read {path} ({cause}). It should be a complete copy of {CARMON_FILE}, "
                "with the arrays data and extrapolated_targets: download it again."
            ) from None
    y = canonical_labels(y, f"extrapolated_targets in {path}")
    stream = canonical_stream(ImageStream.of(x, y).chunks, x.shape, y, f"data in {path}")
    if stream.shape != SHAPE or y.max() != CLASSES - 1:
        raise Refusal(
            f"{path} is {describe_shape(stream.shape)} in {y.max() + 1} classes, so it is not "
            f"{CARMON_FILE}. For other extra data use extra_data=npz."
        )
    return {"extra": stream}


class _Dtype:
    def __init__(self, code: str, *_flags: bool) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _Array:
    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments  # protocol 5 gives bytes, dtype, shape and order at once

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, by_column, raw = state
        self.parts = (raw, dtype, shape, "F" if by_column else "C")

    def build(self) -> np.ndarray:
        raw, dtype, shape, order = self.parts
        if np.dtype(dtype.code).kind not in "iuf":
            raise ValueError("an array holds something other than numbers")
        raw = raw.encode("latin1") if isinstance(raw, str) else raw
        return np.frombuffer(raw, dtype.code).reshape(shape, order=order)


def _text(text: str, _encoding: str) -> str:
    """Pickle protocol 2 stores bytes as text. `_Array.build` converts them back."""
    return text


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core", ".core"), name:
            case "numpy", "dtype":
                return _Dtype
            case (
                ("numpy", "ndarray")
                | ("numpy.core.multiarray", "_reconstruct" | "scalar")
                | ("numpy.core.numeric", "_frombuffer")
            ):
                return _Array
            case "_codecs", "encode":
                return _text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are loaded")
