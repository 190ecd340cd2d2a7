"""Kendall's tau in each resample of the runs. Sums are of integers, so BLAS gives them exactly."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg.blas import strmm
from scipy.sparse import csr_array

from robustgap.analysis.stats.kendall import below_both, joint_ranks, ranks, tau_of_counts

EXACT_RUNS = 1000  # with more runs, the first-order term gives the same intervals to within 0.001
DENSE_ROWS = 2000  # up to here, comparing all pairs is faster than sorting


class Resamples:
    """Rows with a target `y`. `draws` counts how often each run is drawn in each resample."""

    def __init__(self, y: np.ndarray, runs: np.ndarray, draws: np.ndarray, variant: str) -> None:
        used, self.runs = np.unique(runs, return_inverse=True)
        self.y, self.draws, self.variant = ranks(y), draws[used], variant
        self.weights, self.is_exact = self.draws.astype(float), len(used) <= EXACT_RUNS
        self.pairs, self.tied_y = self._tied(np.zeros_like(self.y)), self._tied(self.y)

    def tau(self, x: np.ndarray) -> np.ndarray:
        """One value for each resample. Rows where x is NaN are left out."""
        if not (keep := ~np.isnan(x)).all():
            return Resamples(self.y[keep], self.runs[keep], self.draws, self.variant).tau(x[keep])
        x = ranks(x)
        tied = [self._tied(x), self.tied_y, self._tied(joint_ranks(x, self.y))]
        return tau_of_counts(self._concordant(x), self.pairs, tied, self.variant).clip(-1, 1)

    def _tied(self, key: np.ndarray) -> np.ndarray:
        others = np.bincount(key)[key] - 1
        if not others.any():
            return np.zeros(self.draws.shape[1])
        if not self.is_exact:
            return self._first_order(others)
        group, runs = ranks(key[others > 0]), self.runs[others > 0]
        shape = group.max() + 1, len(self.draws)
        sums = csr_array((np.ones(len(runs)), (group, runs)), shape) @ self.weights
        # A row and its own copy do not count as a pair, because such ties would shrink tau-a.
        copies = np.bincount(runs, minlength=len(self.draws)) @ self._squares
        return (_dot(sums, sums) - copies) / 2

    def _concordant(self, x: np.ndarray) -> np.ndarray:
        y, runs = self.y, self.runs
        if not self.is_exact:
            ones = np.ones((len(x), 1))
            lower, higher = below_both(x, y, ones), below_both(x.max() - x, y.max() - y, ones)
            return self._first_order((lower + higher)[:, 0])
        if not 0 < np.bincount(runs).max(initial=0) * len(self.draws) <= DENSE_ROWS:
            weights = self.draws[runs].astype(np.int32)
            return _dot(weights, below_both(x, y, weights))
        # An empty slot has the highest x and the lowest y, so it is concordant with nothing.
        x, y = self._by_run(x, len(x)), self._by_run(y, -1)
        both = (x[:, None, :, None] > x[:, None]) & (y[:, None, :, None] > y[:, None])
        counts = both.sum(axis=(0, 1), dtype=np.min_scalar_type(2 * len(x) ** 2))
        between = (counts + counts.T).astype(np.float32)
        np.fill_diagonal(between, counts.diagonal())
        # So few rows have fewer than 2**24 pairs, which float32 counts exactly.
        lower = strmm(1, between.T, self._singles.T, side=1).T
        return np.einsum("ij,ij->j", self._singles, lower).astype(float)

    def _first_order(self, partners: np.ndarray) -> np.ndarray:
        """The number of pairs of some kind, from the number of such pairs that each row is in."""
        return np.bincount(self.runs, partners) @ self.weights - partners.sum() / 2

    def _by_run(self, values: np.ndarray, fill: int) -> np.ndarray:
        """One column for each run."""
        table = np.full((self._slots.max() + 1, len(self.draws)), fill, np.int16)
        table[self._slots, self.runs] = values
        return table

    @cached_property
    def _slots(self) -> np.ndarray:
        """Each row's position among the rows of its run."""
        return pd.Series(self.runs).groupby(self.runs).cumcount().to_numpy()

    @cached_property
    def _squares(self) -> np.ndarray:
        return self.weights**2

    @cached_property
    def _singles(self) -> np.ndarray:
        return self.draws.astype(np.float32)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", first, second, dtype=float)
