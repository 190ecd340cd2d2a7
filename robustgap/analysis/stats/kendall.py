"""Kendall's tau for many groups or many resamples at once, in O(n log n).

scipy computes one tau per call, and a report needs a few hundred thousand taus.
"""

import numpy as np


def ranks(values: np.ndarray) -> np.ndarray:
    """Dense ranks from 0. Infinite values rank first or last."""
    return np.unique(values, return_inverse=True)[1]


def _joint_ranks(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ranks(first * (second.max(initial=0) + 1) + second)


def _prefix_sums(weights: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(weights) + 1, weights.shape[1]), weights.dtype)
    if weights.shape[1] < 100:
        np.cumsum(weights, axis=0, dtype=weights.dtype, out=sums[1:])
    else:  # cumsum walks down one column at a time, which is ten times slower on wide arrays
        for before, row, after in zip(sums, weights, sums[1:], strict=False):
            np.add(before, row, after)
    return sums


def below(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row and each column of `weights`, the total weight of the rows with a lower x."""
    order = np.argsort(x, kind="stable")
    return _prefix_sums(weights[order])[np.searchsorted(x[order], x)]


def below_both(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, group: np.ndarray | int = 0
) -> np.ndarray:
    """Like `below`, but for the rows in the same group that have a lower x and a lower y."""
    result = np.zeros_like(weights)
    bits = int(y.max(initial=0)).bit_length()
    # Sort ties in x by descending y, so that they are never counted as lower in both.
    order = np.argsort(((group * (x.max(initial=0) + 1) + x) << bits) - y)
    y = (group << bits) + y
    # Radix pass: for each bit of y, rows with the same higher bits form a block, sorted by x.
    # Within a block, a row whose bit is 1 is above all earlier rows whose bit is 0.
    for bit in reversed(range(bits)):
        key = y[order] >> bit
        block, high = key >> 1, key & 1 == 1
        sums = _prefix_sums(weights[order[~high]])
        start = np.searchsorted(block[~high], block[high])
        result[order[high]] += sums[np.cumsum(~high)[high]] - sums[start]
        order = order[np.argsort(key, kind="stable")]
    return result


def _tau(
    concordant: np.ndarray, pairs: np.ndarray, tied: list[np.ndarray], variant: str
) -> np.ndarray:
    """Tau from counts of pairs; `tied` counts the pairs tied in x, in y and in both."""
    untied_x, untied_y = pairs - tied[0], pairs - tied[1]
    discordant = untied_x - tied[1] + tied[2] - concordant
    scale = np.sqrt(untied_x * untied_y) if variant == "b" else pairs
    return (concordant - discordant) / np.where((untied_x > 0) & (untied_y > 0), scale, np.nan)


def grouped_tau(x: np.ndarray, y: np.ndarray, group: np.ndarray, variant: str) -> np.ndarray:
    """Tau within each group 0, 1, ...; NaN where it is undefined. NaN rows are dropped."""
    groups = group.max(initial=-1) + 1
    keep = ~(np.isnan(x) | np.isnan(y))
    group = group[keep]
    x, y = _joint_ranks(group, ranks(x[keep])), _joint_ranks(group, ranks(y[keep]))

    def tied(key: np.ndarray) -> np.ndarray:
        return np.bincount(group, (np.bincount(key)[key] - 1) / 2, groups)

    def from_zero(key: np.ndarray) -> np.ndarray:
        lowest = np.full(groups, len(key))
        np.minimum.at(lowest, group, key)
        return key - lowest[group]

    lower = below_both(from_zero(x), from_zero(y), np.ones((len(x), 1)), group)
    concordant = np.bincount(group, lower[:, 0], groups)
    return _tau(concordant, tied(group), [tied(x), tied(y), tied(_joint_ranks(x, y))], variant)


def column_taus(x: np.ndarray, y: np.ndarray, group: np.ndarray, variant: str) -> np.ndarray:
    """`grouped_tau` for each column of x. The result has one row per column."""
    columns, groups = x.shape[1], group.max(initial=-1) + 1
    group = (groups * np.arange(columns)[:, None] + group).ravel()
    return grouped_tau(x.T.ravel(), np.tile(y, columns), group, variant).reshape(columns, groups)


def weighted_tau(x: np.ndarray, y: np.ndarray, weights: np.ndarray, variant: str) -> np.ndarray:
    """Tau for each column of `weights`, which counts each row's draws. x and y must not be NaN."""
    x, y = ranks(x), ranks(y)
    drawn = weights.sum(axis=0)
    weights = weights.astype(np.min_scalar_type(drawn.max()))  # memory bandwidth is the limit

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", first, second, dtype=float)

    # A row and its own copy do not count as a pair, because such ties would shrink tau-a.
    copies = dot(weights, weights)

    def tied(key: np.ndarray) -> np.ndarray:
        if key.max(initial=-1) + 1 == len(key):
            return np.zeros_like(copies)
        order = np.argsort(key, kind="stable")
        edges = np.searchsorted(key[order], np.arange(key.max() + 2))
        sums = np.diff(_prefix_sums(weights[order])[edges], axis=0)
        return (dot(sums, sums) - copies) / 2

    pairs = (drawn.astype(float) ** 2 - copies) / 2
    concordant = dot(weights, below_both(x, y, weights))
    return _tau(concordant, pairs, [tied(x), tied(y), tied(_joint_ranks(x, y))], variant)


def tau(x: np.ndarray, y: np.ndarray, variant: str) -> float:
    return float(grouped_tau(x, y, np.zeros(len(x), int), variant)[0]) if len(x) else np.nan
