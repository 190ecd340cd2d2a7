"""Rank correlations between each measure and the target: total, psi, pi and partial tau."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from robustgap.analysis.results_table import ResultsTable, Unsupported
from robustgap.analysis.stats import bootstrap
from robustgap.analysis.stats.kendall import column_taus, weighted_tau

COLUMNS = ["measure", "statistic", "factor", "value", "std", "n", "ci_low", "ci_high"]


def tidy(rows: Iterable[dict[str, Any]], *extra: str) -> pd.DataFrame:
    """Rows of statistics, with NaN for whatever one does not have."""
    frame = pd.DataFrame([{"factor": "", **row} for row in rows], columns=[*COLUMNS, *extra])
    floats = dict.fromkeys(["value", "std", "ci_low", "ci_high", *extra], float)
    return frame.astype(floats | {"n": int})


def _weights(models: ResultsTable) -> np.ndarray:
    """Column 0 is the sample itself. The others resample its runs."""
    runs = models.runs
    counts = bootstrap.draws(runs.max(initial=-1) + 1, models.settings)
    return np.insert(counts, 0, 1, axis=1)[runs]


def _estimate(taus: np.ndarray, runs: np.ndarray) -> dict[str, float]:
    low, high = bootstrap.percentile_interval(taus[0], taus[1:], len(np.unique(runs)))
    return {"value": taus[0], "n": len(runs), "ci_low": low, "ci_high": high}


def total(models: ResultsTable) -> pd.DataFrame:
    """Tau over all models. `leads` is the share of resamples in which a measure is strongest."""
    weights, runs, y = _weights(models), models.runs, models[models.target]
    rows, strengths = [], {}
    for measure in models.measures:
        keep = ~np.isnan(models[measure])
        taus = weighted_tau(models[measure][keep], y[keep], weights[keep], models.settings.tau)
        estimate = _estimate(taus, runs[keep])
        rows.append({"measure": measure, "statistic": "total", **estimate})
        if not np.isnan(estimate["ci_low"]):
            strengths[measure] = np.abs(taus[1:])
    result = tidy(rows, "leads")
    if strengths:
        strength = pd.DataFrame(strengths)
        leads = strength.eq(strength.max(axis=1), axis=0).mean()
        result["leads"] = result["measure"].map(leads)
    return result


def partial(models: ResultsTable) -> pd.DataFrame:
    """Kendall's partial tau given the control column."""
    control, variant = models.settings.control, models.settings.tau
    if control is None or not models.has(control) or control == models.target:
        raise Unsupported(
            f"Partial tau needs a column to hold fixed, other than the target, and {control} "
            "is not one. control= names it."
        )
    models = models.rows(~np.isnan(models[control]))
    weights, runs, y, z = _weights(models), models.runs, models[models.target], models[control]
    complete = weighted_tau(y, z, weights, variant)
    rows = []
    for measure in models.measures:
        keep = ~np.isnan(models[measure])
        x, drawn = models[measure][keep], weights[keep]
        xy, xz = (weighted_tau(x, other[keep], drawn, variant) for other in (y, z))
        yz = complete if keep.all() else weighted_tau(y[keep], z[keep], drawn, variant)
        spare = (1 - xz**2) * (1 - yz**2)
        taus = (xy - xz * yz) / np.sqrt(np.where(spare > 1e-12, spare, np.nan))
        row = {"measure": measure, "statistic": "partial", "factor": control}
        rows.append(row | _estimate(taus, runs[keep]))
    return tidy(rows)


def require_factors(models: ResultsTable) -> None:
    if not models.factors:
        raise Unsupported(
            "This needs the columns that the experiment varied. Name them in 'factors=[a,b]'."
        )


def codes(levels: pd.DataFrame, keys: Iterable[str]) -> np.ndarray:
    """A number from 0 for each combination of the keys' levels."""
    keys = list(keys)
    return levels.groupby(keys).ngroup().to_numpy() if keys else np.zeros(len(levels), int)


def comparable(models: ResultsTable, factor: str) -> pd.DataFrame:
    """The levels of the rows that are compared along `factor`, indexed by place in `models`."""
    levels = models.levels.reset_index(drop=True)
    if "steps" not in models.factors or factor not in ("method", "steps"):
        return levels
    # Standard training has no steps: it says nothing about them, and is a rival at each level.
    stepped, stepless = levels[levels["steps"] != ""], levels[levels["steps"] == ""]
    if factor == "steps":
        return stepped
    steps = sorted(set(stepped["steps"])) or [""]
    return pd.concat([stepped, *(stepless.assign(steps=level) for level in steps)])


def _clusters(group: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """A label for each group, shared by groups that are linked through runs."""
    groups = group.max(initial=-1) + 1
    size = groups + runs.max(initial=0) + 1
    links = coo_array((np.ones(len(group)), (group, groups + runs)), shape=(size, size))
    return connected_components(links, directed=False)[1][:groups]


def _taus(
    models: ResultsTable, rows: np.ndarray, group: np.ndarray
) -> Iterable[tuple[str, np.ndarray]]:
    x, y = models.numbers[list(models.measures)].to_numpy(), models[models.target]
    taus = column_taus(x[rows], y[rows], group, models.settings.tau)
    return zip(models.measures, taus, strict=True)


def _spread(taus: np.ndarray) -> dict[str, float]:
    taus = taus[~np.isnan(taus)]
    return {"value": taus.mean(), "std": taus.std(), "n": len(taus)} if len(taus) else {"n": 0}


def psi(models: ResultsTable) -> pd.DataFrame:
    """Mean tau within groups of models that differ in one factor only."""
    require_factors(models)
    rows = []
    for factor in models.factors:
        levels = comparable(models, factor)
        place = levels.index.to_numpy()
        group = codes(levels, [key for key in (*models.factors, "seed") if key != factor])
        cluster = _clusters(group, models.runs[place])
        draws: dict[int, np.ndarray] = {}
        for measure, taus in _taus(models, place, group):
            row: dict[str, Any] = {"measure": measure, "statistic": "psi", "factor": factor}
            row |= _spread(taus)
            used = ~np.isnan(taus)
            if used.any():
                member = np.unique(cluster[used], return_inverse=True)[1]
                sums, sizes = np.bincount(member, taus[used]), np.bincount(member)
                n = len(sums)
                if n not in draws:
                    draws[n] = bootstrap.draws(n, models.settings).astype(float)
                # einsum adds in a fixed order; BLAS would vary with the number of threads.
                top, bottom = (np.einsum("i,ij->j", v, draws[n]) for v in (sums, sizes * 1.0))
                low, high = bootstrap.score_interval(row["value"], top / bottom, n)
                row |= {"ci_low": low, "ci_high": high}
            rows.append(row)
    return tidy(rows)


def pi(models: ResultsTable) -> pd.DataFrame:
    """Mean tau within the levels of one factor, all else varying."""
    require_factors(models)
    rows = []
    for factor in models.factors:
        group = codes(models.levels, [factor])
        for measure, taus in _taus(models, np.arange(len(models)), group):
            rows.append({"measure": measure, "statistic": "pi", "factor": factor, **_spread(taus)})
    return tidy(rows)
