"""The tables that only list checkpoints: models that were trained elsewhere, and audits."""

from pathlib import Path

from robustgap.config import Cell, Plan, Task
from robustgap.config.measure_config import AUDIT_MEASURE, CURVE_MEASURE
from robustgap.config.plan import CLAIMED
from robustgap.errors import warn_once
from robustgap.results.columns import text
from robustgap.results.rows import (
    FOREIGN,
    Row,
    designed_table,
    measured_under,
    merge_values,
    mixed_versions,
)
from robustgap.results.table_schema import Table
from robustgap.store import values
from robustgap.store.audits import AuditedModel, AuditSummary, EpsCurve
from robustgap.store.external_results import load_result
from robustgap.store.run import Run
from robustgap.store.serialization import from_record
from robustgap.store.values import Value, Values


def collect_external(plan: Plan, out: Path) -> Table:
    """The models that have their errors."""
    tasks, rows = {task.id: task for task in plan.tasks}, []
    for cell in plan.cells:
        task = tasks[cell.run_id]
        result = load_result(Run.of(out, task), task.measuring)
        if "test_error" in (found := merge_values(result.by_measure.items())):
            digest, facts = result.weights_digest, measured_under(task)
            rows.append(Row(digest, cell.checkpoint, cell.levels, facts, found, result.flags))
    for note in mixed_versions(rows):
        warn_once(note)
    return designed_table(rows, FOREIGN)


def collect_audits(plan: Plan, out: Path) -> tuple[list[AuditedModel], Table]:
    """The models whose audit has ended, for the page and as a table."""
    tasks, models, rows = {task.id: task for task in plan.tasks}, [], []
    for cell in plan.cells:
        task = tasks[cell.run_id]
        run_id, stored = _stored(task, cell, out)
        if not (accuracy := stored.get("test_audit_acc")) or not accuracy.record:
            continue
        summary, claimed = from_record(AuditSummary, accuracy.record), cell.levels.get(CLAIMED)
        curve = from_record(EpsCurve, stored.pop(CURVE_MEASURE, Value(0)).record)
        name = _name(plan, task, cell)
        models.append(AuditedModel(name, summary, curve, float(claimed) if claimed else None))
        weaker = {"test_error": 100 - summary.clean, "test_robust_acc": summary.pgd}
        found = {key: Value(value, n=summary.images) for key, value in weaker.items()} | stored
        rows.append(Row(run_id, cell.checkpoint, cell.levels, measured_under(task), found))
    return models, designed_table(rows, FOREIGN)


def _stored(task: Task, cell: Cell, out: Path) -> tuple[str, Values]:
    """The model's id in a table, and the columns of its audit."""
    run = Run.of(out, task)
    if task.external:
        result = load_result(run, task.measuring)
        return result.weights_digest, result.columns
    names = [name for name in (AUDIT_MEASURE, CURVE_MEASURE) if name in task.measuring.measures]
    return task.id, values.load_all(run.measures(cell.checkpoint), task.measuring.only(names))


def _name(plan: Plan, task: Task, cell: Cell) -> str:
    """A file's name or a run's id, with the levels that tell it from the other models."""
    start = cell.checkpoint if task.external else f"run {task.id} ({cell.checkpoint})"
    shown = (key for key in plan.factors if key not in (CLAIMED, "early_stop"))
    levels = (f"{key}={level}" for key in shown if (level := text(cell.levels.get(key))))
    return " ".join([start, *levels])
