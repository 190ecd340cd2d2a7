"""Try a study's analysis settings on a table with empty values, before any GPU time is spent."""

import math
from dataclasses import replace

from robustgap.config import AnalysisSettings, Component, Plan
from robustgap.config.measure_config import (
    AUDIT_COLUMNS,
    AUDIT_MEASURE,
    CHECK_COLUMNS,
    CHECK_MEASURE,
    CURVE_MEASURE,
)
from robustgap.errors import Refusal, UnknownColumn, warn_once
from robustgap.results.columns import ACCURACY_LOST, ERROR_COLUMNS, VALIDATION_COLUMNS, require
from robustgap.results.configurations import find_configurations
from robustgap.results.results_table import build_results_table
from robustgap.results.rows import STUDY, TARGET_MEASURES, designed_table, planned_row
from robustgap.store.values import Value


def check_report(plan: Plan, settings: AnalysisSettings) -> None:
    """Refuse the settings that would stop the report after the study has run."""
    if plan.induced:  # its report has fixed columns
        return
    measures = {name: one for task in plan.tasks for name, one in task.measuring.measures.items()}
    ranked = [name for name in measures if name not in (*TARGET_MEASURES, CURVE_MEASURE)]
    empty = Value(math.nan, stderr=math.nan)
    values = dict.fromkeys([*_error_columns(measures), *ranked, *VALIDATION_COLUMNS], empty)
    tasks, planned = {task.id: task for task in plan.tasks}, []
    for cell in plan.cells:
        task = tasks[cell.run_id]
        row = planned_row(task, cell.checkpoint, cell.levels, task.recipe.epochs)
        planned.append(replace(row, values=values))
    try:
        rows = build_results_table(designed_table(planned, STUDY, plan.factors), settings)
        if settings.reference and len(rows):
            find_configurations(rows).matching(settings.reference)
        if settings.color_by and rows.factors:
            require(settings.color_by, rows.factors, "color_by must be a factor")
        for name in settings.scatter or () if rows.measures else ():
            require(name, rows.measures, "scatter must name measures")
    except Refusal as error:
        if not isinstance(error, UnknownColumn) or all(one.built_in for one in measures.values()):
            raise Refusal(f"The report would fail. {error}") from None
        warn_once(
            f"Unless one of your own measures gives this column, the report will fail. {error}"
        )


def _error_columns(measures: dict[str, Component]) -> list[str]:
    absent = {ACCURACY_LOST, *(() if "clean_errors" in measures else ["clean_gap"])}
    if "gap_autoattack" not in measures:
        absent |= {"train_autoattack_error", "test_autoattack_error", "gap_autoattack"}
    if AUDIT_MEASURE not in measures or not measures[AUDIT_MEASURE].params.get("train", True):
        absent |= set(AUDIT_COLUMNS[AUDIT_MEASURE in measures :])
    checked = CHECK_COLUMNS if CHECK_MEASURE in measures else ()
    return [name for name in (*ERROR_COLUMNS, *checked) if name not in absent]
