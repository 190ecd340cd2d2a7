"""Configurations compared over their seeds: means, paired differences, ties and the winner."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from robustgap.results.configurations import Configurations
from robustgap.results.results_table import ResultsTable, Unsupported

# Each accuracy's column, and the column of its error, from which it also follows.
ACCURACIES = {
    "clean": ("test_acc", "test_error"),
    "robust": ("test_robust_acc", "test_robust_error"),
    "audit": ("test_audit_acc", None),
    "AutoAttack": (None, "test_autoattack_error"),
    "validation": ("val_robust_acc", "val_robust_error"),
}
DIGITS = 2


def student_interval(mean: Any, sem: Any, n: Any) -> dict[str, Any]:
    """A mean with Student's 95% interval. The arguments are numbers or columns."""
    half = stdtrit(n - 1, 0.975) * sem
    return {"value": mean, "ci_low": mean - half, "ci_high": mean + half}


def paired_differences(values: pd.Series, others: np.ndarray) -> pd.DataFrame:
    """Each configuration minus `others[configuration]`, with Student's 95% interval.

    `values` is indexed by configuration and seed. Only the seeds that both have are used.
    """
    configuration, seed = (values.index.get_level_values(level) for level in (0, 1))
    partners = values.reindex(pd.MultiIndex.from_arrays([others[configuration], seed]))
    by_configuration = (values - partners.to_numpy()).groupby(level=0)
    found = by_configuration.agg(["mean", "sem", "count"]).reindex(range(len(others)))
    n = found["count"].fillna(0).astype(int)
    return pd.DataFrame(student_interval(found["mean"], found["sem"], n) | {"n": n})


@dataclass(frozen=True)
class Comparison:
    configurations: Configurations
    # In percent. The index is checkpoint, configuration and seed, and a column is a quantity.
    values: pd.DataFrame
    reference: str | None

    @property
    def names(self) -> list[str]:
        return self.configurations.names

    @cached_property
    def checkpoints(self) -> list[str]:
        """`best` comes first. A table that does not name its checkpoints has only ''."""
        return sorted(set(self.values.index.get_level_values("checkpoint")))

    @cached_property
    def seeds(self) -> np.ndarray:
        """Each configuration's number of seeds that have results."""
        pairs = self.values.index.droplevel("checkpoint").unique()
        return np.bincount(pairs.get_level_values(0), minlength=len(self.names))

    @property
    def most_seeds(self) -> int:
        return int(self.seeds.max())

    @cached_property
    def strongest(self) -> str:
        """The accuracy under the strongest attack that every model has been through."""
        complete = self.values.columns[self.values.notna().all()]
        return next((name for name in ("audit", "AutoAttack") if name in complete), "robust")

    def runs_with(self, mark: str) -> np.ndarray:
        """Each configuration's number of runs that have this state or flag."""
        models = self.configurations.models
        has = (models["state"] == mark) | models["flags"].map(lambda flags: mark in flags.split())
        runs = models[has].drop_duplicates("run_id")
        return np.bincount(runs["configuration"], minlength=len(self.names))

    def summary(self, quantity: str, checkpoint: str) -> pd.DataFrame:
        """Each configuration's mean, sample standard deviation and count."""
        groups = self.values.loc[checkpoint, quantity].groupby(level=0)
        found = groups.agg(["mean", "std", "count"]).reindex(range(len(self.names)))
        return found.fillna({"count": 0}).astype({"count": int})

    @cached_property
    def scores(self) -> np.ndarray:
        """The mean robust accuracy on validation images. Only this may choose a configuration."""
        if "validation" not in self.values:
            return np.full(len(self.names), np.nan)
        return self.summary("validation", self.checkpoints[0])["mean"].round(8).to_numpy()

    @cached_property
    def ranking(self) -> np.ndarray:
        """From the highest score to the lowest, and then those without one."""
        order = self.configurations.plainest_first
        return order[np.argsort(-self.scores[order], kind="stable")]

    @cached_property
    def references(self) -> np.ndarray:
        return self.configurations.references(self.reference, self.scores, self.seeds > 0)

    @property
    def is_reference(self) -> np.ndarray:
        return self.references == np.arange(len(self.names))

    def differences(self, checkpoint: str, others: np.ndarray) -> pd.DataFrame:
        """The paired differences of the `strongest` accuracy."""
        return paired_differences(self.values.loc[checkpoint, self.strongest], others)

    def leaders(self, quantity: str, checkpoint: str) -> tuple[np.ndarray, np.ndarray]:
        """Which means print as the best one, and which do so or are within its noise."""
        values, means = self.values.loc[checkpoint, quantity], self.summary(quantity, checkpoint)
        # A model at chance has no gap, and its seed widens an interval until anything ties.
        has_learnt = self.runs_with("chance") == 0
        merit = -means["mean"].where(has_learnt) if quantity == "gap" else means["mean"]
        merit, conditions = merit.round(8), self.configurations.conditions
        ranked = merit.iloc[self.configurations.plainest_first].dropna()
        tops = ranked.groupby(conditions[ranked.index]).idxmax()
        best = tops.reindex(conditions).fillna(0).to_numpy(int)
        found = paired_differences(values, best)
        is_close = has_learnt & (found["ci_low"] <= 0) & (found["ci_high"] >= 0)
        printed = merit.map(lambda mean: round(mean, DIGITS)).to_numpy()
        has_rivals = means["mean"].groupby(conditions).transform("count") > 1
        is_best = has_rivals & (printed == printed[best])
        return is_best.to_numpy(), (is_best | (has_rivals & merit.notna() & is_close)).to_numpy()


def compare(rows: ResultsTable, configurations: Configurations) -> Comparison:
    found = {name: _accuracy(rows, *columns) for name, columns in ACCURACIES.items()}
    if np.allclose(found["validation"], found["robust"]):  # a log with only one held-out split
        del found["validation"]
    if rows.has("gap"):
        found["gap"] = rows["gap"] * to_percent(rows, "test_robust_error", "test_robust_acc")
    keys = configurations.models[: len(rows)][["checkpoint", "configuration", "seed"]]
    values = pd.DataFrame(found, pd.MultiIndex.from_frame(keys)).dropna(subset="robust")
    if values.empty:
        raise Unsupported(
            "Comparing configurations needs their test_robust_acc or test_robust_error."
        )
    if values.index.has_duplicates:
        raise Unsupported("Some models share a seed and all factors. Name the factors in factors=.")
    values = values.dropna(axis=1, how="all").sort_index()
    return Comparison(configurations, values, rows.settings.reference)


def _accuracy(rows: ResultsTable, accuracy: str | None, error: str | None) -> np.ndarray:
    if error and rows.has(error):
        return 100 - rows[error] * to_percent(rows, error)
    if accuracy and rows.has(accuracy):
        return rows[accuracy] * to_percent(rows, accuracy)
    return np.full(len(rows), np.nan)


def to_percent(rows: ResultsTable, *columns: str) -> int:
    """The factor that turns these columns into percent."""
    return 100 if "fraction" in map(rows.unit, columns) else 1
