"""Which sections a report has, and in which order. It opens with the question that its data ask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from robustgap.report.background import Start, later
from robustgap.report.blocks import Block, Figure
from robustgap.report.findings import Findings
from robustgap.report.plots import render
from robustgap.report.sections import (
    comparison,
    correlations,
    equal_error,
    induced,
    induced_figures,
    learning_curves,
    overfitting,
    predictors,
    published,
    run_curves,
    runs_and_data,
    scatter_plots,
    summary,
    trajectories,
)
from robustgap.report.sections.induced import per_setting
from robustgap.results.results_table import Unsupported

Layout = dict[str, Sequence[Callable[[Findings], Iterator[Block]]]]  # the parts of each section
Sections = dict[str, list[Block]]

FEW_CONFIGURATIONS = 12
RANKING, RESULTS, OWN_CURVES = "Ranking of measures", "The results", "A run's own curves"
OVERFITTING, STRICTER, RUNS = "Robust overfitting", "Stricter tests", "Runs and data"
# Built last, so that neither process waits: the ranking needs a result of the second process, and
# the stricter tests give it no figure. The last one lists what the others have left out.
BUILT_LAST = {RANKING: 1, STRICTER: 2, RUNS: 3}

ALONG_TRAINING: Layout = {
    "Tracking": [trajectories.tracking],
    "Forecasting": [trajectories.forecasts, trajectories.loss_forecasts],
    equal_error.HEADING: [equal_error.comparison],
}
FULL: Layout = {
    RANKING: [summary.summary, summary.ranking, summary.by_level],
    equal_error.AT_THE_END: [
        comparison.answer,
        equal_error.pointer,
        comparison.table,
        comparison.curves,
    ],
    "Scatter plots": [scatter_plots.strongest, scatter_plots.explorer],
    OWN_CURVES: [run_curves.viewer],
    "One factor at a time": [correlations.by_factor],
    "Among robust models": [
        correlations.among_robust,
        scatter_plots.among_robust,
        scatter_plots.separation,
    ],
    "The second target": [correlations.second_target, correlations.second_target_among_robust],
    "Linear predictors": [predictors.one_added, predictors.selected, predictors.second_target],
    STRICTER: [correlations.partial, correlations.information, correlations.sign_error],
    OVERFITTING: [
        overfitting.summary,
        learning_curves.curves,
        learning_curves.best_and_last,
        overfitting.by_run,
    ],
    **ALONG_TRAINING,
    "Norms, sharpness, attacks": [
        scatter_plots.norms,
        scatter_plots.sharpness,
        scatter_plots.autoattack,
    ],
    "Compared with Kim et al.": [published.comparison],
    RUNS: [
        runs_and_data.runs,
        runs_and_data.design,
        runs_and_data.measures,
        runs_and_data.left_out,
    ],
    "Glossary": [runs_and_data.glossary],
}
FEW_RUNS: Layout = {
    RESULTS: [summary.few_runs],
    **{title: FULL[title] for title in (equal_error.AT_THE_END, OVERFITTING, OWN_CURVES)},
    **{title: FULL[title] for title in ("Tracking", RUNS, "Glossary")},
}
# The sections of a full report that may add rows to correlations.csv.
STATISTICS: Layout = FULL | dict.fromkeys(
    (equal_error.AT_THE_END, OWN_CURVES, RUNS, "Glossary"), ()
)
INDUCED: Layout = {
    "Do they rise together?": [induced.summary, per_setting(induced.by_epoch)],
    "Learning induced data": [per_setting(induced_figures.learning_curves)],
    "Local dispersion": [per_setting(induced_figures.dispersion)],
    OVERFITTING: [per_setting(induced_figures.overfitting)],
    OWN_CURVES: [run_curves.viewer],
    "By setting": [induced_figures.by_setting],
    "The bound": [per_setting(induced.bound)],
    **ALONG_TRAINING,
    RUNS: [induced.runs, runs_and_data.left_out],
}
# The sections that answer each question. They move to the front.
OPENINGS = {
    "ranking": [RANKING, RESULTS],
    "comparison": [equal_error.AT_THE_END, equal_error.HEADING],
    "training": [OVERFITTING, "Forecasting"],
}


def choose_question(findings: Findings) -> tuple[str, str]:
    """The question to open with, and if that is not the one asked for, the reason."""
    asked, note = findings.rows.settings.question, ""
    if asked:
        try:
            list(FULL[OPENINGS[asked][0]][0](findings))
            return asked, ""
        except Unsupported as reason:
            note = f"question={asked} has no answer here. {reason}"
    with suppress(Unsupported):
        found = findings.comparison
        is_few = len(found.names) <= FEW_CONFIGURATIONS or not findings.rows.measures
        is_tuning = findings.study and not findings.rows.measures and findings.epochs is None
        if len(found.names) > 1 and (found.most_seeds > 1 or is_tuning) and is_few:
            return "comparison", note
    is_log = findings.epochs is not None and "epoch" not in findings.rows.factors
    return "training" if is_log else "ranking", note


def title(findings: Findings, question: str, name: str) -> str:
    if question == "ranking":
        return name if findings.is_small else f"{name}: what predicts {findings.rows.target}?"
    asks = {"comparison": "which configuration wins?", "training": "when does overfitting start?"}
    return f"{name}: {asks[question]}"


def opening_with(question: str, layout: Layout) -> Layout:
    return {
        heading: layout[heading] for heading in OPENINGS[question] if heading in layout
    } | layout


def build(layout: Layout, findings: Findings, start: Start = later) -> Sections:
    """The sections that have data. Each figure is given to `start` as soon as it exists."""
    sections: Sections = {}
    for heading in sorted(layout, key=lambda heading: BUILT_LAST.get(heading, 0)):
        if findings.epochs is None and heading in ALONG_TRAINING:
            continue
        blocks: list[Block] = []
        for part in layout[heading]:
            try:
                for block in part(findings):
                    if isinstance(block, Figure) and start is not later:
                        block = replace(block, rendered=start(partial(render, block)))
                    blocks.append(block)
            except Unsupported as reason:
                findings.left_out.append(str(reason))
        if heading in (next(iter(layout)), RUNS) or not all(isinstance(b, str) for b in blocks):
            sections[heading] = blocks
        else:  # its sentences only say why it is empty
            findings.left_out += map(str, blocks[-1:])
    return {heading: sections[heading] for heading in layout if heading in sections}
