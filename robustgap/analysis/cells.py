"""From the text in a spreadsheet's cells to typed columns, and back."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from robustgap.analysis.columns import text
from robustgap.errors import Refusal

MISSING = {"", "na", "n/a", "nan", "null", "#n/a", "<na>"}
# Among words these may be levels (aug=none). Among numbers they are gaps.
_NO_NUMBER = MISSING | {"none", "-", "--", "–", "—", "?", ".", "n.a.", "-nan", "\\n"}
_NO_NUMBER |= {"#div/0!", "#value!", "#num!", "#ref!", "#nv"}
_TRUTH = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.I | re.A)
_TYPED = str.maketrans({"−": "-", "∞": "inf"}) | str.maketrans(
    "０１２３４５６７８９．", "0123456789."
)
_GROUPING = " \u00a0\u202f\u2009'’"


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_GROUPING}]\d{{3}})+)"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?"
    return re.compile(rf"[+-]?({digits}|inf|infinity)", re.I | re.A)


_STYLES = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _bare(cell: str) -> str:
    return cell.translate(_TYPED).removesuffix("%").rstrip()


def is_number(cell: str) -> bool:
    return any(style.fullmatch(_bare(cell)) for style in _STYLES.values())


def is_gap(cell: str) -> bool:
    return cell.casefold() in _NO_NUMBER


def typed(columns: dict[str, list[str]], lines: Sequence[int], delimiter: str) -> pd.DataFrame:
    """Columns of numbers, truth values or text. `lines` are the rows' places in the file."""
    numeric = {
        name: marks
        for name, cells in columns.items()
        if name.casefold() != "run_id" and (marks := _decimal_marks(cells))
    }
    certain = {mark for marks in numeric.values() if len(marks) == 1 for mark in marks}
    result = {}
    for name, cells in columns.items():
        if name not in numeric:
            result[name] = _words(cells, keep=name.casefold() == "run_id")
            continue
        marks = numeric[name]
        if len(marks) > 1 and len(certain) == 1:
            marks = certain
        elif len(marks) > 1:
            _refuse_ambiguous(name, cells, lines, "," if delimiter == "," else ",.")
            marks = {"."}
        result[name] = _numbers(name, cells, lines, *marks)
    return pd.DataFrame(result)


def _decimal_marks(cells: list[str]) -> set[str]:
    """The decimal marks with which every cell is a number or a gap."""
    filled = {_bare(cell) for cell in cells if not is_gap(cell)}
    if not filled and any(cell.casefold() not in MISSING for cell in cells):
        return set()
    return {mark for mark, style in _STYLES.items() if all(map(style.fullmatch, filled))}


def _refuse_ambiguous(name: str, cells: list[str], lines: Sequence[int], marks: str) -> None:
    for line, cell in zip(lines, cells, strict=True):
        if not is_gap(cell) and any(mark in cell for mark in marks):
            raise Refusal(
                f"'{cell}' (line {line}, column '{name}') may hold a decimal mark or a thousands "
                "separator. Save the table with decimal points and no thousands separators."
            )


def _numbers(name: str, cells: list[str], lines: Sequence[int], mark: str) -> np.ndarray:
    filled = [(line, cell) for line, cell in zip(lines, cells, strict=True) if not is_gap(cell)]
    percent = [(line, cell) for line, cell in filled if cell.endswith("%")]
    if 0 < len(percent) < len(filled):
        raise Refusal(
            f"'{percent[0][1]}' (line {percent[0][0]}, column '{name}') has a percent sign and "
            "other cells have none. Give the whole column in one unit."
        )
    plain = str.maketrans(mark, ".", _GROUPING + ",.".replace(mark, ""))
    digits = ["nan" if is_gap(cell) else _bare(cell).translate(plain) for cell in cells]
    try:
        return np.array([int(cell) for cell in digits], dtype=np.int64)
    except (ValueError, OverflowError):
        return np.array([float(cell) for cell in digits])


def _words(cells: list[str], keep: bool) -> pd.Series:
    missing = {""} if keep else MISSING
    folded = [cell.casefold() for cell in cells]
    if not keep and set(folded) <= _TRUTH.keys() | missing:
        return pd.Series([_TRUTH.get(cell) for cell in folded])
    return pd.Series([None if cell.casefold() in missing else unescape(cell) for cell in cells])


def escape(cell: str) -> str:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN.fullmatch(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """CSV that is safe to open in a spreadsheet, with numbers at full precision."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows([escape(text(cell)) for cell in row] for row in rows)
    return buffer.getvalue()


def frame_text(frame: pd.DataFrame) -> str:
    return csv_text([frame.columns, *frame.itertuples(index=False)])
