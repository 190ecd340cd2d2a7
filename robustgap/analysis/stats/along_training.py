"""Statistics on a table with one row for each run and epoch: tracking, forecasts, matched runs."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from robustgap.analysis.stats import bootstrap, correlation
from robustgap.analysis.stats.comparison_statistics import student_interval, to_percent
from robustgap.analysis.stats.kendall import grouped_tau
from robustgap.results.columns import ACCURACY_LOST
from robustgap.results.induced_table import SERIES
from robustgap.results.results_table import ResultsTable

MAX_EPOCHS = 200  # a longer table is forecast at this many epochs, evenly spread
VALIDATION = "val_robust_acc"
LEVELS = 101  # the training errors at which two runs are compared


def run_taus(epochs: ResultsTable, name: str) -> np.ndarray:
    """Tau between a column and the target along each run."""
    return grouped_tau(epochs[name], epochs[epochs.target], epochs.runs, epochs.settings.tau)


def tracking(epochs: ResultsTable) -> pd.DataFrame:
    """The mean over runs of tau along each run. The last row is the baseline, the epoch itself."""
    settings, rows = epochs.settings, []
    for name in [*(m for m in epochs.measures if m != "epoch"), "epoch"]:
        taus = run_taus(epochs, name)
        means = bootstrap.resampled_mean(taus, np.arange(len(taus)), settings)
        defined = pd.Series(taus).dropna()
        low, high = bootstrap.score_interval(defined.mean(), means, len(defined))
        row = {"measure": name, "value": defined.mean(), "std": defined.std(), "n": len(defined)}
        rows.append(row | {"ci_low": low, "ci_high": high, "samples": means, "runs": len(defined)})
    return correlation.tidy(rows, "samples", "runs").assign(statistic="tracking")


def trends(table: pd.DataFrame, variant: str) -> pd.DataFrame:
    """For an induced study, the mean and sample standard deviation of the taus along each run."""
    pairs, results = [*combinations(SERIES, 2), *(("epoch", name) for name in SERIES)], []
    # The untrained model at epoch 0 is unlike the others, so it can hide or create a trend.
    for epochs, rows in ("trained", table[table["epoch"] > 0]), ("all", table):
        runs = pd.factorize(rows["run_id"], sort=True)[0]
        for first, second in pairs:
            x, y = rows[[first, second]].to_numpy(float).T
            taus = pd.Series(grouped_tau(x, y, runs, variant)).dropna()
            row = {"measure": first, "target": second, "statistic": "trajectory", "epochs": epochs}
            results.append(row | {"value": taus.mean(), "std": taus.std(), "n": len(taus)})
    return pd.DataFrame(results)


def baselines(epochs: ResultsTable) -> list[str]:
    """What a forecast has to beat: the control, and the target so far."""
    names = epochs.settings.control or "", epochs.target
    return [name for name in dict.fromkeys(names) if epochs.has(name)]


def with_outcome(epochs: ResultsTable, outcome: str) -> ResultsTable:
    """Prepare a forecast. The rows are those before each run's end, and the target is its outcome.

    The measures are followed by the `baselines`.
    """
    last, run = epochs.is_last_epoch, epochs.levels["run_id"]
    final = accuracy_lost(epochs) if outcome == ACCURACY_LOST else epochs.numbers[outcome]
    rivals = baselines(epochs)
    measures = *(m for m in dict.fromkeys(epochs.measures) if m not in rivals), *rivals
    name = ACCURACY_LOST if outcome == ACCURACY_LOST else f"last {outcome}"
    numbers = epochs.numbers.assign(**{name: run.map(final[last].set_axis(run[last]))})
    table = replace(epochs, numbers=numbers, measures=measures)
    return table.rows(~last).for_target(name)


def is_attacked(epochs: ResultsTable) -> bool:
    return any(map(epochs.has, ("test_robust_acc", "test_robust_error", "train_robust_error")))


def accuracy_column(epochs: ResultsTable) -> str | None:
    """A log of training without an attack has only the clean error."""
    names = ("test_robust_acc", "test_robust_error") if is_attacked(epochs) else ("test_error",)
    return next(filter(epochs.has, names), None)


def accuracy(epochs: ResultsTable) -> pd.Series:
    """The test accuracy in percent, or minus the error: only its differences are used."""
    name = accuracy_column(epochs) or ""
    values = epochs.numbers[name] * to_percent(epochs, name)
    return values if name == "test_robust_acc" else -values


def best_rows(epochs: ResultsTable) -> pd.Series:
    """By run id, the first row with the highest robust accuracy: on validation images if known."""
    test = accuracy(epochs)
    score = epochs.numbers[VALIDATION] if has_validation(epochs) else test
    in_order = epochs.numbers["epoch"].sort_values(kind="stable").index
    return score.where(test.notna())[in_order].dropna().groupby(epochs.levels["run_id"]).idxmax()


def has_validation(epochs: ResultsTable) -> bool:
    """Whether every run has a validation accuracy."""
    if not epochs.has(VALIDATION):
        return False
    return epochs.numbers[VALIDATION].groupby(epochs.runs).count().all()


def accuracy_lost(epochs: ResultsTable) -> pd.Series:
    """In each run's last row: the points of accuracy lost since `best`, or since `best_rows`."""
    if epochs.has(ACCURACY_LOST):
        return epochs.numbers[ACCURACY_LOST] * to_percent(epochs, ACCURACY_LOST)
    now, best = accuracy(epochs), best_rows(epochs)
    # Rounded, so that 0.3 - 0.1 ties with 0.4 - 0.2.
    return (epochs.levels["run_id"].map(now[best].set_axis(best.index)) - now).round(10)


