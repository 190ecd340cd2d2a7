"""Stored measures: one file for each checkpoint, measure and settings hash."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from robustgap.config import MeasureConfig
from robustgap.store.files import parsing, read_json, write_json
from robustgap.store.serialization import from_record, to_record


@dataclass(frozen=True)
class Value:
    """One measured number. If it cannot be computed, it is NaN and has a `reason`."""

    value: float
    stderr: float | None = None
    n: int | None = None
    reason: str | None = None
    flags: tuple[str, ...] = ()  # such as "censored" or "zero_gradients"
    details: dict[str, float] = field(default_factory=dict)
    per_example: tuple[float, ...] | None = None  # stored only if a report plots them
    # A plug-in's docstring. It is stored, because a report never imports a plug-in.
    doc: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def absent(cls, reason: str) -> "Value":
        return cls(math.nan, reason=reason)


Values = dict[str, Value]  # by column name. Most measures give one column, and the errors several.


def _file(measuring: MeasureConfig, name: str) -> str:
    # The hash is in the name, so that studies with different settings can share a run.
    return f"{name}.{measuring.key(name)}.json"


def missing(folder: Path, measuring: MeasureConfig) -> list[str]:
    stored = set(os.listdir(folder)) if folder.is_dir() else set()
    return [name for name in measuring.measures if _file(measuring, name) not in stored]


def save(folder: Path, measuring: MeasureConfig, name: str, values: Values) -> None:
    settings = {
        "measure": measuring.measures[name],
        "attack": measuring.attack,
        "sampling": measuring.sampling,
    }
    record = {"settings_hash": measuring.key(name), "settings": settings, "values": values}
    write_json(folder / _file(measuring, name), to_record(record))


def load(folder: Path, measuring: MeasureConfig, name: str) -> Values:
    """One measure's columns. They are empty if it has not been computed with these settings."""
    path = folder / _file(measuring, name)
    record = read_json(path)
    if record is None:
        return {}
    with parsing(path):
        return {column: from_record(Value, value) for column, value in record["values"].items()}


def load_all(folder: Path, measuring: MeasureConfig) -> Values:
    return {
        column: value
        for name in measuring.measures
        for column, value in load(folder, measuring, name).items()
    }
