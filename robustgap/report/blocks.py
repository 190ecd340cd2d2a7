"""The parts of a report. All their text is plain: each format escapes it for itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

DASH = "–"


def fixed(value: float, digits: int = 2) -> str:
    """A number as tables print it: a dash if it is missing, and never -0.00."""
    return DASH if pd.isna(value) else f"{value:z.{digits}f}"


@dataclass(frozen=True)
class Column:
    """A column of text, or of numbers if `digits` is given. The lists run in parallel."""

    title: str
    values: Sequence[Any]
    digits: int | None = None
    std: Sequence[float] | None = None  # printed after ±
    # An interval is printed in brackets. Beside a std it sets the cell in bold if it excludes 0.
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    n: Sequence[int] | None = None  # in the CSV file, and on the page under the pointer
    scale: tuple[float, float] | None = None  # the values that get no colour and full colour


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    caption: str
    columns: Sequence[Column]
    folded: str = ""  # if given, the page shows this line, and the table on a click


@dataclass(frozen=True)
class Figure:
    name: str  # of its files
    caption: str
    draw: Callable[[Any], None]  # fills an empty matplotlib figure
    size: tuple[float, float] = (6.5, 3.0)  # in inches


@dataclass(frozen=True)
class Explorer:
    """A scatter plot whose axes and colours the reader picks. It exists on the page only."""

    caption: str
    x: Mapping[str, Sequence[float]]
    y: Mapping[str, Sequence[float]]
    colors: Mapping[str, Sequence[str]]
    names: Sequence[str]  # of the points


Block = str | Table | Figure | Explorer  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