def forecast(early: ResultsTable) -> pd.DataFrame:
    """For each epoch, tau across runs between a measure then and the outcome of `with_outcome`.

    Epochs that fewer than half of the runs reach are left out.
    """
    known, ends = np.unique(early["epoch"]), early["epoch"][early.is_last_epoch]
    known = known[known <= np.median(ends)] if len(ends) else known
    chosen = known[
        np.unique(np.linspace(0, len(known) - 1, min(len(known), MAX_EPOCHS), dtype=int))
    ]
    parts = [
        correlation.total(early.rows(early["epoch"] == epoch)).assign(
            statistic="forecast", factor=f"epoch={epoch:.10g}", epoch=epoch
        )
        for epoch in chosen
    ]
    return pd.concat(parts, ignore_index=True) if parts else correlation.tidy([])


def at_levels(control: np.ndarray, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A run's value when its `control` first falls to each level, interpolated between epochs."""
    after = np.searchsorted(-np.minimum.accumulate(control), -levels)
    before = np.maximum(after - 1, 0)
    drop = control[before] - control[after]
    share = (control[before] - levels) / np.where(drop > 0, drop, np.inf)
    return values[before] + share * (values[after] - values[before])


def matched(
    pairs: list[tuple[pd.DataFrame, pd.DataFrame]], control: str, column: str
) -> dict[str, float]:
    """The mean of first minus second at equal `control`, over pairs of runs in order of epochs.

    `value` averages over the range of `control` that all the runs passed, and `end_value` is taken
    at its lowest point. The intervals are Student's, over the pairs.
    """
    pairs = [tuple(run.dropna(subset=[control, column]) for run in pair) for pair in pairs]
    pairs = [pair for pair in pairs if all(map(len, pair))]
    curves = [run[control].to_numpy() for pair in pairs for run in pair]
    low = max((curve.min() for curve in curves), default=np.nan)
    high = min((curve[0] for curve in curves), default=np.nan)
    if not low <= high:
        return {"n": 0}
    levels = np.linspace(low, high, LEVELS)
    values = np.array(
        [[at_levels(r[control].to_numpy(), r[column].to_numpy(), levels) for r in p] for p in pairs]
    )
    differences = values[:, 0] - values[:, 1]
    result = {"n": len(pairs), "low": low, "high": high}
    for prefix, sample in ("", differences.mean(axis=1)), ("end_", differences[:, 0]):
        estimate = student_interval(sample.mean(), pd.Series(sample).sem(), len(sample))
        result |= {prefix + key: number for key, number in estimate.items()}
    return result
