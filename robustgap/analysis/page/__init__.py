"""Any report: a list of sections, written as one HTML page, table files and figure files."""

from robustgap.analysis.page.sections import Block, Column, Explorer, Figure, Section, Table, fixed
from robustgap.analysis.page.writing import write_sections

__all__ = ["Block", "Column", "Explorer", "Figure", "Section", "Table", "fixed", "write_sections"]
