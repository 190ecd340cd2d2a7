"""The rows of a table as the statistics see them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from robustgap.analysis import cells
from robustgap.analysis.columns import (
    BOOKKEEPING,
    ERRORS,
    FACTORS,
    UNNAMED,
    find,
    label,
    levels,
    require,
    text,
)
from robustgap.analysis.row_filter import filter_rows, parse_number
from robustgap.config import AnalysisSettings
from robustgap.config.analysis import ColumnNames
from robustgap.config.schema import parse
from robustgap.errors import Refusal
from robustgap.formatting import join_words, plural


class Unsupported(Refusal):
    """An analysis that these data cannot support. A report prints the reason in its place."""


@dataclass(frozen=True)
class ResultsTable:
    """Rows of a table, ready for the statistics."""

    table: pd.DataFrame  # as given
    numbers: pd.DataFrame  # the targets, the measures and other known columns, as floats
    levels: pd.DataFrame  # the factors, seed and run_id, as text
    target: str
    measures: tuple[str, ...]
    factors: tuple[str, ...]
    settings: AnalysisSettings
    given: int  # how many rows the table had before `where`
    notes: tuple[str, ...]
    condition: str = ""  # what singles out these rows, beyond `where`

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.numbers[column].to_numpy()

    def has(self, column: str | None) -> bool:
        return column in self.numbers and bool(self.numbers[column].notna().any())

    @property
    def runs(self) -> np.ndarray:
        """Each row's training run, numbered from 0."""
        return pd.factorize(self.levels["run_id"], sort=True)[0]

    @property
    def varied(self) -> tuple[str, ...]:
        return tuple(factor for factor in self.factors if self.levels[factor].nunique() > 1)

    def rows(self, keep: np.ndarray) -> "ResultsTable":
        return replace(
            self, table=self.table[keep], numbers=self.numbers[keep], levels=self.levels[keep]
        )

    def about(self, target: str) -> "ResultsTable":
        """The models that have a value of `target`, to be analysed for it."""
        return replace(self, target=target).rows(~np.isnan(self[target]))

    def robust(self) -> "ResultsTable":
        baseline, threshold = self.settings.baseline, self.settings.robust_threshold
        if baseline is None or not self.has(baseline):
            raise Unsupported(
                f"Robust models cannot be told from the rest: there are no values of {baseline}. "
                "baseline= and robust_threshold= set the condition."
            )
        robust = self.rows(self[baseline] <= threshold)
        return replace(robust, condition=f"{baseline} <= {threshold:g}")


def build_results_table(
    table: pd.DataFrame,
    settings: AnalysisSettings,
    measures: Sequence[str] | None = None,
    study_factors: Sequence[str] | None = None,
) -> ResultsTable:
    """Apply the settings to a table. Only a study's table may lack columns: it is unfinished."""
    measures = parse(ColumnNames | None, measures, "measures")
    table = _named(table, settings, measures)
    unfinished = study_factors is not None or table.empty
    if unfinished:
        expected = [*(study_factors or ()), *(measures or ())]
        absent = [name for name in dict.fromkeys([*expected, "gap"]) if name not in table]
        table = table.reindex(columns=[*table.columns, *absent])
    given, notes = len(table), []
    if settings.where and len(table):
        keep = filter_rows(table, settings.where)
        if not keep.any() and not unfinished:
            raise Refusal(f"No row passes where={settings.where!r}. Check its values, or widen it.")
        notes.append(f"where={settings.where} keeps {keep.sum():,} of {plural(len(table), 'row')}.")
        table = table[keep]

    factors = _factors(table, settings, study_factors)
    parts = _target_columns(settings.target, table) if len(table) else []
    if measures is None:
        chosen = _default_measures(table, {*factors, *parts})
    else:
        chosen = [require(name, table, "a measure") for name in measures]
    chosen = [name for name in chosen if [name] != parts]  # a target predicts itself
    for key in "second_target", "baseline", "control":
        if len(table) and getattr(settings, key) not in (None, getattr(AnalysisSettings, key)):
            require(getattr(settings, key), table, f"the {key}")
    if not chosen and not unfinished:
        raise Refusal("The table has no column of numbers left to rank. Name some in measures=.")

    optional = [settings.second_target, settings.baseline, settings.control, *ERRORS, "test_size"]
    names = dict.fromkeys([*parts, *chosen, *(name for name in optional if name in table)])
    numbers = pd.DataFrame({name: _floats(table[name]) for name in names}, index=table.index)
    target = parts[0] if len(parts) == 1 else settings.target
    if len(parts) != 1:
        numbers[target] = _difference(*(numbers[name] for name in parts)) if parts else np.nan
    if lacking := int(numbers[target].isna().sum()):
        notes.append(f"Left out for having no value of {target}: {plural(lacking, 'row')}.")

    _check_eps(table, factors)
    cell = _levels(table, factors)
    _check_cells(table, cell, factors)
    return ResultsTable(
        table, numbers, cell, target, tuple(chosen), factors, settings, given, tuple(notes)
    )


