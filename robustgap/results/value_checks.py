"""Check a table's values against the role and unit of their columns, wherever it came from."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from robustgap.errors import Refusal
from robustgap.formatting import join_words
from robustgap.results.columns import levels, text
from robustgap.results.row_filter import parse_number
from robustgap.results.table_schema import Schema

RANGES = {
    "percent": (0, 100, "a percentage, from 0 to 100"),
    "points": (-100, 100, "a difference of two percentages"),
    "fraction": (0, 1, "a fraction, from 0 to 1"),
    "count": (0, 1e18, "a count"),
}
# Each column is the second minus the third. None stands for 100%.
DIFFERENCES = (
    ("test_robust_acc", None, "test_robust_error"),
    ("gap", "test_robust_error", "train_robust_error"),
    ("clean_gap", "test_error", "train_error"),
    ("gap_autoattack", "test_autoattack_error", "train_autoattack_error"),
    ("gap_audit", "train_audit_acc", "test_audit_acc"),
)


def checked_numbers(cells: pd.Series, unit: str | None) -> np.ndarray:
    """A column as floats. A cell that is no number, or is outside its unit's range, is refused."""
    if not pd.api.types.is_numeric_dtype(cells):
        words = cells.map(text).str.strip()
        cells = pd.to_numeric(words, errors="coerce")
        if len(bad := words[cells.isna() & (words != "")]):
            row = bad.str.contains(r"\d").idxmin()  # a word is a likelier cause than a format
            raise Refusal(
                f"Column '{cells.name}' must hold numbers in one format, but data row {row} has "
                f"{bad[row]!r}. Correct or empty that cell, or choose other columns."
            )
        cells = words.replace("", "nan").map(float)  # `to_numeric` may change the last digit
    numbers = cells.to_numpy(dtype=float, na_value=np.nan)
    if unit in RANGES:
        low, high, what = RANGES[unit]
        if (outside := (numbers < low - 1e-4) | (numbers > high + 1e-4)).any():
            raise Refusal(
                f"Column '{cells.name}' must hold {what}, but data row {cells.index[outside][0]} "
                f"has {numbers[outside][0]:g}. Correct or empty that cell, or rename the column if "
                "it holds something else."
            )
    return numbers


def check_difference(parts: Sequence[str], schema: Schema) -> None:
    """The two columns of a target such as `a-b` must be on one scale."""
    units = {schema[name].unit: name for name in parts}
    if "fraction" in units and (other := units.get("percent") or units.get("points")):
        raise Refusal(
            f"The target cannot be computed, because '{units['fraction']}' is in fractions and "
            f"'{other}' is in percent. Give both in one unit. If both are in percent already, "
            "say so with target_unit=percent."
        )


def check_errors(numbers: pd.DataFrame, schema: Schema, subtracted: Sequence[str]) -> Iterator[str]:
    """Check the errors against each other. A column that never agrees only gets a note."""
    for name, first, second in DIFFERENCES:
        if not {name, first or name, second} <= set(numbers):
            continue
        point = 0.01 if {schema[n].unit for n in (first or second, second)} == {"fraction"} else 1
        expected = (numbers[first] if first else 100 * point) - numbers[second]
        distance = (numbers[name] - expected).abs().dropna() / point
        if (wrong := distance > 1.5).any():  # rounding to whole points moves it by 1.5 at most
            row = wrong.idxmax()
            mismatch = (
                f"In data row {row}, {name} is {numbers[name][row]:g}, but {first or '100%'} minus "
                f"{second} is {expected[row]:g}."
            )
            is_ours = schema[name].unit is not None
            if (distance < 0.16).mean() >= 1 / 3 or (is_ours and {first, second} & {*subtracted}):
                raise Refusal(f"{mismatch} Correct the wrong cells, and use one unit in all rows.")
            if is_ours:
                yield f"{mismatch} Check that these columns hold what their names say."


def check_conditions(frame: pd.DataFrame, schema: Schema, factors: Sequence[str]) -> None:
    """Rows that were measured in different ways are pooled only if that is a factor."""
    conditions = [name for name in schema if schema[name].condition]
    for name in sorted(conditions, key=lambda name: schema[name].unit != "radius"):
        cells, is_radius = levels(frame[name]), schema[name].unit == "radius"
        if is_radius:
            cells = cells.map({cell: _radius(name, cell) for cell in cells.unique()})
        # A description of the attack, for example, changes with the factor eps.
        causes = [f for f in conditions if f in factors]
        causes = [f for f in causes if schema[f].unit == "radius"] if is_radius else causes
        groups = [levels(frame[cause]) for cause in causes] or np.zeros(len(frame))
        if (cells.mask(cells == "").groupby(groups).nunique() > 1).any():
            raise Refusal(
                f"The models were evaluated at different {name} "
                f"({join_words(sorted(set(cells) - {''}), 4)}), so they cannot be pooled. Add "
                f"{name} to factors=, or keep one value with where=."
            )


def _radius(name: str, cell: str) -> str:
    if (value := parse_number(cell)) is None:
        return cell
    if not 0 <= value < np.inf:
        raise Refusal(f"Column '{name}' must hold the size of an attack, but it has {cell}.")
    return f"{value:.6g}"  # a spreadsheet may have dropped the last digits


def check_duplicates(keys: pd.DataFrame, factors: Sequence[str], has_ids: bool) -> None:
    """`keys` holds the factors, the seed and the run_id, as text."""
    design = list(dict.fromkeys([*factors, "seed"]))
    repeated = keys[keys.duplicated(design, keep=False)]
    if not factors or repeated.empty:
        return
    first = repeated.iloc[0]
    same = repeated[(repeated[design] == first[design]).all(axis=1)]
    rows = [f"{row} ({run})" if has_ids else str(row) for row, run in same.run_id.items()]
    shared = ", ".join(f"{key}={first[key]}" for key in design if first[key])
    raise Refusal(
        f"Data rows {join_words(rows, 4)} have the same factors and seed ({shared}). Add the "
        "column in which they differ to factors=, or remove the duplicates."
    )
