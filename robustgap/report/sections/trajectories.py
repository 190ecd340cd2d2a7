"""Along training: which measures move with the target, and which forecast how a run ends."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from robustgap.analysis.stats import along_training, correlation
from robustgap.formatting import join_words, plural
from robustgap.report import plots
from robustgap.report.blocks import (
    Block,
    Column,
    Table,
    estimate_column,
    excludes_zero,
    fixed,
    with_interval,
)
from robustgap.report.findings import MIN_RUNS, Findings, censored
from robustgap.report.sections import sensitivity
from robustgap.results.columns import ACCURACY_LOST, label
from robustgap.results.results_table import ResultsTable, Unsupported

EPOCHS_SHOWN = 6
CURVES_SHOWN = 4
GOOD_TAU = 0.5  # three of four pairs of runs are then in the right order


def require_epochs(findings: Findings) -> ResultsTable:
    epochs = findings.epochs
    if epochs is None or epochs.is_last_epoch.all() or not epochs.has(epochs.target):
        raise Unsupported(
            f"Tracking, forecasts and the comparison at equal training error need "
            f"{findings.rows.target} at several epochs of a finished run."
        )
    return epochs


def facts(epochs: ResultsTable) -> str:
    runs = plural(epochs.levels["run_id"].nunique(), "run")
    return f"n = {runs}, measured at {plural(len(set(epochs['epoch'])), 'epoch')}."


def accuracy_name(epochs: ResultsTable) -> str:
    return "robust test accuracy" if along_training.is_attacked(epochs) else "test accuracy"


def tracking(findings: Findings) -> Iterator[Block]:
    epochs = require_epochs(findings)
    taus = findings.get(along_training.tracking, epochs).set_index("measure")
    taus = taus.loc[taus["value"].abs().sort_values(ascending=False, kind="stable").index]
    measures, baseline = taus.drop(index="epoch").dropna(subset="value"), taus.loc["epoch"]
    if measures.empty:
        raise Unsupported(f"No measure changes within a run in which {epochs.target} changes.")
    best, better, rests = measures.index[0], _winners(measures, [baseline]), ""
    if better:
        lead = partial(_tracking_lead, better[0])
        rests = sensitivity.rests_on(epochs, lead, f"The lead of {label(better[0])}")
    yield (
        f"Within a run, {label(best)} follows {epochs.target} most closely: its mean "
        f"τ is {with_interval(measures.iloc[0])}. The baseline is the epoch itself, which has "
        f"{with_interval(baseline)}. {_beat(better, 'the epoch')} {rests}"
    ).strip()
    if count := censored(epochs, best):
        yield f"{label(best)} is censored in {count:,} of its {len(epochs):,} values."
    interval = ", with a 95% interval" if measures["ci_low"].notna().any() else ""
    if not interval:
        yield "These values have no interval, so the order of the measures may be due to chance."
    taus = taus.rename(index={"epoch": "epoch (baseline)"})
    caption = (
        f"Kendall's tau-{epochs.settings.tau} with {epochs.target} along each run, as the mean "
        f"over runs{interval}. {facts(epochs)}"
    )
    yield plots.taus("tracking", caption, {"mean τ along a run": {"": taus}})
    columns = [
        Column("measure", list(map(label, taus.index))),
        estimate_column("mean τ", taus),
        Column("standard deviation", list(taus["std"]), 2),
        Column("runs", list(taus["n"]), 0),
    ]
    yield Table("tracking", caption, columns, "The same as a table")


def _tracking_lead(measure: str, epochs: ResultsTable) -> float:
    own, epoch = (along_training.run_taus(epochs, name) for name in (measure, "epoch"))
    return abs(pd.Series(own).mean()) - abs(pd.Series(epoch).mean())


def _winners(measures: pd.DataFrame, baselines: list[pd.Series]) -> list[str] | None:
    """The measures whose |tau| is above that of every baseline, or None if there is no interval."""
    baselines = [row for row in baselines if not np.isnan(row["value"])]
    leads = {
        str(measure): np.min([correlation.lead(row, other)[0] for other in baselines])
        for measure, row in measures.iterrows()
        if baselines
    }
    if np.isnan(list(leads.values())).all():
        return None
    return [measure for measure, low in leads.items() if low > 0]


def _beat(winners: list[str] | None, name: str) -> str:
    if winners is None:
        return ""
    verb = "beats" if len(winners) < 2 else "beat"
    return f"{join_words(map(label, winners), 4) or 'No measure'} {verb} {name}."


def _forecast_taus(findings: Findings, outcome: str) -> tuple[ResultsTable, pd.DataFrame]:
    early = along_training.with_outcome(require_epochs(findings), outcome)
    taus = findings.get(along_training.forecast, early)
    # If nearly all runs end alike, every resample that has a tau has the same sign.
    counts = early.numbers[early.target].groupby(early.runs).first().value_counts()
    differing = counts.sum() - counts.max() + 1
    if taus["value"].isna().all() or min(taus["n"].max(), differing) < MIN_RUNS:
        raise Unsupported(f"A forecast of {early.target} needs {MIN_RUNS} runs that differ in it.")
    return early, taus


def earliest(findings: Findings) -> str:
    """From which epoch on one column forecasts the last target well, or '' if none can be tried."""
    try:
        early, taus = _forecast_taus(findings, findings.rows.target)
    except Unsupported:
        return ""
    if taus["ci_low"].isna().all():
        return f"Without intervals, it is unknown how early the {early.target} can be forecast."
    # It must stay good, because among many columns and epochs one is often good by chance.
    taus = taus.dropna(subset="value").sort_values("epoch", ascending=False, kind="stable")
    sign = np.sign(taus.groupby("measure")["value"].transform("first"))
    is_good = excludes_zero(taus) & (taus["value"] * sign >= GOOD_TAU)
    good = taus[is_good.groupby(taus["measure"]).cummin()]
    if good.empty:
        return (
            f"Nothing is shown to forecast the {early.target}: in these {taus['n'].max():,} runs, "
            f"no |τ| stays at {GOOD_TAU} or more with an interval that excludes zero."
        )
    first = good[good["epoch"] == good["epoch"].min()]
    row = first.loc[first["value"].abs().idxmax()]
    text = (
        f"The {early.target} can be forecast from epoch {row['epoch']:g} on: "
        f"{label(row['measure'])} at that epoch has τ = {with_interval(row)} with it, and keeps "
        f"|τ| ≥ {GOOD_TAU} from then on."
    )
    then = early.rows(early["epoch"] == row["epoch"])
    rests = sensitivity.rests_on(then, sensitivity.tau_of(row["measure"]), "That τ")
    return " ".join(filter(None, [text, _censored(then, [row["measure"]]), rests]))


def forecasts(findings: Findings) -> Iterator[Block]:
    epochs = require_epochs(findings)
    ends = np.unique(epochs["epoch"][epochs.is_last_epoch])
    blocks = list(_forecast(findings, epochs.target, f"the last {epochs.target}", "forecast"))
    yield (
        "A forecast ranks the runs by a measure at one epoch, and is compared with how they end. "
        "It uses nothing from a later epoch. The intervals are not corrected for trying many "
        "measures at many epochs."
    )
    if len(ends) > 1:
        yield (
            f"The runs end at different epochs, from {ends[0]:g} to {ends[-1]:g}. Each run's own "
            "last row is its outcome, and a run is left out of the epochs that it did not outlast. "
            "The forecasts stop when fewer than half of the runs are left."
        )
    yield from blocks


def loss_forecasts(findings: Findings) -> Iterator[Block]:
    epochs = require_epochs(findings)
    if epochs.has(ACCURACY_LOST) or along_training.accuracy_column(epochs):
        start = "the best checkpoint" if epochs.has(ACCURACY_LOST) else "the best epoch"
        lost = f"the {accuracy_name(epochs)} that is lost from {start} to the end"
        yield from _forecast(findings, ACCURACY_LOST, lost, "forecast_accuracy_lost")


def _forecast(findings: Findings, outcome: str, words: str, name: str) -> Iterator[Block]:
    epochs = require_epochs(findings)
    early, taus = _forecast_taus(findings, outcome)
    shown = known = taus.loc[taus["value"].notna(), "epoch"].unique()
    if len(known) > EPOCHS_SHOWN:  # mostly early ones, at which a forecast still saves time
        shown = known[np.unique(np.geomspace(1, len(known), EPOCHS_SHOWN).round().astype(int)) - 1]
    at = {epoch: taus[taus["epoch"] == epoch].set_index("measure") for epoch in shown}
    rows_at = {epoch: early.rows(early["epoch"] == epoch) for epoch in shown}
    baselines = along_training.baselines(epochs)
    titles = {m: label(m) for m in early.measures} | {
        m: f"{m} so far (baseline)" for m in baselines
    }
    strength = taus["value"].abs().groupby(taus["measure"], sort=False).mean()
    order = list(strength.sort_values(ascending=False, kind="stable").index)

    yield f"Forecasts of {words}:"
    yield from (_sentence(rows_at[epoch], at[epoch], baselines) for epoch in shown)
    caption = (
        f"Kendall's tau-{epochs.settings.tau} across runs between a measure at one epoch and "
        f"{words}, with 95% intervals. {facts(epochs)}"
    )
    strongest = [m for m in order if m not in baselines and strength[m] >= 0][:CURVES_SHOWN]
    charts = []
    for measure in (*strongest, *baselines):
        rows = taus[taus["measure"] == measure].set_index("epoch")
        band = rows["ci_low"], rows["ci_high"]
        line = plots.Line(rows["value"], band, is_reference=measure in baselines)
        charts.append(
            plots.Chart(plots.short(titles[measure], 38), "τ with the outcome", {"": line})
        )
    key = "The panels show the measures with the highest mean |τ|, and the baselines in grey."
    yield plots.curves(name, f"{caption} {key}", charts, ylim=(-1.03, 1.03))
    columns = [Column("measure", [titles[measure] for measure in order])]
    columns += [estimate_column(f"epoch {epoch:g}", at[epoch].loc[order]) for epoch in shown]
    more = " correlations.csv has the other epochs." if len(known) > len(shown) else ""
    for measure in order:
        counts = {epoch: censored(rows, measure) for epoch, rows in rows_at.items()}
        if any(counts.values()):
            each = (f"{n:,} of {len(rows_at[e]):,} runs at epoch {e:g}" for e, n in counts.items())
            more += f" {label(measure)} is censored in {join_words(each)}."
    yield Table(name, caption + more, columns, "All measures")


def _censored(then: ResultsTable, measures: Iterable[str]) -> str:
    return " ".join(
        f"{label(measure)} is censored in {count:,} of {len(then):,} runs at that epoch."
        for measure in dict.fromkeys(measures)
        if (count := censored(then, measure))
    )


def _sentence(then: ResultsTable, taus: pd.DataFrame, baselines: list[str]) -> str:
    """What the measures forecast at the one epoch that `then` holds."""
    name = "both baselines" if len(baselines) > 1 else "the baseline"

    def ranked(taus: pd.DataFrame) -> tuple[pd.DataFrame, list[str] | None]:
        measures = taus.drop(index=baselines).dropna(subset="value")
        measures = measures.sort_values("value", key=abs, ascending=False, kind="stable")
        return measures, _winners(measures, [taus.loc[baseline] for baseline in baselines])

    def verdict(rest: ResultsTable) -> str:
        beat = _beat(ranked(correlation.total(rest).set_index("measure"))[1], name)
        return beat and f"Then {beat.replace('No measure', 'no measure', 1)}"

    (measures, winners), start = ranked(taus), f"At epoch {then['epoch'][0]:g},"
    if measures.empty:
        sentences = [f"{start} no measure has a τ."]
    else:
        best = measures.iloc[0]
        sentences = [f"{start} {label(str(best.name))} has the highest |τ|: {with_interval(best)}."]
        if not np.isnan(best["ci_low"]) and not excludes_zero(best):
            sentences.append("That interval includes zero.")
    known = taus["value"][baselines].dropna()
    if so_far := join_words(f"{key} has {fixed(value)}" for key, value in known.items()):
        sentences.append(f"At that epoch, {so_far}.")
    sentences.append(_beat(winners, name))
    if winners:
        lead, what = sensitivity.lead(winners[0], baselines), f"The lead of {label(winners[0])}"
        sentences.append(sensitivity.rests_on(then, lead, what, verdict))
    sentences.append(_censored(then, [*measures.index[:1], *(winners or [])[:4]]))
    return " ".join(filter(None, sentences))
