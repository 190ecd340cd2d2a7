"""The rows of a table as the statistics see them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from robustgap.config.analysis import AnalysisSettings
from robustgap.errors import Refusal


class Unsupported(Refusal):
    """An analysis that these data cannot support. A report prints the reason in its place."""


@dataclass(frozen=True)
class Models:
    """Rows of a table, ready for the statistics."""

    table: pd.DataFrame  # as given
    numbers: pd.DataFrame  # the targets, the measures and other known columns, as floats
    levels: pd.DataFrame  # the factors, seed and run_id, as text
    target: str
    measures: tuple[str, ...]
    factors: tuple[str, ...]
    settings: AnalysisSettings
    given: int  # how many rows the table had before `where`
    notes: tuple[str, ...]
    condition: str = ""  # what singles out these rows, beyond `where`

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.numbers[column].to_numpy()

    def has(self, column: str | None) -> bool:
        return column in self.numbers and bool(self.numbers[column].notna().any())

    @property
    def runs(self) -> np.ndarray:
        """Each row's training run, numbered from 0."""
        return pd.factorize(self.levels["run_id"], sort=True)[0]

    @property
    def varied(self) -> tuple[str, ...]:
        return tuple(factor for factor in self.factors if self.levels[factor].nunique() > 1)

    def rows(self, keep: np.ndarray) -> "Models":
        return replace(
            self, table=self.table[keep], numbers=self.numbers[keep], levels=self.levels[keep]
        )

    def about(self, target: str) -> "Models":
        """The models that have a value of `target`, to be analysed for it."""
        return replace(self, target=target).rows(~np.isnan(self[target]))

    def robust(self) -> "Models":
        baseline, threshold = self.settings.baseline, self.settings.robust_threshold
        if baseline is None or not self.has(baseline):
            raise Unsupported(
                f"Robust models cannot be told from the rest: there are no values of {baseline}. "
                "baseline= and robust_threshold= set the condition."
            )
        robust = self.rows(self[baseline] <= threshold)
        return replace(robust, condition=f"{baseline} <= {threshold:g}")
