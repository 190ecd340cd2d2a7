"""A study's last stage."""

from pathlib import Path

from robustgap.analysis import write_report
from robustgap.analysis.collect import collect
from robustgap.analysis.induced.report import write_induced_report
from robustgap.config.analysis import AnalysisSettings
from robustgap.config.plan import Plan


def report_study(plan: Plan, out: Path, settings: AnalysisSettings, name: str | None = None) -> str:
    """Report on whatever the run folders hold now, and return the summary to print."""
    name = name or plan.name
    folder = out / "reports" / name
    if plan.induced:
        summary = write_induced_report(plan, out, folder, settings)
    else:
        table, measures, study = collect(plan, out)
        summary = write_report(table, folder, settings, name=name, measures=measures, study=study)
        summary = "\n".join([summary, *study.notes])
    return f"{summary}\nReport: {folder / 'index.html'}"
