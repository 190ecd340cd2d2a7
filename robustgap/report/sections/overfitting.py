"""When overfitting starts, how much accuracy it costs, and how early it can be forecast."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from robustgap.analysis.stats import along_training
from robustgap.analysis.stats.comparison_statistics import student_interval
from robustgap.formatting import plural
from robustgap.report.blocks import Block, Column, Table, fixed, with_interval
from robustgap.report.findings import Findings
from robustgap.report.sections import sensitivity, trajectories
from robustgap.results.columns import ACCURACY_LOST
from robustgap.results.results_table import ResultsTable, Unsupported

NOTICEABLE = 1  # points of accuracy
MAX_RUNS = 1000  # in the table; more would make the page slow to open
_BIASED = (
    "The best epoch is picked on the same images that give the cost, so their noise makes the cost "
    "somewhat too large."
)


class Losses(NamedTuple):
    runs: pd.DataFrame  # by run id: the `best` and the `last` epoch, and the points `lost` between
    accuracy: str  # which one is meant
    method: str  # how the best epoch was found


def _losses(findings: Findings) -> Losses:
    epochs, study = findings.epochs, findings.study
    if epochs is not None and along_training.accuracy_column(epochs):
        ids, last = epochs.levels["run_id"], epochs.is_last_epoch
        peaks = along_training.best_rows(epochs)
        best = epochs.numbers["epoch"][peaks].set_axis(peaks.index)
        method = "The best epoch is picked on validation images."
        if epochs.has(ACCURACY_LOST):
            method = "The cost is counted from the run's best checkpoint."
            if study and study.best_epochs:
                best = pd.Series(study.best_epochs, dtype=float)
            else:
                method += " The start is the best of the epochs in the table."
        elif not along_training.has_validation(epochs):
            method = _BIASED
        lost = along_training.accuracy_lost(epochs)
        runs = pd.DataFrame({"last": epochs.numbers["epoch"], "lost": lost})[last]
        runs = runs.set_axis(ids[last]).assign(best=best)
        if not epochs.has(ACCURACY_LOST):  # a run that was evaluated once has no peak
            runs = runs[(along_training.accuracy(epochs).groupby(ids).count() > 1)[runs.index]]
        losses = Losses(runs, trajectories.accuracy_name(epochs), method)
    elif "val_robust_error" in findings.history:
        error = findings.history.dropna(subset="val_robust_error").set_index("epoch")
        error = error.groupby("run_id")["val_robust_error"]
        last = findings.history.groupby("run_id")["epoch"].max()
        runs = {"best": error.idxmin(), "last": last, "lost": error.last() - error.min()}
        losses = Losses(pd.DataFrame(runs), "robust validation accuracy", _BIASED)
    else:
        losses = Losses(pd.DataFrame(), "", "")
    if losses.runs.dropna().empty:
        raise Unsupported(
            "The start and the cost of overfitting need test_robust_acc at several epochs of a run."
        )
    return losses._replace(runs=losses.runs.dropna().sort_index())


def summary(findings: Findings) -> Iterator[str]:
    forecast = trajectories.earliest(findings)
    try:
        runs, accuracy, method = _losses(findings)
    except Unsupported as reason:
        if findings.epochs is None:
            raise
        yield f"{reason} {forecast}".strip()
        return
    yield " ".join(filter(None, [_start_and_cost(runs, accuracy), forecast]))
    yield " ".join(filter(None, [_mean_loss(findings.rows, runs["lost"]), method]))


def _start_and_cost(runs: pd.DataFrame, accuracy: str) -> str:
    falling = runs[runs["lost"] >= NOTICEABLE]
    if falling.empty:
        subject = f"all {len(runs):,} runs" if len(runs) > 1 else "this run"
        return (
            f"There is no overfitting to speak of: in {subject}, {accuracy} ends less than "
            f"{NOTICEABLE} point below that of the best epoch."
        )
    # Quantiles that are values of a run, so that an epoch is one that was measured.
    low, middle, high = falling.quantile([0.25, 0.5, 0.75], interpolation="nearest").itertuples()
    text = (
        f"overfitting starts after epoch {middle.best:g} of {middle.last:g}, and costs "
        f"{fixed(falling['lost'].median(), 1)} points of {accuracy}."
    )
    if len(runs) == 1:
        return text.capitalize()
    count = f"{len(falling):,} of {len(runs):,} runs"
    if len(falling) == 1:
        return f"Only {count} loses {NOTICEABLE} point or more after its best epoch. There, {text}"
    text = f"{count} lose {NOTICEABLE} point or more after their best epoch. In them, {text}"
    if len(falling) < 4:
        return f"{text} These are medians."
    return (
        f"{text} These are medians, with quartiles of epoch {low.best:g} to {high.best:g}, and "
        f"{fixed(low.lost, 1)} to {fixed(high.lost, 1)} points."
    )


def _mean_loss(rows: ResultsTable, lost: pd.Series) -> str:
    if len(lost) < 2:
        return ""
    mean = student_interval(lost.mean(), lost.sem(), len(lost))
    text = f"Over all runs, the mean cost is {with_interval(mean, 1)} points (95% interval)."
    if mean["ci_low"] <= 0:
        return text
    runs = _runs(rows, lost.index)

    def effect(rest: ResultsTable) -> float:
        return lost[rest.levels["run_id"]].mean()

    return f"{text} {sensitivity.rests_on(runs, effect, 'That mean')}".strip()


def _runs(rows: ResultsTable, ids: pd.Index) -> ResultsTable:
    """One row for each run, with the factors that are the same in all of its rows."""
    same = rows.levels.groupby("run_id").nunique().max() <= 1
    factors = tuple(factor for factor in rows.factors if same.get(factor))
    run = rows.levels["run_id"]
    return replace(rows, factors=factors).rows((run.isin(ids) & ~run.duplicated()).to_numpy())


def by_run(findings: Findings) -> Iterator[Block]:
    runs, accuracy, method = _losses(findings)
    size = plural(len(runs), "run")
    if len(runs) > MAX_RUNS:
        size += f", of which these {MAX_RUNS:,} lose most"
    runs = runs.sort_values("lost", ascending=False, kind="stable").head(MAX_RUNS)
    columns = [Column("run", list(runs.index))]
    if any((settings := findings.run_settings.reindex(runs.index).fillna("")) != ""):
        columns.append(Column("settings", list(settings)))
    digits = 0 if np.all(runs[["best", "last"]] % 1 == 0) else 2
    columns += [Column(f"{key} epoch", list(runs[key]), digits) for key in ("best", "last")]
    columns.append(Column("points lost", list(runs["lost"]), 2))
    caption = (
        f"The {accuracy} that each run loses from its best epoch to its last. {method} n = {size}."
    )
    yield Table("overfitting", caption, columns, "Each run's best epoch and lost accuracy")
