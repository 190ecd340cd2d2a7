"""Conditional mutual information between orderings (Jiang et al. 2020)."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import xlogy

from robustgap.analysis.results_table import ResultsTable, Unsupported
from robustgap.analysis.stats.correlation import codes, require_factors, tidy
from robustgap.analysis.stats.kendall import below, below_both, ranks

_MOST_CELLS = 2000  # memory and time grow with rows times cells


def cmi(models: ResultsTable) -> pd.DataFrame:
    """The least I(A; B | U) / H(A | U) over sets of up to two factors; `given` names that set.

    Over ordered pairs of models, A says that the first has the larger target, B that it has the
    larger measure, and U holds both models' levels of the set.
    """
    require_factors(models)
    sets = [chosen for size in range(3) for chosen in combinations(models.varied, size)]
    groups = [codes(models.levels, chosen) for chosen in sets]
    edges = np.cumsum([0, *(group.max(initial=-1) + 1 for group in groups)])
    if edges[-1] > _MOST_CELLS:
        raise Unsupported(
            f"The factors have too many levels to condition on ({edges[-1]:,} combinations). "
            "Bin the continuous ones."
        )
    # One column for each cell of each set, so that one pass counts the pairs for all of them.
    member = np.zeros((len(models), edges[-1]), np.int32)
    for group, start in zip(groups, edges, strict=False):
        member[np.arange(len(models)), start + group] = 1

    rows, given = [], []
    for measure in models.measures:
        keep = ~np.isnan(models[measure])
        x, y, cells = ranks(models[measure][keep]), ranks(models[models.target][keep]), member[keep]
        lower = below(y, cells), below(x, cells), below_both(x, y, cells)
        scores = {}
        for chosen, start, end in zip(sets, edges, edges[1:], strict=False):
            inside = cells[:, start:end].T.astype(float)
            sizes = inside.sum(axis=1)
            pairs = np.outer(sizes, sizes) - np.diag(sizes)
            a, b, both = (inside @ counts[:, start:end] for counts in lower)
            entropy = _entropy(pairs, a)
            if entropy > 1e-9 and x.any():
                rest = _entropy(b, both) + _entropy(pairs - b, a - both)
                scores[chosen] = max(0.0, 1 - rest / entropy)
        least = min(scores, key=scores.__getitem__, default=())
        rows.append(
            {"measure": measure, "statistic": "cmi", "value": scores.get(least), "n": len(x)}
        )
        given.append(", ".join(least))
    return tidy(rows).assign(given=given)


def _entropy(pairs: np.ndarray, ones: np.ndarray) -> float:
    """The entropy of a bit given its cell, times the number of pairs."""
    return float(
        (xlogy(pairs, pairs) - xlogy(ones, ones) - xlogy(pairs - ones, pairs - ones)).sum()
    )
