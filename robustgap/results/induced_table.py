"""The results of an induced-distribution study by epoch: robust gap, IDE test error and ELD."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from robustgap.config import Plan, epoch_checkpoint
from robustgap.config.measure_config import ATTACK_FAILED, CHECK_COLUMNS
from robustgap.results.columns import text
from robustgap.results.rows import Layout, Row, build_table
from robustgap.results.study_table import StudyInfo, describe_study, join_distinct, measured_rows
from robustgap.results.table_schema import STANDARD, Table
from robustgap.store.run import RunStatus
from robustgap.store.values import Value

ELD = "local_dispersion"
SERIES = {"gap": "robust gap", "ide_test_error": "IDE test error", ELD: "ELD"}
FITTED = 1.0  # an IDE has fitted its data if its training error is at most this, in percent
PARENT_ERRORS = "train_error", "test_error", "train_robust_error", "test_robust_error", "gap"
# The errors of the runs that learn the induced data and its control, by their names in those runs.
CLEAN_ERRORS = {"train_error": "train_error", "test_error": "test_error", "gap": "clean_gap"}
RUNS = "ide", "control"


@dataclass(frozen=True)
class InducedResults:
    stored: Table  # one row for each kept epoch of each trajectory
    study: StudyInfo
    dispersions: dict[str, dict[int, Value]]  # by measure, then by row of the table

    @property
    def table(self) -> pd.DataFrame:
        return self.stored.frame

    def settings(self) -> dict[str, pd.DataFrame]:
        """The table's rows for each setting of the grid, with all seeds together."""
        names = [
            ", ".join(
                f"{factor} {text(row[factor])}"
                for factor in self.study.factors
                if text(row[factor])
            )
            for row in self.table.to_dict("records")
        ]
        return {str(name): rows for name, rows in self.table.groupby(pd.Series(names), sort=False)}


def collect_induced(plan: Plan, out: Path, statuses: Sequence[RunStatus]) -> InducedResults:
    models = measured_rows(plan, out, statuses)
    stored = {(row.run_id, row.checkpoint): row.values for row in models}
    measures = dict.fromkeys(name for row in models for name in row.values if name not in STANDARD)
    tasks, absent = {task.id: task for task in plan.tasks}, Value.absent("it is not measured")
    rows: list[Row] = []
    dispersions: dict[str, dict[int, Value]] = {}
    for cell in plan.cells:
        if cell.levels["role"] != "ide":
            continue
        recipe = tasks[cell.run_id].recipe
        assert recipe.induced is not None
        parent, checkpoint = recipe.induced.parent, epoch_checkpoint(recipe.induced.epoch)
        of_parent = stored.get((parent, checkpoint), {})
        for name, value in of_parent.items():
            if value.per_example and "sigma" in value.details:
                dispersions.setdefault(name, {})[len(rows)] = value
        facts: dict[str, object] = {"seed": recipe.seed, "epoch": recipe.induced.epoch}
        values = {name: of_parent.get(name, absent) for name in (*PARENT_ERRORS, ELD, *measures)}
        for kind, run_id in zip(RUNS, (recipe.id, replace(recipe, induced=None).id), strict=True):
            last, facts[f"{kind}_run_id"] = stored.get((run_id, "last"), {}), run_id
            values |= {
                f"{kind}_{name}": last.get(own, absent) for name, own in CLEAN_ERRORS.items()
            }
        flags = ["ide_not_fitted"] * (values["ide_train_error"].value > FITTED)
        values |= {name: of_parent[name] for name in CHECK_COLUMNS if name in of_parent}
        flags += (ATTACK_FAILED for value in values.values() if ATTACK_FAILED in value.flags)
        facts["flags"] = " ".join(flags)
        rows.append(Row(parent, checkpoint, cell.levels, facts, values))
    of_runs = (f"{kind}_{name}" for kind in RUNS for name in ("run_id", *CLEAN_ERRORS))
    after = "seed", "epoch", *PARENT_ERRORS, ELD, *measures, *of_runs, "flags"
    table = build_table(rows, Layout(("run_id",), after), plan.factors)
    study = describe_study(plan, out, statuses, models)
    # The captions name only the attack of the trajectories, because the other runs have none.
    attacks = (str(task.measuring.attack) for task in plan.tasks if task.recipe.keep_epochs)
    return InducedResults(table, replace(study, attack=join_distinct(attacks)), dispersions)
