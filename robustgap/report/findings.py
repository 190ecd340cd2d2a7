"""What the chapters of a report share: the models, their statistics and the captions' facts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from robustgap.analysis.columns import label, levels, ordered
from robustgap.analysis.results_table import ResultsTable, Unsupported
from robustgap.analysis.stats import correlation
from robustgap.analysis.study_table import StudyInfo
from robustgap.formatting import join_words, plural
from robustgap.report.blocks import Column, fixed

Statistic = Callable[[ResultsTable], pd.DataFrame]


@dataclass
class Findings:
    rows: ResultsTable  # all that pass `where`, with or without a value of the target
    study: StudyInfo | None
    _computed: dict[tuple[str, str, Statistic], pd.DataFrame] = field(default_factory=dict)

    @property
    def models(self) -> ResultsTable:
        return self.rows.about(self.rows.target)

    @property
    def has_second(self) -> bool:
        target = self.rows.settings.second_target
        return self.rows.has(target) and target != self.rows.target

    def second(self) -> ResultsTable:
        """The models, to be analysed for the second target."""
        target = self.rows.settings.second_target
        if target is None or not self.has_second:
            raise Unsupported("The table has no second target. second_target= names one.")
        return self.rows.about(target)

    def get(self, statistic: Statistic, models: ResultsTable) -> pd.DataFrame:
        """A statistic, computed once and kept for correlations.csv."""
        key = (models.target, models.condition, statistic)
        if key not in self._computed:
            self._computed[key] = statistic(models)
        return self._computed[key]

    def total(self, models: ResultsTable) -> pd.DataFrame:
        """Total tau by measure, in the order of the ranking."""
        return self.get(correlation.total, models).set_index("measure").loc[self.order]

    @property
    def order(self) -> list[str]:
        """The measures, strongest first. One with too few models for an interval comes later."""
        total = self.get(correlation.total, self.models)
        keys = total.assign(unsure=total["ci_low"].isna(), weakness=-total["value"].abs())
        return list(keys.sort_values(["unsure", "weakness"])["measure"])

    def correlations(self) -> pd.DataFrame:
        """All that was computed in the columns of correlations.csv, the main target first."""
        parts = [
            frame[correlation.COLUMNS].assign(target=target, condition=condition or "all")
            for (target, condition, _), frame in sorted(
                self._computed.items(),
                key=lambda item: (item[0][0] != self.rows.target, item[0][1]),
            )
            if "statistic" in frame
        ]
        return pd.concat(parts).assign(tau=self.rows.settings.tau)

    def values(self, column: str) -> list[str]:
        """The distinct entries of a bookkeeping column."""
        table = self.rows.table
        return [cell for cell in ordered(levels(table[column])) if cell] if column in table else []

    def facts(self, models: ResultsTable, tau: bool = True) -> str:
        """The end of every caption: n, the attack, the checkpoint rule and the tau variant."""
        where = self.rows.settings.where
        if self.study and not where:  # a filter may leave only some attacks or checkpoints
            attack, rule = self.study.attack, self.study.checkpoint_rule
        else:
            attack, rule = (
                join_words(self.values("attack"), 3),
                join_words(self.values("checkpoint"), 3),
            )
            if "best" in self.values("checkpoint") and self.values("selected_on"):
                rule += f", the best chosen on {join_words(self.values('selected_on'))} data"
        kept = f" where {where}" if where else ""
        variant = f" Kendall's tau-{models.settings.tau}." if tau else ""
        return (
            f"n = {describe_size(models)}{kept}. Attack: {attack.rstrip('.') or 'not stated'}. "
            f"Checkpoints: {rule.rstrip('.') or 'not stated'}.{variant}"
        )


def robust_condition(models: ResultsTable) -> str:
    return f"{label(models.settings.baseline or '')} ≤ {models.settings.robust_threshold:g}"


def describe_size(models: ResultsTable) -> str:
    """As in '96 models from 48 training runs'."""
    text = plural(len(models), "model")
    if models.condition:
        text += f" with {robust_condition(models)}"
    if "run_id" in models.table and len(models):
        text += f" from {plural(len(set(models.runs)), 'training run')}"
    return text


def measure_column(frame: pd.DataFrame) -> Column:
    return Column("measure", [label(measure) for measure in frame.index])


def estimate_column(title: str, frame: pd.DataFrame) -> Column:
    low, high = list(frame["ci_low"]), list(frame["ci_high"])
    return Column(title, list(frame["value"]), 2, low=low, high=high, scale=(0, 1))


def count_column(title: str, values: pd.Series) -> Column:
    return Column(title, list(values), 0)


def with_interval(row: pd.Series) -> str:
    interval = f" [{fixed(row['ci_low'])}, {fixed(row['ci_high'])}]"
    return fixed(row["value"]) + ("" if pd.isna(row["ci_low"]) else interval)


def excludes_zero(frame: pd.DataFrame) -> pd.Series:
    return (frame["ci_low"] > 0) | (frame["ci_high"] < 0)


def require_values(frame: pd.DataFrame, what: str, models: ResultsTable) -> None:
    if frame["value"].isna().all():
        among = f" with {models.condition}" if models.condition else ""
        raise Unsupported(
            f"{what} cannot be computed from {plural(len(models), 'model')}{among}: it needs "
            f"models that differ both in a measure and in {models.target}."
        )
