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
from robustgap.report.findings import Findings, estimate_column, measure_column
from robustgap.report.sections import runs_and_data

_TERMINAL_ROWS = 10


def _with_interval(row: pd.Series) -> str:
    interval = f" [{fixed(row['ci_low'])}, {fixed(row['ci_high'])}]"
    return fixed(row["value"]) + ("" if pd.isna(row["ci_low"]) else interval)


def _excludes_zero(estimates: pd.DataFrame | pd.Series) -> pd.Series:
    return (estimates["ci_low"] > 0) | (estimates["ci_high"] < 0)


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
            f"The 95% interval excludes zero for {_excludes_zero(tested).sum()} of "
            f"{len(tested)} measures. The intervals are not corrected for testing many measures: "
            f"if all were useless, {0.05 * len(tested):.1f} on average would pass by chance."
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
                    f"is {_with_interval(row)}."
                )


def _headline(findings: Findings, total: pd.DataFrame) -> str:
    models = findings.models
    ranked, size = total[total["value"].notna()], models.describe()
    if ranked.empty:
        return (
            f"No measure can be ranked from {size}. Ranking needs models that differ both "
            f"in a measure and in {models.target}."
        )
    best, name = ranked.iloc[0], label(ranked.index[0])
    finding = f"τ = {_with_interval(best)}"
    if best["n"] < len(models):
        finding += f" on the {best['n']:,} models that have it"
    if np.isnan(best["ci_low"]):
        why = f"an interval needs {MIN_CLUSTERS} training runs"
        return (
            f"In {size}, {name} has the strongest rank correlation with {models.target} "
            f"({finding}). Its uncertainty is unknown, because "
            f"{why if models.settings.bootstrap else 'bootstrap=0 turns intervals off'}."
        )
    if not _excludes_zero(ranked).any():
        return (
            f"In {size}, no measure is shown to predict {models.target}: every 95% "
            f"interval includes zero. The strongest is {name}, with {finding}."
        )
    text = f"In {size}, {name} predicts {models.target} best: {finding} (95% interval). "
    if _excludes_zero(best):
        direction = "larger" if best["value"] > 0 else "smaller"
        text += f"A larger value goes with a {direction} {models.target}."
    else:
        text += "That interval includes zero."
    if len(ranked) > 1:
        rivals = [f"{label(m)} ({fixed(tau)})" for m, tau in ranked["value"].iloc[1:3].items()]
        text += (
            f" It is the strongest of {len(ranked)} measures in {best['leads']:.0%} of resamples; "
            f"next {'come' if len(rivals) > 1 else 'comes'} {join_words(rivals)}."
        )
    return text


def _by_factor(findings: Findings, tested: pd.DataFrame) -> Iterator[str]:
    """Name the measures whose tau keeps its sign when only one factor changes."""
    psi = findings.get(correlation.psi, findings.models)
    factors = list(dict.fromkeys(psi.loc[psi["ci_low"].notna(), "factor"]))
    if not factors:
        return
    psi = psi[psi["factor"].isin(factors)]
    direction = psi["measure"].map(np.sign(tested["value"]))
    holds = _excludes_zero(psi) & (np.sign(psi["value"]) == direction)
    failing = psi[~holds].groupby("measure")["factor"].agg(list)
    consistent = [label(measure) for measure in tested.index if measure not in failing]
    scope = factors[0] if len(factors) == 1 else f"each of {join_words(factors)}"
    subject = plural(len(consistent), "measure") if consistent else "No measure"
    text = (
        f"ψ changes one factor at a time. A measure passes if, for {scope}, ψ has the sign of its "
        f"total τ and the interval excludes zero. {subject} "
        f"{'passes' if len(consistent) <= 1 else 'pass'}"
    )
    text += f": {join_words(consistent, 6)}." if consistent else "."
    if (best := tested.index[0]) in failing:
        text += f" {label(best)} fails this test for {join_words(failing[best])}."
    yield text


def ranking(findings: Findings) -> Iterator[Block]:
    models = findings.models
    total = findings.total(models)
    if total["value"].isna().all():
        return
    unit = "training runs" if "run_id" in models.table else "models"
    resamples = f"{models.settings.bootstrap:,} resamples of the {unit}"
    caption, facts = f"Total τ between each measure and {models.target}", findings.facts(models)
    if total["ci_low"].notna().any():
        caption += f", with 95% intervals from {resamples}"
    x_title = f"total τ with {plots.short(models.target)}"
    yield plots.taus("ranking", f"{caption}. {facts}", {"": total}, x_title)
    columns = [
        measure_column(total),
        estimate_column("total τ", total),
        Column("strongest (%)", list(100 * total["leads"]), 0),
        Column("n", list(total["n"]), 0),
    ]
    legend = "Strongest is the share of resamples in which no other measure has a larger |τ|."
    yield Table("ranking", f"{caption}. {legend} {facts}", columns)


def terminal(findings: Findings) -> str:
    models = findings.models
    total = findings.total(models)
    ranked = total[total["value"].notna()]
    if ranked.empty:
        lines = [_headline(findings, total)]
    else:
        rows = [("measure", "tau", "95% interval", "n")]
        for measure, row in ranked.head(_TERMINAL_ROWS).iterrows():
            value, _, interval = _with_interval(row).partition(" ")
            rows.append((label(measure), value, interval or "-", f"{row['n']:,.0f}"))
        width = max(len(row[0]) for row in rows)
        lines = [f"Kendall's tau-{models.settings.tau} with {models.target}, {models.describe()}:"]
        lines += [f"  {a:<{width}}  {b:>5}  {c:>14}  {d:>6}" for a, b, c, d in rows]
        if len(ranked) > _TERMINAL_ROWS:
            lines.append(f"  and {len(ranked) - _TERMINAL_ROWS} more in the report")
        if unranked := [label(measure) for measure in total.index if measure not in ranked.index]:
            lines.append(f"No tau (constant, or too few values): {join_words(unranked, 4)}.")
    lines += filter(None, [*models.notes, runs_and_data.shortfall(findings)])
    # A column's name must not reach the terminal as an escape sequence.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
