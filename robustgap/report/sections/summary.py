"""The opening of the report, and its short form for the terminal."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from robustgap.analysis.stats import correlation
from robustgap.analysis.stats.bootstrap import MIN_CLUSTERS
from robustgap.formatting import join_words, plural
from robustgap.report import plots
from robustgap.report.blocks import (
    DASH,
    Block,
    Column,
    Table,
    TableChoice,
    estimate_column,
    excludes_zero,
    fixed,
    measure_column,
    with_interval,
)
from robustgap.report.findings import MIN_RUNS, Findings
from robustgap.report.sections import induced, runs_and_data
from robustgap.report.sections.sensitivity import lead, rests_on, tau_of
from robustgap.report.tables import as_text
from robustgap.results.columns import label
from robustgap.results.results_table import Unsupported

_TERMINAL_ROWS = 10


def summary(findings: Findings) -> Iterator[Block]:
    total = findings.total(findings.models)
    yield headline(findings)
    caveats = findings.caveats
    yield from (f"Note on {label(m)}: {caveats[m]}." for m in total.index[:3] if m in caveats)
    tested = total[total["ci_low"].notna()]
    if len(tested) > 1:
        yield (
            f"The 95% interval excludes zero for {excludes_zero(tested).sum()} of "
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
                    f"is {with_interval(row)}."
                )


def headline(findings: Findings) -> str:
    models, total = findings.models, findings.total(findings.models)
    ranked, size = total[total["value"].notna()], models.describe()
    if ranked.empty:
        return (
            f"No measure can be ranked from {size}. Ranking needs models that differ both "
            f"in a measure and in {models.target}."
        )
    best, name = ranked.iloc[0], label(ranked.index[0])
    finding = f"τ = {with_interval(best)}"
    if best["n"] < len(models):
        finding += f" on the {best['n']:,} models that have it"
    if np.isnan(best["ci_low"]):
        why = f"an interval needs {MIN_CLUSTERS} training runs"
        text = (
            f"In {size}, {name} has the strongest rank correlation with {models.target} "
            f"({finding}). Its uncertainty is unknown, because "
            f"{why if models.settings.bootstrap else 'bootstrap=0 turns intervals off'}."
        )
    elif not excludes_zero(ranked).any():
        text = (
            f"In {size}, no measure is shown to predict {models.target}: every 95% "
            f"interval includes zero. The strongest is {name}, with {finding}."
        )
    else:
        if tied := ties(findings):
            text = f"In {size}, no single measure leads. {name} has the highest |τ| with "
            text += f"{models.target}: {finding} (95% interval). {tied} "
        else:
            text = f"In {size}, of all measures, {name} predicts {models.target} best: "
            text += f"{finding} (95% interval). "
        if excludes_zero(best):
            direction = "larger" if best["value"] > 0 else "smaller"
            text += f"A larger value of {name} goes with a {direction} {models.target}. "
            text += _rests_on(findings, ranked.index[0], [] if tied else list(ranked.index[1:]))
        else:
            text += "That interval includes zero."
    return f"{text.strip()} {against_baseline(findings)}".strip()


def _rests_on(findings: Findings, best: str, rivals: list[str]) -> str:
    """Whether one level carries the best measure's tau, or else its lead over the `rivals`."""
    models = findings.models
    text = rests_on(models, tau_of(best), "Its τ")
    if rivals and not text:
        text = rests_on(models, lead(best, rivals), "Its lead over the second")
    return text


def ties(findings: Findings) -> str:
    total = findings.total(findings.models)
    tested = total[total["ci_low"].notna()]
    tied = [
        f"{label(str(name))} ({fixed(row['value'])})"
        for name, row in tested.iloc[1:].iterrows()
        if not correlation.lead(tested.iloc[0], row)[0] > 0
    ]
    return f"{label(tested.index[0])} ties with {join_words(tied, 4)}." if tied else ""


def against_baseline(findings: Findings) -> str:
    total, baseline = findings.total(findings.models), findings.baseline
    if baseline is None:
        return ""
    name = f"the baseline, {label(str(baseline.name))}, which has τ = {with_interval(baseline)}"
    others = total[total["ci_low"].notna() & (total.index != baseline.name)]
    if others.empty or np.isnan(baseline["ci_low"]):
        return f"Compare this with {name}."
    leads = {str(m): correlation.lead(row, baseline) for m, row in others.iterrows()}
    if better := [measure for measure, (low, _) in leads.items() if low > 0]:
        effect = lead(better[0], [str(baseline.name)])
        rests = rests_on(findings.models, effect, f"The lead of {label(better[0])}")
        verb = "beats" if len(better) == 1 else "beat"
        return f"{join_words(map(label, better), 4)} {verb} {name}. {rests}".strip()
    if tied := [label(measure) for measure, (_, high) in leads.items() if high >= 0]:
        return f"No measure beats {name}. The baseline ties with {join_words(tied, 3)}."
    return f"No measure beats {name}. The baseline beats every measure."


