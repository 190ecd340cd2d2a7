"""The curves of one run, which the reader picks from a list, a table or the scatter plot."""

import math
from collections.abc import Iterator

import pandas as pd

from robustgap.report import plots
from robustgap.report.blocks import Block, RunCurves
from robustgap.report.colors import INK, SPLIT_COLORS
from robustgap.report.findings import Findings
from robustgap.report.sections.learning_curves import error_curves
from robustgap.results.columns import ACCURACY_LOST, label
from robustgap.results.results_table import Unsupported
from robustgap.results.table_schema import STANDARD

# For the errors, and again for all other columns. With more values, a page is slow to open.
MAX_VALUES = 600_000
_KEYS = ["run_id", "epoch"]
_NO_CURVES = {*_KEYS, "test_size", ACCURACY_LOST}
_PERCENT = {name for name, column in STANDARD.items() if column.unit == "percent"}
_PERCENT |= {"val_error", "val_robust_error"}  # only a history has these


def _values(findings: Findings) -> tuple[pd.DataFrame, dict[str, str]]:
    """The values by run and epoch, and each column's title."""
    epochs, history = findings.epochs, findings.history.set_index(_KEYS)
    titles = {n: f"{n} (%)" if n in _PERCENT else n for n in history}
    if epochs is None:
        return history, titles
    measured = epochs.numbers.assign(run_id=epochs.levels["run_id"]).set_index(_KEYS)
    if not findings.has_histories:
        return measured, {name: plots.axis_title(epochs, name) for name in measured}
    # A study's training evaluates fewer images, so a column of the same name has other values.
    recorded = history.reindex(measured.index)
    measured = measured.drop(columns=[n for n in history if recorded[n].equals(measured.get(n))])
    names = {name: f"{name}, measured" if name in history else name for name in measured}
    titles |= {new: plots.axis_title(epochs, old) + new[len(old) :] for old, new in names.items()}
    return history.join(measured.rename(columns=names), how="outer"), titles


def _thinned(values: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Each column's first, last and every nth value in each run, with the n that fits the page."""
    if (step := math.ceil(values.count().sum() / MAX_VALUES)) <= 1:
        return values, 1
    place = values.notna().groupby("run_id").cumsum()
    is_last = place == place.groupby("run_id").transform("max")
    return values.where(((place - 1) % step == 0) | is_last), step


def viewer(findings: Findings) -> Iterator[Block]:
    values, titles = _values(findings)
    values = values.sort_index().dropna(how="all", axis=1)
    errors, error_title = error_curves(findings)
    others = [column for column in values if column not in {*errors, *_NO_CURVES}]
    if not values.index.get_level_values("run_id").has_duplicates or not (errors or others):
        raise Unsupported("A run's own curves need its history, or a table with several epochs.")
    others.sort(key=lambda column: column != findings.rows.target)
    parts = {"the errors": list(errors), "the other columns": others}
    thinned = {name: _thinned(values[columns]) for name, columns in parts.items()}
    values = pd.concat([part for part, _ in thinned.values()], axis=1).dropna(how="all")
    texts = _csv_by_run(values)
    settings = findings.run_settings
    runs = [run for run in settings.index if run in texts]
    best = findings.study.best_epochs if findings.study else {}
    data = {
        "runs": [{"id": run, "best": best.get(run), "csv": texts[run]} for run in runs],
        "columns": list(values),
        "errors": [{"name": name, "color": SPLIT_COLORS[name]} for name in errors.values()],
        "errorTitle": error_title,
        "ink": INK,
    }
    caption = "One run by epoch. Pick it here, in the scatter plot, or by its name in a table."
    if findings.has_histories:
        caption += f" The errors were recorded during training with {findings.history_attack}."
    if any(best.values()):
        caption += " The dashed line marks the best epoch."
    for name, (_, step) in thinned.items():
        if step > 1:
            caption += f" To keep the page small, {name} show one in {step} of their values."
    names = [f"{run} {settings[run]}".strip() for run in runs]
    yield RunCurves(caption, data, names, [titles.get(name, label(name)) for name in others])


def _csv_by_run(values: pd.DataFrame) -> dict[str, str]:
    """Each run's lines of the epoch and the values. As text, they are small and quick to load."""
    numbers = values.reset_index("epoch").to_numpy(float)
    line, texts = "%.10g" + ",%.5g" * len(values.columns) + "\n", {}
    for run, rows in values.groupby("run_id").indices.items():
        text = (line * len(rows)) % tuple(numbers[rows].ravel().tolist())
        for missing in "nan", "-inf", "inf":
            text = text.replace(missing, "")
        texts[run] = "\n".join(row.rstrip(",") for row in text.split())
    return texts
