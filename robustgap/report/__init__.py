"""Write the report on a table of models or on a study. `SECTIONS` lists its contents."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from robustgap.analysis.cells import frame_text
from robustgap.analysis.induced_table import collect_trajectories
from robustgap.analysis.results_table import ResultsTable, Unsupported, build_results_table
from robustgap.analysis.study_table import StudyInfo, collect_study
from robustgap.config import AnalysisSettings, Plan
from robustgap.report.blocks import Block, Later
from robustgap.report.findings import Findings
from robustgap.report.induced_report import write_induced_report
from robustgap.report.page import write_sections
from robustgap.report.sections import (
    comparison,
    correlations,
    glossary,
    learning_curves,
    predictors,
    published,
    runs_and_data,
    scatter_plots,
    summary,
)
from robustgap.store.files import write_text
from robustgap.store.run import RunStatus

Part = Callable[[Findings], Iterator[Block | Later]]

SECTIONS: dict[str, Sequence[Part]] = {
    "The answer": [summary.summary, summary.ranking, summary.by_level],
    "Comparison of methods": [comparison.table, comparison.curves],
    "Scatter plots": [scatter_plots.explorer, scatter_plots.strongest],
    "One factor at a time": [correlations.by_factor],
    "Among robust models": [
        correlations.among_robust,
        scatter_plots.among_robust,
        scatter_plots.separation,
    ],
    "The second target": [correlations.second_target, correlations.second_target_among_robust],
    "Linear predictors": [predictors.one_added, predictors.selected, predictors.second_target],
    "Stricter tests": [correlations.partial, correlations.information, correlations.sign_error],
    "Robust overfitting": [learning_curves.curves, learning_curves.best_and_last],
    "Norms, sharpness, attacks": [
        scatter_plots.norms,
        scatter_plots.sharpness,
        scatter_plots.autoattack,
    ],
    "Compared with Kim et al.": [published.comparison],
    "Runs and data": [runs_and_data.runs, runs_and_data.design, runs_and_data.measures],
    "Glossary": [glossary.terms],
}


def write_report(
    table: pd.DataFrame,
    folder: Path,
    settings: AnalysisSettings | None = None,
    *,
    name: str = "report",
    measures: Sequence[str] | None = None,
    study: StudyInfo | None = None,
) -> str:
    """Write the report into `folder`, and return its ranking as text for a terminal."""
    folder = Path(folder)
    rows = build_results_table(
        table, settings or AnalysisSettings(), measures, study.factors if study else None
    )
    findings = Findings(rows, study)
    sections = {title: _blocks(parts, findings) for title, parts in SECTIONS.items()}
    write_sections(folder, f"{name}: what predicts {rows.target}?", sections)
    write_text(folder / "correlations.csv", frame_text(findings.correlations()))
    # `where` may have dropped rows, so never overwrite the input file.
    if table.attrs.get("source") != str((folder / "table.csv").resolve()):
        write_text(folder / "table.csv", frame_text(_order_columns(rows)))
    return summary.terminal(findings)


def _blocks(parts: Sequence[Part], findings: Findings) -> Iterator[Block | Later]:
    for part in parts:
        try:
            yield from part(findings)
        except Unsupported as reason:
            yield str(reason)


def _order_columns(rows: ResultsTable) -> pd.DataFrame:
    """Put the factors between checkpoint and seed, where `build_results_table` looks for them."""
    if not {"run_id", "checkpoint", "seed"} <= set(rows.table):
        return rows.table
    factors = [factor for factor in rows.factors if factor != "seed"]
    return rows.table[list(dict.fromkeys(["run_id", "checkpoint", *factors, "seed", *rows.table]))]


def write_study_report(
    plan: Plan,
    out: Path,
    statuses: Sequence[RunStatus],
    settings: AnalysisSettings,
    name: str | None = None,
) -> str:
    """Write the report on the results that exist so far, and return the summary to print."""
    name = name or plan.name
    folder = out / "reports" / name
    if plan.induced:
        trajectories = collect_trajectories(plan, out, statuses)
        summary = write_induced_report(trajectories, plan.name, folder, settings)
    else:
        table, measures, study = collect_study(plan, out, statuses)
        summary = write_report(table, folder, settings, name=name, measures=measures, study=study)
        summary = "\n".join([summary, *study.notes])
    return f"{summary}\nReport: {folder / 'index.html'}"
