"""The report on a table of models: which chapters it has, and which files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from robustgap.analysis.cells import frame_text
from robustgap.analysis.chapters import (
    answer,
    inventory,
    predictors,
    published,
    ranks,
    scatters,
    stricter,
    training,
)
from robustgap.analysis.context import Study
from robustgap.analysis.findings import Findings
from robustgap.analysis.models import Models, Unsupported
from robustgap.analysis.page import Block, Section, write_sections
from robustgap.analysis.selection import select
from robustgap.config.analysis import AnalysisSettings
from robustgap.store.files import write_text

Part = Callable[[Findings], Iterator[Block]]

CHAPTERS: dict[str, Sequence[Part]] = {
    "The answer": [answer.summary, answer.ranking],
    "Scatter plots": [scatters.explorer, scatters.strongest],
    "One factor at a time": [ranks.by_factor],
    "Among robust models": [ranks.among_robust, scatters.among_robust, scatters.separation],
    "The second target": [ranks.second_target, ranks.second_target_among_robust],
    "Linear predictors": [predictors.one_added, predictors.selected, predictors.second_target],
    "Stricter tests": [stricter.partial, stricter.information, stricter.sign_error],
    "Robust overfitting": [training.curves, training.best_and_last],
    "Norms, sharpness, attacks": [scatters.norms, scatters.sharpness, scatters.autoattack],
    "Beside Kim et al.": [published.comparison],
    "Runs and data": [inventory.runs, inventory.design, inventory.measures],
}


def write_report(
    table: pd.DataFrame,
    folder: Path,
    settings: AnalysisSettings | None = None,
    *,
    name: str = "report",
    measures: Sequence[str] | None = None,
    study: Study | None = None,
) -> str:
    """Write the report into `folder`, and return its ranking as text for a terminal."""
    folder = Path(folder)
    rows = select(table, settings or AnalysisSettings(), measures, study.factors if study else None)
    findings = Findings(rows, study)
    sections = [
        Section(title, [block for part in parts for block in _blocks(part, findings)])
        for title, parts in CHAPTERS.items()
    ]
    write_sections(folder, f"{name}: what predicts {rows.target}?", sections)
    write_text(folder / "correlations.csv", frame_text(findings.correlations()))
    # `where` may have dropped rows, so never write over the file that they came from.
    if table.attrs.get("source") != str((folder / "table.csv").resolve()):
        write_text(folder / "table.csv", frame_text(_arranged(rows)))
    return answer.terminal(findings)


def _blocks(part: Part, findings: Findings) -> Iterator[Block]:
    try:
        yield from part(findings)
    except Unsupported as reason:
        yield str(reason)


def _arranged(rows: Models) -> pd.DataFrame:
    """The table with its factors between checkpoint and seed, where `select` will look."""
    if not {"run_id", "checkpoint", "seed"} <= set(rows.table):
        return rows.table
    factors = [factor for factor in rows.factors if factor != "seed"]
    return rows.table[list(dict.fromkeys(["run_id", "checkpoint", *factors, "seed", *rows.table]))]
