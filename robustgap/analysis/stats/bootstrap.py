"""95% intervals from resampling whole clusters of rows."""

import numpy as np
from scipy.special import ndtr, stdtrit

from robustgap.config import AnalysisSettings

MIN_CLUSTERS = 5
MIN_CLUSTERS_OF_GROUPS = 3  # each holds several runs
_TAIL = 0.025


def draws(clusters: int, settings: AnalysisSettings) -> np.ndarray:
    """How often each cluster (row) is drawn in each resample (column)."""
    if not clusters:
        return np.zeros((0, settings.bootstrap), np.int32)
    generator = np.random.default_rng(settings.analysis_seed)
    counts = generator.multinomial(clusters, np.full(clusters, 1 / clusters), settings.bootstrap)
    return np.ascontiguousarray(counts.T, dtype=np.int32)


def percentile_interval(value: float, samples: np.ndarray, clusters: int) -> tuple[float, float]:
    """For a tau over all rows, from its resampled values."""
    samples = samples[~np.isnan(samples)]
    if clusters < MIN_CLUSTERS or not len(samples) or np.isnan(value):
        return np.nan, np.nan
    if np.ptp(samples) < 1e-12:
        return _unanimous(value, clusters // 2)  # the number of independent pairs
    # Plain percentiles are too close for few clusters; these are Hesterberg's expanded ones.
    tail = ndtr(-_critical(clusters))
    low, high = np.quantile(samples, [tail, 1 - tail])
    return float(low), float(high)


def score_interval(value: float, samples: np.ndarray, clusters: int) -> tuple[float, float]:
    """For a mean of taus: Wilson's interval on [-1, 1], with the resamples' variance.

    A group of two models has tau -1 or 1, so the mean is a proportion, and percentiles of a
    proportion near its bound cover too rarely. Far from the bounds this is value ± t errors.
    """
    if clusters < MIN_CLUSTERS_OF_GROUPS or not len(samples):
        return np.nan, np.nan
    if np.ptp(samples) < 1e-12:
        return _unanimous(value, clusters)
    k = _critical(clusters) ** 2 * samples.var() / (1 - value**2)
    reach = np.sqrt(k * (1 + k - value**2))
    return (value - reach) / (1 + k), (value + reach) / (1 + k)


def _critical(clusters: int) -> float:
    """Student's t, times the factor by which resampling understates a standard error."""
    return stdtrit(clusters - 1, 1 - _TAIL) * np.sqrt(clusters / (clusters - 1))


def _unanimous(value: float, trials: int) -> tuple[float, float]:
    """When all trials agree, so do all resamples, which is not certainty.

    Take the exact binomial bound on the share that would differ, and let those be anything.
    """
    share = 1 - _TAIL ** (1 / trials)
    return value - share * (1 + value), value + share * (1 - value)
