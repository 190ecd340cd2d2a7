"""Change what a plan measures, such as by adding the audit to it."""

import re
from collections.abc import Callable
from dataclasses import replace

from robustgap.config import Component, MeasureConfig, Plan
from robustgap.config.measure_config import AUDIT_COLUMNS, AUDIT_MEASURE, CURVE_MEASURE
from robustgap.config.parsing import built_in_measures
from robustgap.config.schema import Settings
from robustgap.errors import Refusal

TARGET_KEYS = "target", "second_target", "control"  # these may name a column of the audit


def with_measuring(plan: Plan, change: Callable[[MeasureConfig], MeasureConfig]) -> Plan:
    """Tasks that share their measures go on sharing them, which keeps the stored plan small."""
    shared = {id(task.measuring): task.measuring for task in plan.tasks}
    updated = {key: change(measuring) for key, measuring in shared.items()}
    tasks = [replace(task, measuring=updated[id(task.measuring)]) for task in plan.tasks]
    # The id of a task for a file depends on its measures.
    ids = {old.id: new.id for old, new in zip(plan.tasks, tasks, strict=True)}
    cells = tuple(replace(cell, run_id=ids[cell.run_id]) for cell in plan.cells)
    return replace(plan, tasks=tuple({task.id: task for task in tasks}.values()), cells=cells)


def with_audited_targets(plan: Plan, settings: Settings) -> Plan:
    """A study that analyses one of the audit's columns gets the audit."""
    named = re.findall(r"\w+", " ".join(str(settings.get(key)) for key in TARGET_KEYS))
    if set(named).isdisjoint(AUDIT_COLUMNS) or plan.tasks[0].measuring.audits:
        return plan
    return with_audit(plan, {}, has_curves=False)


def with_audit(plan: Plan, settings: dict[str, object], has_curves: bool) -> Plan:
    if plan.induced:
        raise Refusal("A study of induced distributions has no audit. Audit its runs with run=ID.")
    audit = built_in_measures("audit")[AUDIT_MEASURE]
    added = {AUDIT_MEASURE: replace(audit, params=audit.params | settings)}
    if has_curves:
        shared = {key: value for key, value in settings.items() if key in ("examples", "surrogate")}
        added[CURVE_MEASURE] = Component(f"robustgap.measures.{CURVE_MEASURE}", shared)

    def extended(measuring: MeasureConfig) -> MeasureConfig:
        kept = {name: one for name, one in measuring.measures.items() if name != CURVE_MEASURE}
        return replace(measuring, measures=kept | added)

    return with_measuring(plan, extended)
