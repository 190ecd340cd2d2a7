"""Format a table as CSV and Markdown, with the same rounding as on the HTML page."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pandas as pd

from robustgap.report.blocks import DASH, Column, Table, fixed
from robustgap.results.csv_writer import csv_text


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    bold: bool = False
    hint: str = ""
    shade: float = 0.0  # from -1 to 1


def cells(table: Table) -> list[list[Cell]]:
    rows = range(len(table.columns[0].values))
    return [[_cell(column, row) for column in table.columns] for row in rows]


def _cell(column: Column, row: int) -> Cell:
    value, digits = column.values[row], column.digits
    if digits is None:
        return Cell(" ".join(str(value).split()))
    if pd.isna(value):
        return Cell(DASH)
    text, hints, bold, shade = fixed(value, digits), [], False, 0.0
    if column.std is not None and not pd.isna(column.std[row]):
        text += f" ± {fixed(column.std[row], digits)}"
    if column.low is not None and column.high is not None and not pd.isna(column.low[row]):
        low, high = column.low[row], column.high[row]
        interval = f"[{fixed(low, digits)}, {fixed(high, digits)}]"
        if column.std is None:
            text += f" {interval}"
        else:
            hints.append(f"95% interval {interval}")
            bold = low > 0 or high < 0
    if column.bold is not None:
        bold = column.bold[row]
    if column.n is not None:
        hints.append(f"n = {column.n[row]}")
    if column.scale is not None:
        blank, full = column.scale
        shade = max(-1, min(1, (value - blank) / (full - blank)))
    return Cell(text, float(value), bold, "; ".join(hints), shade)


def as_csv(table: Table) -> str:
    """The std, the interval and n get their own columns. A missing number is an empty cell."""
    columns = []
    for column in table.columns:
        if column.digits is None:
            columns.append([column.title, *column.values])
            continue
        parts = {"": column.values, " std": column.std, " low": column.low, " high": column.high}
        for suffix, values in parts.items():
            if values is not None:
                numbers = ["" if pd.isna(v) else fixed(v, column.digits) for v in values]
                columns.append([column.title + suffix, *numbers])
        if column.n is not None:
            columns.append([f"{column.title} n", *column.n])
    return csv_text(zip(*columns, strict=True))


def _markdown(text: str) -> str:
    # Underscores inside a word, and brackets that form no link, are safe and stay unescaped.
    special = r"[\\`*<>|&$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])"
    return re.sub(special, lambda match: "\\" + match[0], " ".join(text.split()))


def as_markdown(table: Table) -> str:
    rows = [
        [_markdown(column.title) for column in table.columns],
        [":--" if column.digits is None else "--:" for column in table.columns],
        *(
            [f"**{_markdown(cell.text)}**" if cell.bold else _markdown(cell.text) for cell in row]
            for row in cells(table)
        ),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_markdown(table.caption)}\n"


def as_text(blocks: Iterable[str | Table], most: int) -> Iterator[str]:
    """Lines for a terminal. A table has its caption's first sentence, and at most `most` rows."""
    for block in blocks:
        if isinstance(block, str):
            yield block
            continue
        yield block.caption.partition(". ")[0] + ":"
        rows = [[column.title for column in block.columns]]
        rows += ([cell.text for cell in row] for row in cells(block)[:most])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        for name, *values in rows:
            yield "  ".join(["", name.ljust(first), *map(str.rjust, values, others)])


def for_terminal(lines: Iterable[str]) -> str:
    # A column's name must not reach the terminal as an escape sequence.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
