"""The 500,000 pseudo-labelled Tiny Images of Carmon et al. (2019), which come as a pickle.

The pickle calls nothing, not even numpy: the names that numpy writes are mapped to inert records,
any other name is refused, and the two arrays are then made from their raw bytes.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from robustgap.data.availability import CARMON_FILE
from robustgap.data.sources import Stream, Streams, describe
from robustgap.data.spellings import canonical_labels, canonical_stream
from robustgap.errors import Refusal

SHAPE = (3, 32, 32)
CLASSES = 10


def read(path: Path) -> Streams:
    with path.open("rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()
            x, y = (content[key].build() for key in ("data", "extrapolated_targets"))
        except OSError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
            raise Refusal(
                f"Cannot read {path} ({cause}). It should be a whole copy of {CARMON_FILE}, with "
                "the arrays data and extrapolated_targets: download it again."
            ) from None
    y = canonical_labels(y, f"extrapolated_targets in {path}")
    stream = canonical_stream(Stream.of(x, y).chunks, x.shape, y, f"data in {path}")
    if stream.shape != SHAPE or y.max() != CLASSES - 1:
        raise Refusal(
            f"{path} is {describe(stream.shape)} in {y.max() + 1} classes, so it is not "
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
    """Protocol 2 writes bytes as text, which `build` turns back."""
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
