"""Statistics and reports on a table of models. Nothing here imports torch."""

from robustgap.analysis.api import (
    cmi,
    forward_selection,
    kendall_tau,
    partial_tau,
    pi,
    psi,
    regressions,
    sign_error,
    total_tau,
)
from robustgap.analysis.reading import read_table
from robustgap.analysis.report import write_report

__all__ = [
    "cmi",
    "forward_selection",
    "kendall_tau",
    "partial_tau",
    "pi",
    "psi",
    "read_table",
    "regressions",
    "sign_error",
    "total_tau",
    "write_report",
]
