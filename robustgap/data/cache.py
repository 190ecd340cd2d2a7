"""Data converted once into files that can be memory-mapped.

`<data_dir>/prepared/<name>/` holds `x_<part>.npy`, `y_<part>.npy` and, written last,
`manifest.json`. A folder without the manifest is treated as not prepared.
"""

import json
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError

import numpy as np

from robustgap.config import Dataset, ExtraData, absolute_path
from robustgap.config.conf_files import reads_path
from robustgap.data.arrays import ImageArrays, Streams, data_digest
from robustgap.errors import Refusal
from robustgap.store.files import TEMPORARY, exclusive, write_array, write_json

FORMAT = 1
MANIFEST = "manifest.json"

Stamps = tuple[tuple[str, int, int], ...]  # each file's name, size and modification time


class Damaged(Refusal):
    """Prepared files have changed since they were written. `prepare` can create them again."""


def location(data_dir: Path, name: str) -> Path:
    return data_dir.absolute() / "prepared" / name


def exists(data_dir: Path, name: str) -> bool:
    return (location(data_dir, name) / MANIFEST).is_file()


def ensure(
    data_dir: Path, name: str, streams: Callable[[], Streams], *, repair: bool = False
) -> bool:
    """Convert the data if it is not prepared yet. Returns whether this call converted it.

    If several processes call this, one converts while the others wait. With `repair`, existing
    files are verified, and converted again if they are damaged.
    """
    folder = location(data_dir, name)

    def done() -> bool:
        with suppress(Damaged):
            return exists(data_dir, name) and (not repair or bool(read(folder, verify=True)))
        return False

    if done():  # without the lock, since prepared data may be read-only
        return False
    with exclusive(folder.with_name(f".{name}.lock"), f"preparing {folder}"):
        if done():
            return False
        _write(folder, streams())
    return True


def read(folder: Path, verify: bool = False) -> ImageArrays:
    """Memory-map the files. Without `verify`, hash them only if a modification time has changed."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise Refusal(f"{folder} was prepared by a newer robustgap. Upgrade this one.")
        digest, recorded = manifest["digest"], tuple(map(tuple, manifest["files"]))
        stamps = _stamps(folder, [file for file, _, _ in recorded])
        for (file, size, _), (_, expected, _) in zip(stamps, recorded, strict=True):
            if size != expected:
                raise ValueError(f"{file} has {size:,} bytes, not {expected:,}")
        if verify:
            _digest.cache_clear()
        if (verify or stamps != recorded) and _digest(folder, stamps) != digest:
            raise ValueError("its images or labels have changed since they were prepared")
        if verify and stamps != recorded:
            with suppress(OSError):  # if the folder is writable, later loads can skip the hashing
                _write_manifest(folder, stamps)
        return ImageArrays(*_arrays(folder, stamps), digest)
    except Refusal:
        raise
    except (KeyError, TypeError, json.JSONDecodeError):
        raise Damaged(f"{folder} is damaged ({MANIFEST} cannot be read).") from None
    except FileNotFoundError as error:
        raise Damaged(f"{folder} is damaged ({Path(error.filename).name} is missing).") from None
    except (ValueError, EOFError, TokenError) as error:
        raise Damaged(f"{folder} is damaged ({error}).") from None


def not_prepared(source: str, data_dir: Path, *data: Dataset | ExtraData) -> str:
    """The message which says that the last item of `data` is not prepared, and how to fix it."""
    name, source = data[-1].name, source.replace("<data_dir>", str(data_dir.absolute()))
    return (
        f"{name} is not prepared: there is no {location(data_dir, name) / MANIFEST}. "
        f"{source}: {prepare_command(data_dir, *data)}"
    )


def prepare_command(data_dir: Path, *data: Dataset | ExtraData) -> str:
    """The command that prepares the data, ready to paste into a shell."""
    words = [*map(as_overrides, data), _path_override("data_dir", data_dir)]
    return f"python -m robustgap.prepare {' '.join(words)}"


def as_overrides(data: Dataset | ExtraData) -> str:
    group = "dataset" if isinstance(data, Dataset) else "extra_data"
    words = f"{group}={data.name}"
    if data.path:
        return f"{words} {_path_override(f'{group}.path', absolute_path(data.path))}"
    return f"{words} {group}.path=FOLDER" if reads_path(data.name) else words


def _path_override(key: str, path: Path) -> str:
    return shlex.quote(f"{key}={path.absolute()}")


def _write(folder: Path, streams: Streams) -> None:
    for leftover in [folder / MANIFEST, *folder.glob(TEMPORARY)]:
        leftover.unlink(missing_ok=True)
    for part, stream in streams.items():
        shape = len(stream.y), *stream.shape
        write_array(folder / f"x_{part}.npy", shape, stream.dtype.str, stream.chunks())
        write_array(folder / f"y_{part}.npy", stream.y.shape, stream.y.dtype.str, [stream.y])
    _digest.cache_clear()
    files = [f"{kind}_{part}.npy" for part in streams for kind in "xy"]
    _write_manifest(folder, _stamps(folder, files))


def _write_manifest(folder: Path, stamps: Stamps) -> None:
    manifest = {"format": FORMAT, "digest": _digest(folder, stamps), "files": stamps}
    write_json(folder / MANIFEST, manifest)


def _stamps(folder: Path, files: list[str]) -> Stamps:
    stats = ((file, (folder / file).stat()) for file in files)
    return tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats)


def _arrays(folder: Path, stamps: Stamps) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    parts = [Path(file).stem[2:] for file, _, _ in stamps if file.startswith("x_")]
    return (
        {part: np.load(folder / f"x_{part}.npy", mmap_mode="r") for part in parts},
        {part: np.load(folder / f"y_{part}.npy") for part in parts},
    )


@lru_cache(maxsize=4)
def _digest(folder: Path, stamps: Stamps) -> str:
    return data_digest(*_arrays(folder, stamps))
