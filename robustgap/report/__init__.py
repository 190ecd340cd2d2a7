"""Write the report on a table of models or on a study. layout.py lists its contents."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import pandas as pd

from robustgap.analysis.stats import correlation
from robustgap.config import AnalysisSettings, Plan
from robustgap.config.plan import AUDIT_PAGE
from robustgap.external.model_table import write_external_table, write_model_table
from robustgap.external.table_import import import_results
from robustgap.report import background, layout
from robustgap.report.audit_page import write_audit_page
from robustgap.report.findings import Findings
from robustgap.report.page import write_page
from robustgap.report.sections import runs_and_data, summary
from robustgap.report.tables import for_terminal
from robustgap.results import trajectory_table
from robustgap.results.checkpoint_tables import collect_audits
from robustgap.results.csv_writer import frame_text
from robustgap.results.induced_table import collect_induced
from robustgap.results.monitored_table import collect_monitored
from robustgap.results.results_table import ResultsTable, build_results_table
from robustgap.results.study_table import StudyInfo, collect_study
from robustgap.results.table_schema import schema_path, table_files
from robustgap.store.monitored_runs import MonitoredRun
from robustgap.store.run import RunStatus


def write_report(
    table: pd.DataFrame,
    folder: Path,
    settings: AnalysisSettings | None = None,
    *,
    name: str = "report",
    measures: Sequence[str] | None = None,
    study: StudyInfo | None = None,
) -> str:
    """Write the report into `folder`, and return its findings as text for a terminal."""
    factors = study.factors if study else None
    rows = import_results(table, settings or AnalysisSettings(), measures, factors, True)
    findings = Findings(_last_epochs(rows), study, rows if rows.by_epoch else None)
    if source := table.attrs.get("source"):
        findings.command = shlex.join(["robustgap", "analyze", f"table={Path(source).name}"])
    return _write(findings, Path(folder), name, source)


def _last_epochs(rows: ResultsTable) -> ResultsTable:
    """Nearly everything changes with the epoch, so pooling the epochs would rank that trend."""
    if not rows.by_epoch or "epoch" in rows.factors:
        return rows
    note = "The ranking uses each run's last epoch. To pool all epochs, add epoch to factors=."
    return replace(rows.rows(rows.is_last_epoch), notes=(*rows.notes, note))


def _write(findings: Findings, folder: Path, name: str, source: str | None = None) -> str:
    """Every report is written here. Return its summary as text for a terminal."""
    with background.second_process((findings.epochs or findings.rows).numbers.size) as start:
        if findings.induced:
            title = f"{name}: induced distributions on {findings.induced.study.dataset}"
            sections, opening = layout.build(layout.INDUCED, findings, start), list[str]()
        else:
            title, sections, opening = _answer(findings, name, start)
        table = findings.induced.stored if findings.induced else findings.rows.stored()
        data = table_files("table.csv", table)
        if findings.epochs is not None:
            data |= table_files("trajectories.csv", findings.epochs.stored())
        data["correlations.csv"] = frame_text(findings.correlations()).encode()
        # `where` may have dropped rows, so never overwrite the input.
        inputs = [Path(source), schema_path(Path(source))] if source else []
        write_page(folder, title, sections, data, inputs)
    return for_terminal(filter(None, summary.terminal(findings, opening)))


def _answer(
    findings: Findings, name: str, start: background.Start
) -> tuple[str, layout.Sections, list[str]]:
    """The title, the sections, and what a terminal shows before the ranking."""
    findings.begin(correlation.within, findings.models, start)  # it takes longest
    question, note = layout.choose_question(findings)
    if findings.is_small:  # correlations.csv still has the rows of the full report
        layout.build(layout.STATISTICS, replace(findings, left_out=[]))
    parts = layout.FEW_RUNS if findings.is_small else layout.FULL
    sections = layout.build(layout.opening_with(question, parts), findings, start)
    opening = next(iter(sections.values()))
    headline = [] if question == "ranking" else [b for b in opening[:1] if isinstance(b, str)]
    # What was assumed about a log, or left out of it, decides the answer.
    notes = findings.rows.notes if question == "training" else ()
    opening[1:1] = filter(None, [note, *runs_and_data.warnings(findings)])
    if notes:
        paragraphs = sum(1 for _ in takewhile(lambda block: isinstance(block, str), opening))
        opening.insert(paragraphs, " ".join(notes))
    return layout.title(findings, question, name), sections, [*filter(None, [note]), *headline]


def write_study_report(
    plan: Plan,
    out: Path,
    statuses: Sequence[RunStatus],
    settings: AnalysisSettings,
    name: str | None = None,
) -> str:
    """Write the report on the results that exist so far, and return the summary to print."""
    folder = out / "reports" / (name := name or plan.name)
    if plan.only_audits:
        return _write_audits(plan, out, folder)
    if plan.external:
        return write_external_table(plan, out)
    epochs = trajectory_table.collect_epochs(plan, out, statuses)
    if plan.induced:
        plain = replace(settings, where=None, factors=None)
        rows = build_results_table(epochs, plain, by_epoch=True)
        result = collect_induced(plan, out, statuses)
        findings = Findings(_last_epochs(rows), result.study, rows if len(rows) else None, result)
    else:
        table, study = collect_study(plan, out, statuses)
        rows = build_results_table(table, settings)
        findings = Findings(rows, study, trajectory_table.of_study(epochs, rows))
        findings.command = plan.command or shlex.join(["robustgap", "analyze", f"name={plan.name}"])
    audits = _write_audits(plan, out, folder) if plan.tasks[0].measuring.audits else ""
    lines = audits, _write(findings, folder, name), f"Report: {folder / 'index.html'}"
    return "\n".join(filter(None, lines))


def _write_audits(plan: Plan, out: Path, folder: Path) -> str:
    """A study's audits are in its own table. Other audits get a table beside their page."""
    models, table = collect_audits(plan, out)
    if not models:
        return ""
    summary = write_audit_page(folder / AUDIT_PAGE, models)
    if plan.only_audits:
        write_model_table(folder / "audit.csv", table)
    part = f" ({len(models):,} of {len(plan.cells):,} models)" * (len(models) < len(plan.cells))
    return f"{summary}\nAudit{part}: {folder / AUDIT_PAGE}"


def write_monitored_report(
    runs: Sequence[MonitoredRun], out: Path, settings: AnalysisSettings, name: str
) -> str:
    """The same for the runs of a `Monitor`."""
    folder = out / "reports" / name
    table, epochs, study = collect_monitored(runs)
    rows = build_results_table(table, settings)
    findings = Findings(rows, study, trajectory_table.of_study(epochs, rows))
    findings.command = shlex.join(["robustgap", "analyze", f"name={name}"])
    return f"{_write(findings, folder, name)}\nReport: {folder / 'index.html'}"
