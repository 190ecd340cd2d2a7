"""Table columns that several chapters use. The frames are indexed by measure."""

import pandas as pd

from robustgap.analysis.columns import label
from robustgap.analysis.models import Models, Unsupported
from robustgap.analysis.page import Column, fixed
from robustgap.wording import many


def names(frame: pd.DataFrame) -> Column:
    return Column("measure", [label(measure) for measure in frame.index])


def estimates(title: str, frame: pd.DataFrame) -> Column:
    low, high = list(frame["ci_low"]), list(frame["ci_high"])
    return Column(title, list(frame["value"]), 2, low=low, high=high, scale=(0, 1))


def counts(title: str, values: pd.Series) -> Column:
    return Column(title, list(values), 0)


def with_interval(row: pd.Series) -> str:
    interval = f" [{fixed(row['ci_low'])}, {fixed(row['ci_high'])}]"
    return fixed(row["value"]) + ("" if pd.isna(row["ci_low"]) else interval)


def excludes_zero(frame: pd.DataFrame) -> pd.Series:
    return (frame["ci_low"] > 0) | (frame["ci_high"] < 0)


def require_values(frame: pd.DataFrame, what: str, models: Models) -> None:
    if frame["value"].isna().all():
        among = f" with {models.condition}" if models.condition else ""
        raise Unsupported(
            f"{what} cannot be computed from {many(len(models), 'model')}{among}: it needs "
            f"models that differ both in a measure and in {models.target}."
        )
