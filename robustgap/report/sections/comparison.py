"""The configurations of a study side by side, over their seeds, as a method's paper shows them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from robustgap.analysis.stats.comparison_statistics import DIGITS, Comparison
from robustgap.formatting import plural
from robustgap.report import plots
from robustgap.report.blocks import DASH, Block, Column, Table, excludes_zero, fixed, mean_column
from robustgap.report.findings import MAX_CONFIGURATIONS, Findings
from robustgap.report.paper_table import Entry, PaperColumn, paper_table
from robustgap.report.plots import MAX_LINES, Chart, Line
from robustgap.report.sections import comparison_notes
from robustgap.report.sections.comparison_notes import MARKS, title_of
from robustgap.report.sections.learning_curves import SPLITS

QUANTITIES = "clean", "robust", "audit", "AutoAttack", "gap"
UNITS = (("h", 3600), ("min", 60))
MAX_ANSWERS = 4  # there is one for each data set and attack

Columns = dict[tuple[str, str], Column]  # by quantity and checkpoint


def answer(findings: Findings) -> Iterator[str]:
    """Which configuration wins, by how much, and whether that is beyond the seeds' noise."""
    found = findings.comparison
    conditions, ranking = found.configurations.conditions, found.ranking
    ranking = ranking[found.seeds[ranking] > 0]
    groups = {name: ranking[conditions[ranking] == name] for name in dict.fromkeys(conditions)}
    contests = {name: rivals for name, rivals in groups.items() if len(rivals) > 1}
    if not contests and len(ranking) > 1:
        yield "No configuration wins, because each has its own data set or attack."
    for condition, rivals in list(contests.items())[:MAX_ANSWERS]:
        yield f"With {condition}: " * bool(condition) + " ".join(_contest(findings, rivals))


def _contest(findings: Findings, rivals: np.ndarray) -> Iterator[str]:
    """`rivals` are in the order of their validation accuracy."""
    found, checkpoint = findings.comparison, findings.comparison.checkpoints[0]
    means = found.summary(found.strongest, checkpoint)["mean"].to_numpy()
    obstacle = _obstacle(findings, rivals)
    if obstacle:
        rivals = rivals[np.argsort(-means[rivals], kind="stable")]
    first, second = rivals[:2]
    name, reference = found.names[first], found.references[first]
    margin = _difference(found, first, second)
    accuracy = f"{title_of(findings, found.strongest)} accuracy"
    at = f" at the {checkpoint} checkpoint" if checkpoint else ""
    result = f"{fixed(means[first])}%{at}, {_margin(found, first, second, 'the runner-up')}"
    if obstacle:
        yield f"On test images, {name} has the highest {accuracy}: {result}"
    else:
        yield f"{name} {'wins' if margin['ci_low'] > 0 else 'leads, but is no clear winner'}."
        score = fixed(found.scores[first])
        yield f"It has the highest robust accuracy on validation images ({score}%)."
        yield f"On test images its {accuracy} is {result}"
    if reference not in (first, second):
        yield f"It is {_margin(found, first, reference, 'the reference')}"
    if margin["n"] == 1:
        yield "One seed cannot show whether a difference is noise."
    if obstacle:
        yield f"A pick on test images looks too good. No winner is picked, because {obstacle}."
    for mark, (_, words, _) in MARKS.items():
        counts = found.runs_with(mark)
        for one in (one for one in dict.fromkeys([first, second, reference]) if counts[one]):
            yield f"{plural(counts[one], 'run')} of {found.names[one]} {words}."


def _obstacle(findings: Findings, rivals: np.ndarray) -> str:
    """Why the validation images cannot choose among these configurations, if they cannot."""
    if np.isnan(findings.comparison.scores[rivals]).any():
        return "that needs every configuration's accuracy on validation images (val_robust_acc)"
    if findings.study:
        models = findings.comparison.configurations.models
        runs = models.loc[models["configuration"].isin(rivals), "run_id"]
        if len(comparison_notes.recorded(findings.study, runs, "validation_attack")) > 1:
            return "the runs were validated under different attacks, each at its own eps"
    return ""


def _difference(found: Comparison, one: int, other: int) -> pd.Series:
    return found.differences(found.checkpoints[0], np.full(len(found.names), other)).iloc[one]


