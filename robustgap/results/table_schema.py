"""A results table with its schema, which gives each column a role and a unit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
from pydantic import ConfigDict, TypeAdapter

from robustgap.config import conf_files
from robustgap.config.measure_config import CHECK_COLUMNS
from robustgap.results.columns import ACCURACY_LOST, ERROR_COLUMNS, VALIDATION_COLUMNS
from robustgap.results.csv_writer import frame_text
from robustgap.store.files import write_bytes

Role = Literal["id", "factor", "error", "measure", "note"]
# Points are a difference of two percentages. A radius is the size of an attack.
Unit = Literal["percent", "points", "fraction", "count", "radius"]


@dataclass(frozen=True)
class Column:
    __pydantic_config__ = ConfigDict(extra="forbid")

    role: Role
    unit: Unit | None = None
    condition: bool = False  # rows that differ in it are compared only if it is a factor
    parent: str | None = None  # the factor under some of whose levels this one does not apply


Schema = dict[str, Column]
SCHEMA = TypeAdapter(Schema)
SCHEMA_ATTRIBUTE = "robustgap.schema"  # in a DataFrame's attrs, as JSON
_INDUCED_ERRORS = "ide_train_error", "ide_test_error", "control_train_error", "control_test_error"
_GAPS = "gap", "clean_gap", "gap_autoattack", "gap_audit", ACCURACY_LOST, "ide_gap", "control_gap"
STANDARD: Schema = {
    **dict.fromkeys(("run_id", "checkpoint", "seed", "ide_run_id", "control_run_id"), Column("id")),
    **dict.fromkeys(("state", "selected_on", "flags", "dataset"), Column("note")),
    "attack": Column("note", condition=True),
    **dict.fromkeys(("epoch", "test_size"), Column("note", "count")),
    "eps": Column("note", "radius", condition=True),
    **dict.fromkeys(CHECK_COLUMNS, Column("note", "percent")),
    **dict.fromkeys(ERROR_COLUMNS, Column("error", "percent")),
    **dict.fromkeys(_INDUCED_ERRORS, Column("error", "percent")),
    **dict.fromkeys(_GAPS, Column("error", "points")),
}
# These are not standard, because in other people's tables `val_acc` is a measure like any other.
VALIDATION: Schema = dict.fromkeys(VALIDATION_COLUMNS, Column("error", "percent"))
_PARENTS = {"steps": "method", "milestones": "schedule", "lr_decay": "schedule"}
EPOCH_ID = Column("id", "count")  # the epoch, in a table that follows each run through training


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    schema: Schema
    notes: tuple[str, ...] = ()  # what was assumed, or left out, when it was read
    from_study: bool = False  # a study may be unfinished, and then lacks rows and columns

    def named(self, role: Role) -> list[str]:
        return [name for name, column in self.schema.items() if column.role == role]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame that carries the schema in its `attrs`."""
        frame = self.frame.copy()
        frame.attrs[SCHEMA_ATTRIBUTE] = SCHEMA.dump_json(self.schema).decode()
        return frame


def parent_setting(key: str) -> str | None:
    """The config group that a setting belongs to, as `method.beta` belongs to `method`."""
    group, dot, _ = key.partition(".")
    return group if dot and group in conf_files.groups() else _PARENTS.get(key)


def schema_path(table: Path) -> Path:
    return table.with_suffix(".schema.json")


def table_files(name: str, table: Table) -> dict[str, bytes]:
    schema = SCHEMA.dump_json(table.schema, indent=1, exclude_defaults=True)
    return {schema_path(Path(name)).name: schema + b"\n", name: frame_text(table.frame).encode()}


def write_table(path: Path, table: Table) -> None:
    for name, content in table_files(path.name, table).items():
        write_bytes(path.with_name(name), content)
