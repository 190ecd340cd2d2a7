"""Statistics and reports on a table of models. Nothing here imports torch."""

from robustgap.analysis.reading import read_table
from robustgap.analysis.report import write_report

__all__ = ["read_table", "write_report"]
