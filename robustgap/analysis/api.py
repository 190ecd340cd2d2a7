"""The statistics as functions of a DataFrame.

Each takes the measure columns (default: the other numeric ones) and, as keywords, any field of
`AnalysisSettings`: `psi(table, ["path_norm"], target="gap", factors=["lr", "depth"])`.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from robustgap.analysis.models import Models
from robustgap.analysis.selection import select
from robustgap.analysis.stats import correlation, information, kendall, regression, signs
from robustgap.config.analysis import AnalysisSettings
from robustgap.errors import Refusal, suggest

Measures = Sequence[str] | None


def _models(table: pd.DataFrame, measures: Measures, settings: dict[str, Any]) -> Models:
    known = [field.name for field in fields(AnalysisSettings)]
    for key in sorted(settings.keys() - set(known)):
        raise Refusal(f"There is no setting '{key}'. {suggest(key, known)}")
    models = select(table, AnalysisSettings(**settings), measures)
    return models.about(models.target)


def kendall_tau(x: ArrayLike, y: ArrayLike, tau: str = "b") -> float:
    """Kendall's tau-a or tau-b without the NaN rows; NaN if either side is constant."""
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    if x.ndim != 1 or x.shape != y.shape:
        raise Refusal(f"Give two sequences of one length, not shapes {x.shape} and {y.shape}.")
    return kendall.tau(x, y, AnalysisSettings(tau=tau).tau)


def total_tau(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """Tau over all models, with a 95% interval from resampling runs."""
    return correlation.total(_models(table, measures, settings))


def psi(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """For each factor, the mean tau within groups of models that differ in it alone."""
    return correlation.psi(_models(table, measures, settings))


def pi(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """For each factor, the mean tau within its levels."""
    return correlation.pi(_models(table, measures, settings))


def partial_tau(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """Kendall's partial tau given the `control` column."""
    return correlation.partial(_models(table, measures, settings))


def cmi(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """Jiang et al.'s normalised conditional mutual information."""
    return information.cmi(_models(table, measures, settings))


def sign_error(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """Dziugaite et al.'s robust sign-error: its mean, 90th percentile and maximum."""
    return signs.sign_error(_models(table, measures, settings))


def regressions(table: pd.DataFrame, measures: Measures = None, **settings: Any) -> pd.DataFrame:
    """Least squares `target ~ baseline + measure` among the robust models."""
    fits = regression.fits(regression.sample(_models(table, measures, settings)))
    return fits.drop(columns="errors")


def forward_selection(
    table: pd.DataFrame, measures: Measures = None, **settings: Any
) -> pd.DataFrame:
    """The best few measures among the robust models, with plain and nested cross-validation."""
    return regression.forward_selection(regression.sample(_models(table, measures, settings)))
