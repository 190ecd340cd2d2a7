"""What to analyse, and how. conf/analysis.yaml holds the same keys with the same defaults."""

import math
from dataclasses import dataclass
from functools import partial

from robustgap.config import checks
from robustgap.errors import Refusal


@dataclass(frozen=True)
class AnalysisSettings:
    target: str = "gap"
    factors: tuple[str, ...] | None = None
    where: str | None = None
    tau: str = "b"
    test_size: int | None = None
    target_unit: str | None = None

    second_target: str | None = "test_robust_acc"
    baseline: str | None = "average_ce_pgd"
    robust_threshold: float = 1.5
    sharpness_threshold: float = 2.0
    control: str | None = "train_robust_error"

    bootstrap: int = 1000
    folds: int = 5
    max_selected: int = 4
    analysis_seed: int = 0

    scatter: tuple[str, ...] | None = None
    color_by: str | None = None

    def __post_init__(self) -> None:
        tidy = partial(object.__setattr__, self)
        self._text("target")
        for key in ("where", "second_target", "baseline", "control", "color_by"):
            if getattr(self, key) is not None:
                self._text(key)
        for key in ("factors", "scatter"):
            if getattr(self, key) is not None:
                tidy(key, column_names(key, getattr(self, key)))
        tidy("tau", checks.choice("tau", self.tau, ("a", "b")))
        if (unit := self.target_unit) is not None:
            tidy("target_unit", checks.choice("target_unit", unit, ("fraction", "percent")))
        tidy("test_size", checks.optional_whole("test_size", self.test_size))
        for key, least in ("bootstrap", 0), ("folds", 2), ("max_selected", 1), ("analysis_seed", 0):
            tidy(key, checks.whole(key, getattr(self, key), least=least))
        if 0 < self.bootstrap < 100:
            raise Refusal(
                f"bootstrap={self.bootstrap} is too few resamples for a 95% interval. "
                "Give 100 or more, or 0 for no intervals."
            )
        for key in ("robust_threshold", "sharpness_threshold"):
            if not _is_number(getattr(self, key)):
                raise Refusal(f"{key}={getattr(self, key)} is not a finite number. Give one.")

    def _text(self, key: str) -> None:
        value = getattr(self, key)
        if not isinstance(value, str) or not value.strip():
            raise Refusal(f"{key}={value!r} is not usable. Give it as text: {key}='\"...\"'.")


def column_names(key: str, value: object) -> tuple[str, ...]:
    """One name or a list of them, as a tuple with no repeats."""
    if isinstance(value, str):
        return (value,)
    try:
        return tuple(dict.fromkeys(str(name) for name in value))  # type: ignore[attr-defined]
    except TypeError:
        raise Refusal(f"{key}={value} is not a list of columns. Write '{key}=[a,b]'.") from None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
