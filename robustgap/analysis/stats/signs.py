"""Robust sign-error (Dziugaite et al. 2020): how often a measure moves the wrong way."""

import numpy as np
import pandas as pd

from robustgap.analysis.columns import ERRORS
from robustgap.analysis.results_table import ResultsTable, Unsupported
from robustgap.analysis.stats.correlation import codes, comparable, require_factors, tidy
from robustgap.analysis.stats.kendall import ranks
from robustgap.formatting import plural

MIN_SAMPLES = 12
_MIN_SEEDS = 4  # three seeds give nine pairs, short of MIN_SAMPLES
_MOST_PAIRS = 20_000_000


def sign_error(models: ResultsTable) -> pd.DataFrame:
    """The mean, 90th percentile and maximum over environments; `n` counts those kept."""
    require_factors(models)
    seeds = models.levels["seed"].nunique()
    if seeds < _MIN_SEEDS:
        raise Unsupported(
            f"Robust sign-error needs four seeds of each configuration, and these models have "
            f"{plural(seeds, 'seed')}."
        )
    target, sizes = _as_fraction(models), _test_sizes(models)
    first, second, environment = _pairs(models)
    change = target[first] - target[second]
    size = np.minimum(sizes[first], sizes[second])
    # Hoeffding's bound: a change that the test set's noise could explain gets no weight.
    weight = np.maximum(0, np.maximum(0, 1 - 2 * np.exp(-size * change**2 / 2)) ** 2 - 0.5)

    rows = []
    for measure in models.measures:
        known, rank = ~np.isnan(models[measure]), ranks(models[measure])
        w = weight * (known[first] & known[second])
        loss = (1 - np.sign(rank[first] - rank[second]) * np.sign(change)) / 2
        total, squares, lost = (np.bincount(environment, part) for part in (w, w**2, w * loss))
        kept = (total > 0) & (total**2 >= (MIN_SAMPLES - 1e-9) * squares)
        errors = lost[kept] / total[kept]
        values = [np.nan] * 3
        if kept.any():
            values = [errors.mean(), np.quantile(errors, 0.9), errors.max()]
        for name, value in zip(("mean", "p90", "max"), values, strict=True):
            statistic = f"sign_error_{name}"
            rows.append(
                {"measure": measure, "statistic": statistic, "value": value, "n": len(errors)}
            )
    if not any(row["n"] for row in rows):
        raise Unsupported(
            f"No two configurations differ in {models.target} clearly enough, over enough seeds, "
            f"to reach the {MIN_SAMPLES} effective samples that robust sign-error needs."
        )
    return tidy(rows)


def _as_fraction(models: ResultsTable) -> np.ndarray:
    unit, values = models.settings.target_unit, models[models.target]
    if unit is None and models.target in ERRORS and {"run_id", "test_size"} <= set(models.table):
        unit = "percent"  # one of our own tables
    if unit is None:
        raise Unsupported(
            "Robust sign-error needs the target's unit and the size of the test set. "
            "Give target_unit=fraction or percent, and test_size=."
        )
    values = values / 100 if unit == "percent" else values
    if np.abs(values).max() > 1:
        raise Unsupported(
            f"Robust sign-error needs an error rate, but {models.target} is too large to be one "
            f"with target_unit={unit}."
        )
    return values


def _test_sizes(models: ResultsTable) -> np.ndarray:
    if models.settings.test_size:
        return np.full(len(models), models.settings.test_size)
    if models.has("test_size") and (models["test_size"] > 0).all():
        return models["test_size"]
    raise Unsupported("Robust sign-error needs the size of the test set. Give test_size=.")


def _pairs(models: ResultsTable) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every pair of rows that differ in one factor, whatever their seeds, and its environment."""
    factors = [factor for factor in models.factors if factor != "seed"]
    configuration = codes(models.levels, factors)
    found = [np.zeros((0, 2), int)]
    for factor in factors:
        levels = comparable(models, factor)
        group = codes(levels, [other for other in factors if other != factor])
        if (np.bincount(group) ** 2).sum() > _MOST_PAIRS:
            raise Unsupported(f"{factor} has too many levels for robust sign-error. Bin it.")
        rows = pd.DataFrame({"group": group, "row": levels.index})
        pairs = rows.merge(rows, on="group")[["row_x", "row_y"]].to_numpy()
        found.append(pairs[configuration[pairs[:, 0]] < configuration[pairs[:, 1]]])
    # Two rows without steps meet once at each level of steps; count them once.
    first, second = np.divmod(np.unique(np.concatenate(found) @ [len(models), 1]), len(models))
    return first, second, ranks(configuration[first] * len(models) + configuration[second])
