"""Kendall's tau for many groups at once, in O(n log n).

scipy computes one tau per call, and a report needs a few hundred thousand taus.
"""

import numpy as np

_AT_ONCE = 20_000  # values; more do not fit in the processor's cache


def ranks(values: np.ndarray) -> np.ndarray:
    """Dense ranks from 0. Infinite values rank first or last."""
    return np.unique(values, return_inverse=True)[1]


def joint_ranks(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ranks(first * (second.max(initial=0) + 1) + second)


def _prefix_sums(weights: np.ndarray) -> np.ndarray:
    return np.pad(np.cumsum(weights, axis=0, dtype=weights.dtype), [(1, 0), (0, 0)])


def below(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row and each column of `weights`, the total weight of the rows with a lower x."""
    order = np.argsort(x, kind="stable")
    return _prefix_sums(weights[order])[np.searchsorted(x[order], x)]


def below_both(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Like `below`, but for the rows that have a lower x and a lower y."""
    result = np.zeros_like(weights)
    bits = int(y.max(initial=0)).bit_length()
    # Sort ties in x by descending y, so that they are never counted as lower in both.
    order = np.argsort((x << bits) - y)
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


def tau_of_counts(
    net: np.ndarray, pairs: np.ndarray, tied_x: np.ndarray, tied_y: np.ndarray, variant: str
) -> np.ndarray:
    """Tau from counts of pairs. `net` is the concordant minus the discordant ones."""
    untied = (pairs - tied_x) * (pairs - tied_y)
    return net / np.where(untied > 0, np.sqrt(untied) if variant == "b" else pairs, np.nan)


def _concordant(x: np.ndarray, y: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
    """The sums of `below_both` by group, without weights. That makes it three times as fast."""
    bits, counts = int(y.max(initial=0)).bit_length(), np.zeros(groups)
    key = ((group << bits) + y)[np.argsort((x << bits) - y)]
    for bit in reversed(range(bits)):
        block, high = key >> bit + 1, key & 1 << bit > 0
        starts = np.flatnonzero(np.diff(block, prepend=-1))
        lows = np.cumsum(~high)
        before = (lows - ~high)[starts] * np.add.reduceat(high, starts, dtype=int)
        pairs = np.add.reduceat(lows * high, starts) - before
        counts += np.bincount(key[starts] >> bits, pairs, groups)
        key = np.concatenate([key.compress(~high), key.compress(high)])  # blocks stay in one piece
    return counts


def grouped_tau(x: np.ndarray, y: np.ndarray, group: np.ndarray, variant: str) -> np.ndarray:
    """Tau within each group 0, 1, ...; NaN where it is undefined. NaN rows are dropped.

    If x has one row for each of several measures, so has the result.
    """
    measures, groups = np.atleast_2d(x), group.max(initial=-1) + 1
    y = np.where(np.isnan(y), -1, ranks(y))
    taus = []
    for part in np.array_split(measures, min(len(measures), measures.size // _AT_ONCE) or 1):
        # Each measure gets groups of its own, so that one pass serves them all.
        keep = ~np.isnan(part) & (y >= 0)
        own = groups * np.arange(len(part))[:, None] + group
        ranked = np.array([ranks(row) for row in part], int).reshape(part.shape)
        columns = ranked[keep], np.broadcast_to(y, part.shape)[keep], own[keep]
        taus.append(_ranked_tau(*columns, groups * len(part), variant))
    return np.concatenate(taus).reshape(*x.shape[:-1], groups)


def _ranked_tau(
    x: np.ndarray, y: np.ndarray, group: np.ndarray, groups: int, variant: str
) -> np.ndarray:
    x, y = joint_ranks(group, x), joint_ranks(group, y)
    pairs, tied_x, tied_y, tied_both = (
        np.bincount(group, (np.bincount(key)[key] - 1) / 2, groups)
        for key in (group, x, y, joint_ranks(x, y))
    )
    lowest = np.full(groups, len(y))
    np.minimum.at(lowest, group, y)
    concordant = _concordant(x, y - lowest[group], group, groups)
    discordant = pairs - tied_x - tied_y + tied_both - concordant
    return tau_of_counts(concordant - discordant, pairs, tied_x, tied_y, variant)


def tau(x: np.ndarray, y: np.ndarray, variant: str) -> float:
    return float(grouped_tau(x, y, np.zeros(len(x), int), variant)[0]) if len(x) else np.nan
