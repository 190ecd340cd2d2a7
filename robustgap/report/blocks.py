"""The building blocks of a report. Their text is plain, and each output format escapes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from robustgap.results.columns import label

DASH = "–"

Rendered = tuple[dict[str, bytes], set[str]]  # a figure's files by suffix, and the letters it lacks


def fixed(value: float, digits: int = 2) -> str:
    """Format a number for a table. A missing value becomes a dash, and -0.00 becomes 0.00."""
    return DASH if pd.isna(value) else f"{value:z.{digits}f}"


def with_interval(row: pd.Series | Mapping[str, float], digits: int = 2) -> str:
    interval = f" [{fixed(row['ci_low'], digits)}, {fixed(row['ci_high'], digits)}]"
    return fixed(row["value"], digits) + ("" if pd.isna(row["ci_low"]) else interval)


def excludes_zero(estimates: pd.DataFrame | pd.Series) -> pd.Series:
    return (estimates["ci_low"] > 0) | (estimates["ci_high"] < 0)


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
    bold: Sequence[bool] | None = None
    underlined: Sequence[bool] | None = None  # only in the table for a paper


@dataclass(frozen=True)
class Table:
    name: str  # the file name, without a suffix
    caption: str
    columns: Sequence[Column]
    folded: str = ""  # if given, the page shows only this line until the reader clicks it
    latex: str = ""  # the LaTeX file, if the table has a layout of its own


@dataclass(frozen=True)
class TableChoice:
    """The page shows one of these tables at a time. Each has its own files."""

    title: str
    tables: Mapping[str, Table]


@dataclass(frozen=True)
class Figure:
    name: str  # the file name, without a suffix
    caption: str
    draw: Callable[[Any], None]  # fills an empty matplotlib figure
    size: tuple[float, float]  # in inches
    rendered: Callable[[], Rendered] | None = None  # waits for the process that is drawing it


@dataclass(frozen=True)
class Explorer:
    """A scatter plot whose axes and colours the reader picks. It exists on the page only."""

    caption: str
    points: Mapping[str, Any]  # what explorer.js reads
    menus: Mapping[str, Iterable[str]]  # the options for x, y and color


@dataclass(frozen=True)
class RunCurves:
    """The curves of the run that the reader picks. They exist on the page only."""

    caption: str
    data: Mapping[str, Any]  # what run_curves.js reads
    runs: Sequence[str]  # the menu of runs
    columns: Sequence[str]  # the menu of the second chart


@dataclass(frozen=True)
class Photos:
    """Rows of data images, which keep their colours. They exist on the page only."""

    caption: str
    rows: Sequence[tuple[str, Mapping[str, str]]]  # a title, and PNG files in base64 by their names


# A string is a paragraph, and a dict is a list of terms with their explanations.
Block = str | Table | TableChoice | Figure | Explorer | RunCurves | Photos | dict[str, str]


def measure_column(frame: pd.DataFrame) -> Column:
    return Column("measure", [label(measure) for measure in frame.index])


def estimate_column(title: str, frame: pd.DataFrame) -> Column:
    low, high = list(frame["ci_low"]), list(frame["ci_high"])
    return Column(title, list(frame["value"]), 2, low=low, high=high, scale=(0, 1))


def mean_column(title: str, samples: Iterable[pd.Series], digits: int = 2) -> Column:
    """Each sample's mean and sample standard deviation."""
    mean, std, n = zip(*((one.mean(), one.std(), one.count()) for one in samples), strict=True)
    return Column(title, mean, digits, std, n=n)