def _margin(found: Comparison, one: int, other: int, role: str) -> str:
    row, rival = _difference(found, one, other), f"{role}, {found.names[other]}"
    if not row["n"]:
        return f"not comparable with {rival}, because they have no seed in common."
    sign = 1 if row["value"] >= 0 else -1
    text = f"{fixed(abs(row['value']))} points {'above' if sign > 0 else 'below'} {rival}"
    if row["n"] < 2:
        return f"{text}, on a single seed."
    low, high = sorted([sign * row["ci_low"], sign * row["ci_high"]])
    return (
        f"{text} (95% interval {fixed(low)} to {fixed(high)}, over {row['n']:.0f} paired seeds). "
        f"That is {'beyond' if excludes_zero(row) else 'within'} the seeds' noise."
    )


def table(findings: Findings) -> Iterator[Block]:
    found, study = findings.comparison, findings.study
    levels, results = found.configurations.levels, _results(found)
    columns = [
        Column(factor, [level or "n/a" for level in levels[factor]])
        for factor in found.configurations.factors
    ]
    columns += results.values()
    if len(set(found.references[~found.is_reference])) > 1:
        columns.append(Column("reference", [found.names[at] for at in found.references]))
    caption = "Test accuracy in percent. The gap is test minus training robust error, in points."
    extras = ""
    if "validation" in found.values:
        columns.append(_means(found, "validation", found.checkpoints[0]))
        extras += " Validation is the robust accuracy on validation images, for tuning."
    if study and all("train_seconds" in history for history in study.histories.values()):
        seconds = pd.Series({run: h["train_seconds"].sum() for run, h in study.histories.items()})
        unit, size = next((u for u in UNITS if seconds.median() >= 2 * u[1]), ("s", 1))
        times = [seconds.reindex(runs) / size for runs in _runs(found)]
        columns.append(mean_column(f"time ({unit})", times, 1))
        extras += " The time is that of the training steps alone, without validation and measures."
    columns.append(Column("seeds", list(found.seeds), 0))
    counts = {mark: found.runs_with(mark) for mark in MARKS}
    columns += (Column(mark, list(runs), 0) for mark, runs in counts.items() if runs.any())
    if len(found.checkpoints) == 1 and study:
        only = found.checkpoints[0]
        yield f"Only `{only}` is measured. Add 'grid.early_stop=[on,off]' for best and last."
    if (size := len(found.names)) > MAX_CONFIGURATIONS:
        yield f"The LaTeX table has room for {MAX_CONFIGURATIONS} rows. where= can choose them."
    yield Table(
        "comparison",
        " ".join([caption + extras, *comparison_notes.notes(findings, symbols=False)]),
        columns,
        folded=f"All {size:,} configurations" if size > MAX_CONFIGURATIONS else "",
        latex=_for_paper(findings, caption, results),
    )


def _runs(found: Comparison) -> list[np.ndarray]:
    """The run ids of each configuration."""
    return list(found.configurations.models.groupby("configuration")["run_id"].unique())


def _title(quantity: str, checkpoint: str) -> str:
    return f"{quantity} ({checkpoint})" if checkpoint else quantity


def _means(found: Comparison, quantity: str, checkpoint: str) -> Column:
    mean, std, n = (list(cells) for _, cells in found.summary(quantity, checkpoint).items())
    column = Column(_title(quantity, checkpoint), mean, DIGITS, std, n=n)
    if quantity not in QUANTITIES:
        return column
    is_best, is_close = found.leaders(quantity, checkpoint)
    # Few seeds can make a whole column tie, so the best value has a mark of its own.
    return replace(column, bold=list(is_close), underlined=list(is_best & (found.most_seeds > 1)))


def _results(found: Comparison) -> Columns:
    """The columns that the paper's table has too."""
    columns = {
        (quantity, checkpoint): _means(found, quantity, checkpoint)
        for quantity in QUANTITIES
        for checkpoint in found.checkpoints
        if quantity in found.values and found.values.loc[checkpoint, quantity].notna().any()
    }
    for checkpoint in () if found.is_reference.all() else found.checkpoints:
        frame = found.differences(checkpoint, found.references)
        frame.loc[found.is_reference, ["value", "ci_low", "ci_high"]] = np.nan
        value, low, high, n = (list(cells) for _, cells in frame.items())
        title = _title("difference", checkpoint)
        columns["difference", checkpoint] = Column(title, value, DIGITS, low=low, high=high, n=n)
    return columns


