"""The one builder of a results table's rows, for our own runs and for other people's models."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from robustgap.config import ERRORS_MEASURE, MeasureConfig, Recipe, Task
from robustgap.config.measure_config import (
    AUDIT_MEASURE,
    CHECK_MEASURE,
    CURVE_MEASURE,
    RESERVED_COLUMNS,
)
from robustgap.results.columns import STDERR, VALIDATION_COLUMNS
from robustgap.results.table_schema import (
    EPOCH_ID,
    STANDARD,
    VALIDATION,
    Column,
    Table,
    parent_setting,
)
from robustgap.store import values
from robustgap.store.run import Run
from robustgap.store.values import Value, Values

# These measures compute or check the targets, so they are not ranked themselves.
TARGET_MEASURES = (ERRORS_MEASURE, "clean_errors", "gap_autoattack", AUDIT_MEASURE, CHECK_MEASURE)


@dataclass(frozen=True)
class Row:
    """One checkpoint of one model."""

    run_id: str
    checkpoint: str | None
    levels: Mapping[str, Any]  # by factor
    facts: Mapping[str, Any]  # the seed, the epoch, the attack and so on, by column
    values: Values = field(default_factory=dict)
    flags: Sequence[str] = ()
    validation: Values = field(default_factory=dict)

    @property
    def all_flags(self) -> list[str]:
        """The row's own flags, and those of its errors."""
        errors = (value for name, value in self.values.items() if name in STANDARD)
        return list(dict.fromkeys([*self.flags, *(flag for v in errors for flag in v.flags)]))


@dataclass(frozen=True)
class Layout:
    """The columns that one kind of table has around its factors. The values follow them."""

    before: tuple[str, ...]
    after: tuple[str, ...]


STUDY = Layout(
    ("run_id", "checkpoint"),
    ("seed", "dataset", "eps", "attack", "selected_on", "epoch", "test_size", "flags", *VALIDATION),
)
EARLY_STOP = {"best": "on", "last": "off"}
TRAJECTORIES = Layout(("run_id", "epoch"), ("seed", "eps", "attack"))
FOREIGN = Layout(("run_id", "checkpoint"), ("dataset", "eps", "attack", "test_size", "flags"))


def build_table(rows: Sequence[Row], layout: Layout, factors: Sequence[str] | None = None) -> Table:
    """The factors are the rows' levels, unless `factors` names them."""
    records, measured, sampled = [], dict[str, None](), set[str]()
    for row in rows:
        found = row.validation | row.values
        stderrs = {name + STDERR: v.stderr for name, v in found.items() if v.stderr is not None}
        records.append(
            {"run_id": row.run_id, "checkpoint": row.checkpoint, "flags": " ".join(row.all_flags)}
            | ({"test_size": row.values["test_error"].n} if "test_error" in row.values else {})
            | {**row.levels, **row.facts}
            | stderrs
            | {name: value.value for name, value in found.items()}
        )
        sampled.update(stderrs)
        measured |= dict.fromkeys(row.values)
    if factors is None:
        factors = list(dict.fromkeys(name for row in rows for name in row.levels))
    names = dict.fromkeys([*layout.before, *factors, *layout.after, *measured])
    schema, known = dict[str, Column](), STANDARD | VALIDATION
    for name in names:
        schema[name] = column = known.get(name, Column("measure"))
        if name + STDERR in sampled and name + STDERR not in names:
            schema[name + STDERR] = Column("note", "points" if column.role == "error" else None)
    if "checkpoint" not in names:  # then the epoch tells a run's rows apart
        schema["epoch"] = EPOCH_ID
    for name in set(factors) - {"seed", *layout.before}:
        schema[name] = replace(schema[name], role="factor", parent=parent_setting(name))
    frame = pd.DataFrame(records, columns=list(schema)).infer_objects()
    return Table(frame, schema, from_study=True)


def designed_table(
    rows: Sequence[Row], layout: Layout, factors: Sequence[str] | None = None
) -> Table:
    """The table of one study or manifest. There, only a factor can change the attack."""
    table = build_table(rows, layout, factors)
    if table.frame["attack"].nunique() > 1:
        table.schema["attack"] = replace(table.schema["attack"], condition=False)
    return table


def mixed_versions(rows: Sequence[Row]) -> list[str]:
    """Values of earlier code are left out, unless the plug-in is absent or has no fingerprint."""
    versions = defaultdict(set)
    for name, value in (item for row in rows for item in row.values.items()):
        versions[name].add(value.version)
    mixed = [name for name in versions if len(versions[name]) > 1]
    return [f"The values of {name} may come from different versions of its code." for name in mixed]


def measured_under(task: Task) -> dict[str, Any]:
    measuring, dataset = task.measuring, task.recipe.dataset.name
    return {"dataset": dataset, "eps": measuring.attack.eps, "attack": measuring.gap_attack}


def planned_row(task: Task, checkpoint: str, levels: Mapping[str, Any], epoch: int | None) -> Row:
    """A study's row, without its values."""
    recipe = task.recipe
    facts = measured_under(task) | dict(levels)
    facts |= {"seed": recipe.seed, "selected_on": recipe.selection.split, "epoch": epoch}
    return Row(task.id, checkpoint, levels, facts)


def validation_by_epoch(
    run: Run, recipe: Recipe, epochs: Iterable[int | None]
) -> dict[Any, Values]:
    """The accuracies on validation images at these epochs, as the training recorded them."""
    found: dict[Any, Values] = {epoch: {} for epoch in epochs}
    if recipe.selection.split != "val":  # the history's `val` curves are then of test images
        return found
    count = run.started().get("sizes", {}).get("val")
    for row in (row for row in run.history() if row["epoch"] in found):
        for name, error in VALIDATION_COLUMNS.items():
            if not math.isnan(row.get(error, math.nan)):
                found[row["epoch"]][name] = _accuracy(row[error], count)
    return found


def _accuracy(error: float, count: int | None) -> Value:
    """The standard error is that of a mean of `count` hits and misses, as for the test errors."""
    stderr = math.sqrt(error * (100 - error) / (count - 1)) if count and count > 1 else None
    return Value(round(100 - error, 10), stderr, count)


def stored_values(run: Run, checkpoint: str, measuring: MeasureConfig) -> Values:
    folder = run.measures(checkpoint)
    names = sorted(measuring.measures, key=lambda name: name not in TARGET_MEASURES)
    return merge_values((name, values.load(folder, measuring, name)) for name in names)


def merge_values(measures: Iterable[tuple[str, Values]]) -> Values:
    """Release 0.1 let a plug-in store a column such as `gap`, which must not hide the real one."""
    merged = {}
    for measure, stored in (pair for pair in measures if pair[0] != CURVE_MEASURE):
        for column, value in stored.items():
            is_taken = column in RESERVED_COLUMNS or column in VALIDATION
            hides = is_taken and measure not in TARGET_MEASURES
            merged[f"{measure}.{column}" if hides else column] = value
    return merged
