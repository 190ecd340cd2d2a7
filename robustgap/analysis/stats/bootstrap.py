"""95% intervals from resampling whole clusters of rows."""

import numpy as np
from scipy.special import ndtr, stdtrit

from robustgap.config.analysis import AnalysisSettings

MIN_CLUSTERS = 5
_TAIL = 0.025


def draws(clusters: int, settings: AnalysisSettings) -> np.ndarray:
    """How often each cluster (row) is drawn in each resample (column)."""
    if not clusters:
        return np.zeros((0, settings.bootstrap), np.int32)
    generator = np.random.default_rng(settings.analysis_seed)
    counts = generator.multinomial(clusters, np.full(clusters, 1 / clusters), settings.bootstrap)
    return np.ascontiguousarray(counts.T, dtype=np.int32)


def interval(value: float, samples: np.ndarray, clusters: int, trials: int) -> tuple[float, float]:
    """The interval for a statistic in [-1, 1] that averages at least `trials` independent parts."""
    samples = samples[~np.isnan(samples)]
    if clusters < MIN_CLUSTERS or not len(samples) or np.isnan(value):
        return np.nan, np.nan
    if np.ptp(samples) < 1e-12:
        # When all parts agree, so do all resamples, which is not certainty. Take the exact
        # binomial bound on the share of parts that would differ, and let those be anything.
        share = 1 - _TAIL ** (1 / trials)
        return value - share * (1 + value), value + share * (1 - value)
    # Plain percentiles are too close for few clusters; these are Hesterberg's expanded ones.
    tail = ndtr(np.sqrt(clusters / (clusters - 1)) * stdtrit(clusters - 1, _TAIL))
    low, high = np.quantile(samples, [tail, 1 - tail])
    return float(low), float(high)
