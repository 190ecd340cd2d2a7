"""Any report: a list of sections, written as one HTML page, table files and figure files."""

from robustgap.analysis.page.sections import Column, Explorer, Figure, Section, Table
from robustgap.analysis.page.writing import write_sections

__all__ = ["Column", "Explorer", "Figure", "Section", "Table", "write_sections"]
