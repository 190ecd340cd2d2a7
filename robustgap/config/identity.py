"""The canonical form of settings, and the hashes that name runs, measures and data."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from robustgap.errors import Refusal

UNHASHED = {"hashed": False}


def canonical(value: Any) -> Any:
    """Plain data in which `1.0` is `1` and nulls are absent, so a new null key changes no id."""
    if hasattr(value, "identity"):
        value = value.identity()
    elif dataclasses.is_dataclass(value):
        hashed = (f.name for f in dataclasses.fields(value) if f.metadata.get("hashed", True))
        value = {name: getattr(value, name) for name in hashed}
    if isinstance(value, Mapping):
        return {key: canonical(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, float):
        # 0.9/255 differs in its last bit with the order of operations.
        value = float(f"{value:.12g}")
        return int(value) if value.is_integer() else value
    return value


def fingerprint(value: Any) -> str:
    text = json.dumps(canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def derive_seed(*parts: object) -> int:
    """An independent random seed for one purpose, such as `(seed, "epoch", 3)`."""
    return int(fingerprint(parts), 16)


def content_digest(path: Path) -> str:
    """A digest of a file, or of a folder's visible files and their relative names."""
    if not path.exists():
        raise Refusal(f"{path} is a broken link. Fix it or remove it.")
    if path.is_file():
        stat = path.stat()
        return _file_digest(path.resolve(), stat.st_mtime_ns, stat.st_size)
    names = {file: file.relative_to(path).as_posix() for file in visible_files(path)}
    return fingerprint([(name, content_digest(file)) for file, name in names.items()])


def visible_files(folder: Path) -> list[Path]:
    """The files below a folder, sorted. Links are followed, and hidden entries are skipped."""
    files = []
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if not entry.name.startswith("."):
            files += visible_files(entry) if entry.is_dir() else [entry]
    return files


@cache
def _file_digest(path: Path, _modified: int, _size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