def _by_factor(findings: Findings, tested: pd.DataFrame) -> Iterator[str]:
    """Name the measures whose tau keeps its sign when only one factor changes."""
    psi = findings.get(correlation.psi, findings.models)
    factors = list(dict.fromkeys(psi.loc[psi["ci_low"].notna(), "factor"]))
    if not factors:
        return
    psi = psi[psi["factor"].isin(factors)]
    direction = psi["measure"].map(np.sign(tested["value"]))
    holds = excludes_zero(psi) & (np.sign(psi["value"]) == direction)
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
    if (baseline := findings.baseline) is not None:
        row = baseline.to_frame(f"{baseline.name} (baseline)").T.infer_objects()
        above = total["value"].abs().ge(abs(baseline["value"])).cummin()
        total = pd.concat([total[above], row.assign(leads=np.nan), total[~above]])
        total = total.drop(index=baseline.name, errors="ignore")
    x_title = f"total τ with {plots.short(models.target)}"
    yield plots.taus("ranking", f"{caption}. {facts}", {x_title: {"": total}})
    columns = [
        measure_column(total),
        estimate_column("total τ", total),
        Column("strongest (%)", list(100 * total["leads"]), 0),
        Column("n", list(total["n"]), 0),
    ]
    legend = "Strongest is the share of resamples in which no other measure has a larger |τ|."
    legend += " Two τ tie if the 95% interval of the difference of their |τ| includes zero."
    yield Table("ranking", f"{caption}. {legend} {facts}", columns)


def by_level(findings: Findings) -> Iterator[Block]:
    models, tables = findings.models, dict[str, Table]()
    within = findings.get(correlation.within, models).dropna(subset="value")
    for level, inside in correlation.level_rows(models):
        rows = within[within["factor"] == level].set_index("measure")
        if not (rows["statistic"] == "within").any() or len(set(models.runs[inside])) < MIN_RUNS:
            continue
        rows = rows.sort_values("value", key=abs, ascending=False, kind="stable")
        rows = rows.rename(index={models.settings.control: f"{models.settings.control} (baseline)"})
        columns = [
            measure_column(rows),
            estimate_column("τ", rows),
            Column("n", list(rows["n"]), 0),
        ]
        caption = (
            f"The ranking among the models with {level}: τ with {models.target}, and its 95% "
            f"interval. {findings.facts(models.rows(inside))}"
        )
        # The number keeps apart levels that differ only in letters that a file name lacks.
        name = f"within_{len(tables) + 1}_{re.sub('[^A-Za-z0-9]+', '_', level)[:60]}"
        tables[level] = Table(name, caption, columns)
    if tables:
        yield TableChoice("Ranking among", tables)


def few_runs(findings: Findings) -> Iterator[str | Table]:
    """In place of a ranking, the values of each model."""
    rows = findings.rows
    yield (
        f"No measure can be ranked from {findings.models.describe()}. A ranking needs at least "
        f"{MIN_RUNS} finished runs, as a study with 'grid.seed=[0,1,2,3]' has."
    )
    if len(rows):
        errors = [n for n, c in rows.schema.items() if c.role == "error" and rows.has(n)]
        names = [plots.axis_title(rows, name) for name in (*errors, *rows.measures)]
        columns = [Column("model", names)]
        shown = [key for key in (*rows.varied, "seed") if rows.levels[key].nunique() > 1]
        for at, levels in enumerate(rows.levels.to_dict("records")):
            title = " ".join(f"{key}={levels[key]}" for key in dict.fromkeys(shown) if levels[key])
            values = [fixed(rows[name][at]) for name in errors]
            values += [f"{rows[name][at]:.4g}".replace("nan", DASH) for name in rows.measures]
            columns.append(Column(title or levels["run_id"], values))
        caption = f"The errors and measures of each model. {findings.facts(rows, tau=False)}"
        yield Table("models", caption, columns)


def terminal(findings: Findings, opening: Sequence[str] = ()) -> Iterator[str]:
    """The `opening` of a report on another question, and then the ranking."""
    yield from (line.replace("τ", "tau") for line in opening)
    if findings.induced:
        yield from as_text(induced.summary(findings), _TERMINAL_ROWS)
        return
    models, total = findings.models, findings.total(findings.models)
    ranked = total.dropna(subset="value")
    if findings.is_small:
        yield from as_text(few_runs(findings), _TERMINAL_ROWS)
    elif ranked.empty:
        yield headline(findings) if models.measures or not opening else ""
    else:
        rows = [("measure", "tau", "95% interval", "n")]
        for measure, row in ranked.head(_TERMINAL_ROWS).iterrows():
            value, _, interval = with_interval(row).partition(" ")
            rows.append((label(measure), value, interval or "-", f"{row['n']:,.0f}"))
        width = max(len(row[0]) for row in rows)
        yield f"Kendall's tau-{models.settings.tau} with {models.target}, {models.describe()}:"
        yield from (f"  {a:<{width}}  {b:>5}  {c:>14}  {d:>6}" for a, b, c, d in rows)
        if len(ranked) > _TERMINAL_ROWS:
            yield f"  and {len(ranked) - _TERMINAL_ROWS} more in the report"
        if unranked := [label(measure) for measure in total.index.drop(ranked.index)]:
            yield f"No tau (constant, or too few values): {join_words(unranked, 4)}."
        yield from (ties(findings), against_baseline(findings).replace("τ", "tau"))
    yield from (*models.notes, *runs_and_data.warnings(findings))
    yield from findings.study.notes if findings.study else ()
