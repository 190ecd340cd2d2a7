"""Timing a study's last stage, which is a large share of a small study."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robustgap.config.measuring import ERRORS
from robustgap.config.plan import Plan
from robustgap.config.runtime import Runtime

MODELS = 64  # beyond these, a report is a negligible share


def time_report(runtime: Runtime, device: object, plan: Plan, scratch: Path) -> Iterator[float]:
    began = time.perf_counter()
    import pandas as pd

    from robustgap.analysis import write_report

    table = pd.DataFrame([cell.levels for cell in plan.cells[:MODELS]])
    measures = [name for name in plan.tasks[0].measuring.measures if name != ERRORS]
    columns = [*measures, "gap", "train_robust_error", "test_robust_error"]
    table[columns] = np.random.default_rng(0).random((len(table), len(columns)))
    write_report(table, scratch / "report", measures=measures)
    yield time.perf_counter() - began
