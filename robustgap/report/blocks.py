"""The building blocks of a report. Their text is plain, and each output format escapes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

DASH = "–"


def fixed(value: float, digits: int = 2) -> str:
    """Format a number for a table. A missing value becomes a dash, and -0.00 becomes 0.00."""
    return DASH if pd.isna(value) else f"{value:z.{digits}f}"


@dataclass(frozen=True)
class Column:
    """A column of text, or of numbers if `digits` is given. Each list has one entry per row."""

    title: str
    values: Sequence[Any]
    digits: int | None = None
    std: Sequence[float] | None = None  # printed after ±
    # The interval is printed in brackets. With a std, the cell is bold instead if it excludes 0.
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    n: Sequence[int] | None = None  # shown in the CSV file, and as a tooltip on the page
    scale: tuple[float, float] | None = None  # the values that get no colour and full colour


@dataclass(frozen=True)
class Table:
    name: str  # the file name, without a suffix
    caption: str
    columns: Sequence[Column]
    folded: str = ""  # if given, the page shows only this line until the reader clicks it
    pick: bool = False  # the page shows the rows of one value of the first column at a time


@dataclass(frozen=True)
class Figure:
    name: str  # the file name, without a suffix
    caption: str
    draw: Callable[[Any], None]  # fills an empty matplotlib figure
    size: tuple[float, float]  # in inches


@dataclass(frozen=True)
class Explorer:
    """A scatter plot whose axes and colours the reader picks. It exists on the page only."""

    caption: str
    x: Mapping[str, Sequence[float]]
    y: Mapping[str, Sequence[float]]
    colors: Mapping[str, Sequence[str]]
    settings: Mapping[str, Sequence[str]]  # the run id, the checkpoint and the factors
    tau: str  # the variant


@dataclass(frozen=True)
class Glossary:
    entries: Mapping[str, str]  # each term's explanation


Block = str | Table | Figure | Explorer | Glossary  # a string is a paragraph
Later = Callable[[], Iterable[Block]]  # is called after all other blocks have been computed
Sections = Mapping[str, Iterable[Block | Later]]  # by title
