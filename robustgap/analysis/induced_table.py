"""The three series of such a study, by epoch: the robust gap, the IDE error and the ELD."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from robustgap.analysis.stats.kendall import tau
from robustgap.analysis.study_table import StudyInfo, collect_study
from robustgap.config import Plan, epoch_checkpoint
from robustgap.store import values
from robustgap.store.run import Run, RunStatus
from robustgap.store.values import Value

ELD = "local_dispersion"
SERIES = {"gap": "robust gap", "ide_test_error": "IDE test error", ELD: "ELD"}
FITTED = 1.0  # the highest training error, in percent, that counts as about 0
ERRORS = ["train_error", "test_error", "train_robust_error", "test_robust_error", "gap"]


@dataclass(frozen=True)
class Trajectories:
    table: pd.DataFrame  # one row for each kept epoch of each trajectory
    study: StudyInfo
    dispersions: dict[str, dict[int, Value]]  # by measure, then by row of the table

    def settings(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """The rows of each setting of the grid, over all its seeds."""
        for setting, rows in self.table.groupby("setting", sort=False):
            yield str(setting), rows


def collect_trajectories(plan: Plan, out: Path, statuses: Sequence[RunStatus]) -> Trajectories:
    models, measures, study = collect_study(plan, out, statuses)
    stored = {(row["run_id"], row["checkpoint"]): row for row in models.to_dict("records")}
    tasks = {task.id: task for task in plan.tasks}
    rows: list[dict[str, object]] = []
    dispersions: dict[str, dict[int, Value]] = {}
    for cell in plan.cells:
        if cell.levels["role"] != "ide":
            continue
        recipe = tasks[cell.run_id].recipe
        assert recipe.induced is not None
        parent, checkpoint = tasks[recipe.induced.parent], epoch_checkpoint(recipe.induced.epoch)
        own = stored.get((parent.id, checkpoint), {})
        for name in measures if own else ():
            if name in parent.measuring.measures:
                folder = Run.at(out, parent.id).measures(checkpoint)
                value = values.load(folder, parent.measuring, name).get(name)
                if value and value.per_example and "sigma" in value.details:
                    dispersions.setdefault(name, {})[len(rows)] = value
        levels = {factor: cell.levels[factor] for factor in plan.factors}
        row = {"run_id": parent.id, **levels, "seed": recipe.seed, "epoch": recipe.induced.epoch}
        row["setting"] = ", ".join(f"{k} {v}" for k, v in levels.items() if v is not None)
        row |= {name: own.get(name, np.nan) for name in (*ERRORS, ELD, *measures)}
        for role, run_id in ("ide", recipe.id), ("control", replace(recipe, induced=None).id):
            found = stored.get((run_id, "last"), {})
            row[f"{role}_run_id"] = run_id
            for name in "train_error", "test_error", "clean_gap":
                row[f"{role}_{name.removeprefix('clean_')}"] = found.get(name, np.nan)
        rows.append(row)
    table = pd.DataFrame(rows)
    table["flags"] = np.where(table["ide_train_error"] > FITTED, "ide_not_fitted", "")
    # The captions name the trajectories' attack: the other runs have none.
    attacks = (str(task.measuring.attack) for task in plan.tasks if task.recipe.keep_epochs)
    return Trajectories(
        table, replace(study, attack="; ".join(dict.fromkeys(attacks))), dispersions
    )


def by_epoch(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """The mean, the sample deviation and the count over seeds, for epochs that have a value."""
    return rows.dropna(subset=column).groupby("epoch")[column].agg(["mean", "std", "count"])


def correlations(table: pd.DataFrame, variant: str) -> pd.DataFrame:
    """Tau along each trajectory: its mean and population deviation over the trajectories."""
    pairs: Sequence[tuple[str, str]] = [*combinations(SERIES, 2), *(("epoch", s) for s in SERIES)]
    found = []
    # The untrained model is of another kind, and can hide or fake a trend.
    for epochs, rows in ("trained", table[table["epoch"] > 0]), ("all", table):
        for first, second in pairs:
            taus = pd.Series(
                [
                    tau(run[first].to_numpy(float), run[second].to_numpy(float), variant)
                    for _, run in rows.groupby("run_id")
                ],
                dtype=float,
            ).dropna()
            found.append(
                {"measure": first, "target": second, "statistic": "trajectory", "epochs": epochs}
                | {"value": taus.mean(), "std": taus.std(ddof=0), "n": len(taus)}
            )
    return pd.DataFrame(found)
