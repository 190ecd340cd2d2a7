"""Data converted once into files that can be memory-mapped.

`<data_dir>/prepared/<name>/` holds `x_<part>.npy`, `y_<part>.npy` and, written last,
`manifest.json`. Without the manifest the folder does not count.
"""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy

from robustgap.data.sources import Source, Stream, Streams, digest_of
from robustgap.errors import Refusal
from robustgap.store.files import TEMPORARY, atomic, damaged, read_json, write_json

FORMAT = 1
MANIFEST = "manifest.json"

Stamps = tuple[tuple[str, int, int], ...]  # name, size, time of change


def location(data_dir: Path, name: str) -> Path:
    return data_dir.absolute() / "prepared" / name


def manifest_path(data_dir: Path, name: str) -> Path:
    return location(data_dir, name) / MANIFEST


def exists(data_dir: Path, name: str) -> bool:
    return manifest_path(data_dir, name).is_file()


def ensure(data_dir: Path, name: str, streams: Callable[[], Streams]) -> bool:
    """Convert the data unless that is done. Of several processes one converts and the rest wait."""
    if exists(data_dir, name):
        return False
    folder = location(data_dir, name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{name}.lock")):
        if exists(data_dir, name):
            return False
        for leftover in folder.glob(TEMPORARY):
            leftover.unlink()
        _write(folder, streams())
    return True


def read(data_dir: Path, name: str, *, verify: bool = False) -> Source:
    """Map the files. They are hashed only if asked, or if their size or time has changed."""
    folder = location(data_dir, name)
    manifest = read_json(folder / MANIFEST) or {}
    if manifest.get("format", FORMAT) != FORMAT:
        raise Refusal(f"{folder} was prepared by another version of robustgap. Upgrade this one.")
    try:
        digest, recorded = manifest["digest"], tuple(map(tuple, manifest["files"]))
        stamps = _stamps(folder)
        for (file, size, _), (expected, full, _) in zip(stamps, recorded, strict=False):
            if file == expected and size != full:
                raise ValueError(f"{file} has {size:,} bytes, not {full:,}")
        if absent := {stamp[0] for stamp in recorded} - {stamp[0] for stamp in stamps}:
            raise ValueError(f"{min(absent)} is missing")
        if verify:
            _digest.cache_clear()
        if (verify or stamps != recorded) and _digest(folder, stamps) != digest:
            raise ValueError("its images or labels are not those that were prepared")
        return Source(*_arrays(folder), digest)
    except (KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} is incomplete: {error}") from None
    except (ValueError, EOFError) as error:
        raise damaged(folder, error) from None


def _write(folder: Path, streams: Streams) -> None:
    for part, stream in streams.items():
        _write_images(folder / f"x_{part}.npy", stream)
        with atomic(folder / f"y_{part}.npy") as temporary, temporary.open("wb") as file:
            np.save(file, stream.y)
    stamps = _stamps(folder)
    manifest = {"format": FORMAT, "digest": _digest(folder, stamps), "files": stamps}
    write_json(folder / MANIFEST, manifest)


def _write_images(path: Path, stream: Stream) -> None:
    shape = (len(stream.y), *stream.shape)
    # Plain writes: through a memory map, a full disk kills the process without a message.
    with atomic(path) as temporary, temporary.open("wb") as file:
        npy.write_array_header_1_0(
            file, {"descr": stream.dtype.str, "fortran_order": False, "shape": shape}
        )
        for chunk in stream.chunks():
            file.write(chunk.tobytes())


def _stamps(folder: Path) -> Stamps:
    stats = ((file.name, file.stat()) for file in sorted(folder.glob("[xy]_*.npy")))
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)


def _arrays(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    parts = sorted(file.stem[2:] for file in folder.glob("x_*.npy"))
    return (
        {part: np.load(folder / f"x_{part}.npy", mmap_mode="r") for part in parts},
        {part: np.load(folder / f"y_{part}.npy") for part in parts},
    )


@lru_cache(maxsize=4)
def _digest(folder: Path, _state: Stamps) -> str:
    return digest_of(*_arrays(folder))