def _for_paper(findings: Findings, caption: str, results: Columns) -> str:
    found, size = findings.comparison, len(findings.comparison.names)
    shown = _first(found, MAX_CONFIGURATIONS, with_references=True)
    if len(shown) < size:
        caption += f" {_selection(found, shown)}"
    marks = [(symbol, found.runs_with(mark)) for mark, (symbol, _, _) in MARKS.items()]
    names = [
        Entry(found.names[at], mark=" ".join(f"{sign}{n[at]}" for sign, n in marks if n[at]))
        for at in shown
    ]
    columns = [PaperColumn("", "Configuration", names)]
    for (quantity, checkpoint), column in results.items():
        entries = [_entry(column, at, found.is_reference[at]) for at in shown]
        title = title_of(findings, quantity, heading=True)
        columns.append(PaperColumn(*((title, checkpoint) if checkpoint else ("", title)), entries))
    if len(set(found.seeds[shown])) > 1:
        columns.append(PaperColumn("", "Seeds", [Entry(str(n)) for n in found.seeds[shown]]))
    notes = list(comparison_notes.notes(findings, symbols=True))
    return paper_table("comparison", caption, columns, notes, comparison_notes.command(findings))


def _entry(column: Column, at: int, is_reference: bool) -> Entry:
    value = column.values[at]
    if column.std and column.bold and column.underlined:
        spread = "" if np.isnan(column.std[at]) else f"± {fixed(column.std[at])}"
        return Entry(fixed(value), spread, column.bold[at], column.underlined[at])
    if np.isnan(value):
        return Entry("ref." if is_reference else DASH)
    assert column.low is not None and column.high is not None
    interval = f"[{fixed(column.low[at])}, {fixed(column.high[at])}]"
    return Entry(f"{value:+z.{DIGITS}f}", "" if np.isnan(column.low[at]) else interval)


def _first(found: Comparison, most: int, with_references: bool = False) -> list[int]:
    """At most `most` configurations: the best on validation images, in the table's order."""
    chosen: set[int] = set()
    for at in found.ranking:
        added = {at, found.references[at]} if with_references else {at}
        if len(chosen | added) <= most:
            chosen |= added
    return sorted(chosen)


def _selection(found: Comparison, shown: list[int]) -> str:
    rule = "" if np.isnan(found.scores).all() else ", chosen by their validation robust accuracy"
    return f"These are {len(shown)} of {len(found.names):,} configurations{rule}."


def curves(findings: Findings) -> Iterator[Block]:
    models, study = findings.rows, findings.study
    if not study or not study.histories or models.levels["seed"].nunique() < 2:
        return
    found = findings.comparison
    shown = _first(found, MAX_LINES)
    chosen = f" {_selection(found, shown)}" if len(shown) < len(found.names) else ""
    lines: dict[str, dict[str, Line]] = {split: {} for split in SPLITS}
    all_runs = _runs(found)
    for at in shown:
        if not (runs := [run for run in all_runs[at] if run in study.histories]):
            continue
        mean = pd.concat([study.histories[run] for run in runs]).groupby("epoch").mean()
        best = pd.Series(map(study.best_epochs.get, runs), dtype=float).mean()
        for split, (_, column) in SPLITS.items():
            if column in mean and mean[column].notna().any():
                lines[split][found.names[at]] = Line(mean[column].dropna(), marked=best)
    charts = [
        Chart(f"{title}: {study.images_of(split)}", "robust error (%)", lines[split])
        for split, (title, _) in SPLITS.items()
        if lines[split]
    ]
    caption = (
        f"Robust error by epoch under {findings.history_attack}, as the mean over the seeds. A "
        f"large dot marks the best epoch, also averaged over the seeds.{chosen} "
        f"n = {models.describe()}."
    )
    if charts:
        colors = findings.configuration_colors(
            found.configurations, [found.names[at] for at in shown]
        )
        yield plots.curves("comparison_curves", caption, charts, colors)
