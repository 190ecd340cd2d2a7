"""The report on a table of models."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from robustgap.analysis.cells import frame_text
from robustgap.analysis.context import Study
from robustgap.analysis.page import Column, Explorer, Section, Table, write_sections
from robustgap.analysis.selection import select
from robustgap.analysis.stats import correlation
from robustgap.config.analysis import AnalysisSettings
from robustgap.store.files import write_text


def write_report(
    table: pd.DataFrame,
    folder: Path,
    settings: AnalysisSettings | None = None,
    *,
    name: str = "report",
    measures: Sequence[str] | None = None,
    study: Study | None = None,
) -> str:
    rows = select(table, settings or AnalysisSettings(), measures, study.factors if study else None)
    models = rows.about(rows.target)
    total = correlation.total(models).sort_values("value", key=abs, ascending=False)
    columns = [Column("measure", list(total.measure)), Column("tau", list(total.value), 2)]
    blocks: list = [Table("ranking", "Total tau.", columns)]
    if models.measures:
        x = {measure: list(models[measure]) for measure in models.measures}
        colors = {factor: list(models.levels[factor]) for factor in models.factors}
        y = {models.target: list(models[models.target])}
        blocks.append(Explorer("Each model.", x, y, colors, list(models.levels.run_id)))
    write_sections(folder, name, [Section("Ranking", blocks)])
    write_text(folder / "table.csv", frame_text(rows.table))
    write_text(folder / "correlations.csv", frame_text(total[correlation.COLUMNS]))
    return total[["measure", "value", "ci_low", "ci_high", "n"]].head(10).to_string(index=False)
