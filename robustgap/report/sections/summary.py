"""The opening of the report, and its short form for the terminal."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from robustgap.analysis.columns import label
from robustgap.analysis.results_table import Unsupported
from robustgap.analysis.stats import correlation
from robustgap.analysis.stats.bootstrap import MIN_CLUSTERS
from robustgap.formatting import join_words, plural
from robustgap.report import plots
from robustgap.report.blocks import Block, Column, Table, fixed
from robustgap.report.findings import (
    Findings,
    count_column,
    describe_size,
    estimate_column,
    excludes_zero,
    measure_column,
    with_interval,
)
from robustgap.report.sections import runs_and_data

_TERMINAL_ROWS = 10


def summary(findings: Findings) -> Iterator[Block]:
    total = findings.total(findings.models)
    yield _headline(findings, total)
    if shortfall := runs_and_data.shortfall(findings):
        yield f"{shortfall} See “Runs and data” below."
    caveats = findings.study.caveats if findings.study else {}
    yield from (f"Note on {label(m)}: {caveats[m]}." for m in total.index[:3] if m in caveats)
    tested = total[total["ci_low"].notna()]
    if len(tested) > 1:
        yield (
            f"The 95% interval excludes zero for {excludes_zero(tested).sum()} of "
            f"{len(tested)} measures. The intervals are not corrected for testing many measures: "
            f"were all of them useless, {0.05 * len(tested):.1f} would pass by chance on average."
        )
    if len(tested):
        with suppress(Unsupported):
            yield from _by_factor(findings, tested)
        with suppress(Unsupported):
            partial = findings.get(correlation.partial, findings.models).set_index("measure")
            row = partial.loc[tested.index[0]]
            if not np.isnan(row["value"]):
                yield (
                    f"With {row['factor']} held fixed, the partial τ of {label(tested.index[0])} "
                    f"is {with_interval(row)}."
                )


def _headline(findings: Findings, total: pd.DataFrame) -> str:
    models = findings.models
    known, size = total[total["value"].notna()], describe_size(models)
    if known.empty:
        return (
            f"No measure can be ranked from {size}: that needs models that differ both "
            f"in a measure and in {models.target}."
        )
    best, name = known.iloc[0], label(known.index[0])
    finding = f"τ = {with_interval(best)}"
    if best["n"] < len(models):
        finding += f" on the {best['n']:,} models that have it"
    if np.isnan(best["ci_low"]):
        why = f"an interval needs {MIN_CLUSTERS} training runs"
        return (
            f"In {size}, {name} has the strongest rank correlation with {models.target} "
            f"({finding}). How sure that is cannot be said: "
            f"{why if models.settings.bootstrap else 'bootstrap=0 turns intervals off'}."
        )
    if not excludes_zero(known).any():
        return (
            f"In {size}, no measure is shown to predict {models.target}: every 95% "
            f"interval includes zero. The strongest is {name}, with {finding}."
        )
    text = f"In {size}, {name} predicts {models.target} best: {finding} (95% interval). "
    if best["ci_low"] > 0 or best["ci_high"] < 0:
        text += f"A larger value goes with a {'larger' if best['value'] > 0 else 'smaller'} "
        text += f"{models.target}."
    else:
        text += "That interval includes zero."
    if len(known) > 1:
        rivals = [f"{label(m)} ({fixed(tau)})" for m, tau in known["value"].iloc[1:3].items()]
        text += (
            f" It is the strongest of {len(known)} measures in {best['leads']:.0%} of resamples; "
            f"next {'come' if len(rivals) > 1 else 'comes'} {join_words(rivals)}."
        )
    return text


def _by_factor(findings: Findings, tested: pd.DataFrame) -> Iterator[str]:
    """Which measures keep their direction when a single factor changes."""
    psi = findings.get(correlation.psi, findings.models)
    factors = list(dict.fromkeys(psi.loc[psi["ci_low"].notna(), "factor"]))
    if not factors:
        return
    psi = psi[psi["factor"].isin(factors)]
    direction = psi["measure"].map(np.sign(tested["value"]))
    holds = excludes_zero(psi) & (np.sign(psi["value"]) == direction)
    failing = psi[~holds].groupby("measure")["factor"].agg(list)
    steady = [label(measure) for measure in tested.index if measure not in failing]
    scope = factors[0] if len(factors) == 1 else f"every one of {join_words(factors)}"
    subject = plural(len(steady), "measure") if steady else "no measure"
    text = (
        f"With one factor changed at a time (ψ), {subject} "
        f"{'keeps its' if len(steady) <= 1 else 'keep their'} direction, with an interval "
        f"that excludes zero, for {scope}"
    )
    text += f": {join_words(steady, 6)}." if steady else "."
    if (best := tested.index[0]) in failing:
        text += f" {label(best)} falls short of that for {join_words(failing[best])}."
    yield text


def ranking(findings: Findings) -> Iterator[Block]:
    models = findings.models
    total = findings.total(models)
    if total["value"].isna().all():
        return
    unit = "training runs" if "run_id" in models.table else "models"
    caption = (
        f"Total τ between each measure and {models.target}, with 95% intervals from "
        f"{models.settings.bootstrap:,} resamples of the {unit}."
    )
    if total["ci_low"].isna().all():
        caption = f"Total τ between each measure and {models.target}."
    facts = findings.facts(models)
    x_title = f"total τ with {plots.short(models.target)}"
    yield plots.taus("ranking", f"{caption} {facts}", {"": total}, x_title)
    columns = [
        measure_column(total),
        estimate_column("total τ", total),
        Column("strongest (%)", list(100 * total["leads"]), 0),
        count_column("n", total["n"]),
    ]
    legend = "Strongest: the share of resamples in which no measure has a larger absolute τ."
    yield Table("ranking", f"{caption} {legend} {facts}", columns)


def terminal(findings: Findings) -> str:
    models = findings.models
    total = findings.total(models)
    known = total[total["value"].notna()]
    if known.empty:
        lines = [_headline(findings, total)]
    else:
        rows = [("measure", "tau", "95% interval", "n")]
        for measure, row in known.head(_TERMINAL_ROWS).iterrows():
            value, _, interval = with_interval(row).partition(" ")
            rows.append((label(measure), value, interval or "-", f"{row['n']:,.0f}"))
        width = max(len(row[0]) for row in rows)
        lines = [
            f"Kendall's tau-{models.settings.tau} with {models.target}, {describe_size(models)}:"
        ]
        lines += [f"  {a:<{width}}  {b:>5}  {c:>14}  {d:>6}" for a, b, c, d in rows]
        if len(known) > _TERMINAL_ROWS:
            lines.append(f"  and {len(known) - _TERMINAL_ROWS} more in the report")
        if lacking := [label(measure) for measure in total.index if measure not in known.index]:
            lines.append(f"No tau (constant, or too few values): {join_words(lacking, 4)}.")
    lines += filter(None, [*models.notes, runs_and_data.shortfall(findings)])
    # A column's name must not reach the terminal as an escape sequence.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