def _named(
    table: pd.DataFrame, settings: AnalysisSettings, measures: Sequence[str] | None
) -> pd.DataFrame:
    """The table with rows numbered from 1, and known columns spelt as they were asked for."""
    table = table.reset_index(drop="run_id" not in table.index.names or "run_id" in table)
    table = table.set_axis([str(name) for name in table.columns], axis=1)
    table.index += 1
    if table.columns.has_duplicates:
        twice = table.columns[table.columns.duplicated()][0]
        raise Refusal(f"Two columns are called '{twice}'. Rename or remove one.")
    asked = [settings.target, *(settings.factors or ()), *(measures or ())]
    asked += filter(None, [settings.second_target, settings.baseline, settings.control])
    spelling: dict[str, str] = {}
    for name in [*asked, *BOOKKEEPING, *FACTORS, *ERRORS]:
        found = find(name, table.columns) or find(label(name), table.columns)
        if found and name not in spelling.values():
            spelling.setdefault(found, name)
    return table.rename(columns=spelling)


def _factors(
    table: pd.DataFrame, settings: AnalysisSettings, study_factors: Sequence[str] | None
) -> tuple[str, ...]:
    columns = list(table.columns)
    if settings.factors is not None and len(table):
        return tuple(require(name, columns, "a factor") for name in settings.factors)
    if study_factors is not None:
        return tuple(study_factors)
    standard = [name for name in columns if name in FACTORS]
    if columns[:2] == ["run_id", "checkpoint"] and "seed" in columns:
        # One of our own tables, which keep their factors between these columns.
        factors = columns[2 : columns.index("seed")]
        if not {*ERRORS, "attack"} & set(factors):
            return tuple(dict.fromkeys(factors + standard))
    # In anyone's table a familiar name is a factor only if such names tell all rows apart.
    cell = _levels(table, standard)
    return () if cell.duplicated([*standard, "seed"]).any() else tuple(standard)


def _target_columns(target: str, table: pd.DataFrame) -> list[str]:
    """The target's column, or the two whose difference it is."""
    if found := find(target, table):
        return [found]
    for place in (place for place, letter in enumerate(target) if letter == "-"):
        first, second = find(target[:place], table), find(target[place + 1 :], table)
        if first and second:
            return [first, second]
    role = "set target= to a column, or to a difference such as a-b"
    return [require(name.strip(), table, role) for name in target.split("-", 1)]


def _difference(first: pd.Series, second: pd.Series) -> pd.Series:
    """Rounded just above the noise of subtraction, so that 0.3 - 0.1 ties with 0.4 - 0.2."""
    sizes = np.maximum(first.abs(), second.abs()).replace([0, np.inf], 1).fillna(1)
    digits = 13 - np.ceil(np.log10(sizes)).astype(int)
    rounded = map(round, (first - second).tolist(), digits.tolist())
    return pd.Series(list(rounded), index=first.index, dtype=float)


def _default_measures(table: pd.DataFrame, taken: set[str]) -> list[str]:
    def numeric(column: pd.Series) -> bool:
        if pd.api.types.is_numeric_dtype(column):
            return not pd.api.types.is_bool_dtype(column)
        # Numbers with a stray word count too, so that the word is named and not passed over.
        filled = [cell for cell in map(text, column) if not cells.is_gap(cell)]
        return 2 * sum(map(cells.is_number, filled)) > len(filled)

    taken = {*taken, *BOOKKEEPING, *ERRORS}
    free = [name for name in table if name not in taken and not name.startswith(UNNAMED)]
    return [name for name in free if numeric(table[name])]


def _floats(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float, na_value=np.nan)
    values, unreadable = [], []
    for row, cell in column.map(text).items():
        try:
            values.append(np.nan if cells.is_gap(cell) else float(cell))
        except ValueError:
            unreadable.append((cells.is_number(cell), row, cell))
    if unreadable:
        _, row, cell = min(unreadable)
        raise Refusal(
            f"Column '{column.name}' must hold numbers in one style, but data row {row} has "
            f"{cell!r}. Correct or empty that cell, or choose other columns."
        )
    return np.array(values, dtype=float)


def _levels(table: pd.DataFrame, factors: Sequence[str]) -> pd.DataFrame:
    known = table.reindex(columns=list(dict.fromkeys([*factors, "seed", "run_id"])))
    result = pd.DataFrame({name: levels(known[name]) for name in known}, index=table.index)
    # A row that names no run is a run of its own.
    result["run_id"] = [run or f"row {row}" for row, run in result["run_id"].items()]
    return result


def _check_eps(table: pd.DataFrame, factors: Sequence[str]) -> None:
    if "eps" not in table or "eps" in factors:
        return

    def rounded(cell: str) -> str:  # a spreadsheet may have dropped the last digits
        value = parse_number(cell)
        return cell if value is None else f"{value:.6g}"

    values = sorted({rounded(cell) for cell in levels(table["eps"]) if cell})
    if len(values) > 1:
        raise Refusal(
            f"The models were evaluated at different eps ({join_words(values)}), so they cannot be "
            "pooled. Add eps to factors=, or keep one value with where=."
        )


def _check_cells(table: pd.DataFrame, cell: pd.DataFrame, factors: Sequence[str]) -> None:
    keys = list(dict.fromkeys([*factors, "seed"]))
    repeated = cell[cell.duplicated(keys, keep=False)]
    if not factors or repeated.empty:
        return
    first = repeated.iloc[0]
    same = repeated[(repeated[keys] == first[keys]).all(axis=1)]
    rows = [f"{row} ({run})" if "run_id" in table else str(row) for row, run in same.run_id.items()]
    shared = ", ".join(f"{key}={first[key]}" for key in keys if first[key])
    raise Refusal(
        f"Data rows {join_words(rows, 4)} have the same factors and seed ({shared}). Add the "
        "column that tells them apart to factors=, or remove the repeats."
    )
