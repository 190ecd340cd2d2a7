"""The answer and the tables of a study of induced distributions."""

from collections.abc import Callable, Iterator

import pandas as pd

from robustgap.analysis.stats import along_training
from robustgap.formatting import plural
from robustgap.report.blocks import Block, Column, Table, fixed, mean_column
from robustgap.report.findings import Findings
from robustgap.report.sections.runs_and_data import problem_columns
from robustgap.results.induced_table import ELD, FITTED, SERIES, InducedResults
from robustgap.results.results_table import Unsupported
from robustgap.results.study_table import Problem

STEADY = 0.5
TERMS = {
    "bound_dispersion": "2β √(ELD / m)",
    "bound_radius": "2 (β √d eps + B) / √m",
    "bound_confidence": "2B √(ln(1/t) / 2m)",
}


def per_setting(
    part: Callable[[Findings, pd.DataFrame, str], Iterator[Block]],
) -> Callable[[Findings], Iterator[Block]]:
    """Repeat a part for the rows of each setting of the grid, with a suffix for its files."""

    def repeated(findings: Findings) -> Iterator[Block]:
        for number, (setting, rows) in enumerate(findings.require_induced().settings().items(), 1):
            if setting:
                yield f"With {setting}:"
            try:
                yield from part(findings, rows, f"_{number}" if setting else "")
            except Unsupported as reason:
                yield str(reason)

    return repeated


def summary(findings: Findings) -> Iterator[str | Table]:
    result, variant = findings.require_induced(), findings.rows.settings.tau
    taus = along_training.trends(result.table, variant)
    yield _answer(result, taus)
    yield from _caveats(result)
    pairs = zip(taus["measure"], taus["target"], strict=True)
    names = dict.fromkeys(f"{SERIES.get(a, a)} and {SERIES[b]}" for a, b in pairs)
    columns = [Column("series", list(names))]
    for epochs, title in ("trained", "without epoch 0"), ("all", "all kept epochs"):
        part = taus[taus["epochs"] == epochs]
        value, std, n = (part[key].tolist() for key in ("value", "std", "n"))
        columns.append(Column(title, value, 2, std=std, n=n, scale=(0, 1)))
    caption = (
        f"Kendall's tau-{variant} along each run, as mean ± sample standard deviation over "
        f"{plural(taus['n'].max(), 'run')}. An IDE is standard training on data that was attacked "
        "at a kept epoch. The ELD is the expected local dispersion of that attack. Any two series "
        "that change steadily with the epoch are correlated, so this does not show that one causes "
        "the other."
    )
    yield Table("correlations", caption, columns)


def _answer(result: InducedResults, taus: pd.DataFrame) -> str:
    """Which of the three series rise over the trained epochs, and what that shows."""
    trends = taus[(taus["epochs"] == "trained") & (taus["measure"] == "epoch")]
    trends = trends.dropna(subset="value").set_index("target")["value"]
    trained = result.table[result.table["epoch"] > 0]
    if len(trends) < len(SERIES) or trained["epoch"].nunique() < 3:
        return (
            "There is no answer yet. It needs the robust gap, the IDE test error and the ELD at "
            "three or more trained epochs, with values that differ."
        )
    parts = []
    for name, title in SERIES.items():
        means = trained.groupby("epoch")[name].mean().dropna()
        verb = "rises" if trends[name] > 0 else "falls"
        verb = verb if abs(trends[name]) >= STEADY else "has no steady trend"
        parts.append(
            f"The {title} {verb}: from {means.iloc[0]:.3g} at epoch {means.index[0]} to "
            f"{means.iloc[-1]:.3g} at epoch {means.index[-1]} (tau {fixed(trends[name])})."
        )
    rising = (trends >= STEADY).sum()
    opening = {
        0: "No, none of the three rises steadily during adversarial training.",
        len(SERIES): "Yes, all three rise during adversarial training.",
    }.get(rising, "Only in part.")
    rule = f"A trend counts as steady if its mean tau with the epoch is beyond ±{STEADY}."
    return " ".join([opening, *parts, rule])


def _caveats(result: InducedResults) -> Iterator[str]:
    table = result.table
    done = len(table.dropna(subset=["gap", "ide_test_error", "control_test_error"]))
    if done < len(table):
        yield f"The study is incomplete: {done} of {len(table)} kept epochs have all their runs."
    if unfitted := (table["flags"] != "").sum():
        yield (
            f"{unfitted} of {table['ide_train_error'].count()} IDEs ended above {FITTED:g}% "
            "training error, but the paper's claim assumes about 0. Raise induced.epochs."
        )
    yield from result.study.notes
    for name, caveat in result.study.caveats.items():
        yield f"{name}: {caveat}."


def by_epoch(findings: Findings, rows: pd.DataFrame, suffix: str) -> Iterator[Block]:
    result = findings.require_induced()
    titles = {
        "train_robust_error": "adv. training error",
        "gap": "robust gap",
        "ide_train_error": "IDE training error",
        "ide_test_error": "IDE test error",
        "ide_gap": "IDE gap",
        ELD: "ELD",
    }
    groups = rows.groupby("epoch")
    columns = [Column("epoch", list(groups.groups), 0)]
    for name, title in titles.items():
        samples = (group[name] for _, group in groups)
        columns.append(mean_column(title, samples, 3 if name == ELD else 1))
    control = rows.drop_duplicates("control_run_id")
    caption = (
        f"Mean ± sample standard deviation over up to {plural(rows['seed'].nunique(), 'seed')}. "
        f"Errors are in percent, and gaps in points. {result.study.attack}. On clean data, the "
        "same standard training has "
        f"{fixed(control['control_train_error'].mean(), 1)}% training error and "
        f"{fixed(control['control_test_error'].mean(), 1)}% test error."
    )
    yield Table(f"by_epoch{suffix}", caption, columns)


def bound(findings: Findings, rows: pd.DataFrame, suffix: str) -> Iterator[Block]:
    result = findings.require_induced()
    stored = result.dispersions.get(ELD, {})
    details = pd.DataFrame([stored[i].details for i in rows.index if i in stored])
    if details.empty:
        raise Unsupported(f"The terms of the bound need the measure {ELD}, which no model has yet.")
    means = details.groupby(rows.loc[rows.index.isin(stored), "epoch"].to_numpy()).mean()
    columns = [Column("epoch", means.index.tolist(), 0)]
    columns += [Column(title, means[term].tolist(), 4) for term, title in TERMS.items()]
    columns.append(Column("sum", means[list(TERMS)].sum(axis=1).tolist(), 4))
    measured = rows[rows.index.isin(stored)].groupby("epoch")[["ide_gap", "gap"]].mean() / 100
    columns.append(Column("measured IDE gap", measured["ide_gap"].tolist(), 4))
    columns.append(Column("measured robust gap", measured["gap"].tolist(), 4))
    assumed = details.iloc[0]
    caption = (
        "The terms of the bound on the gap in loss, as means over seeds. They depend on "
        "assumed values, which are not measured: a loss that is β-Lipschitz with β = "
        f"{assumed['lipschitz']:g} and at most B = {assumed['loss_bound']:g}, and a failure "
        f"probability t = {assumed['failure_probability']:g}. The measured gaps are in error, as "
        "fractions. The error is not a Lipschitz loss, so a gap above the sum does not refute the "
        "bound. It shows that the assumed β does not describe the error."
    )
    yield Table(f"bound{suffix}", caption, columns)


def runs(findings: Findings) -> Iterator[Block]:
    result = findings.require_induced()
    problems = list(result.study.problems)
    for row in result.table[result.table["flags"] != ""].itertuples():
        label = f"role=ide parent={row.run_id} epoch={row.epoch}"
        detail = f"{row.ide_train_error:.1f}% error"
        problems.append(Problem(row.ide_run_id, label, "not fitted", detail))
    if problems:
        yield Table("problems", "Runs with problems.", problem_columns(problems))
    else:
        yield f"No run is missing or diverged, and every IDE ended within {FITTED:g}% of 0 error."
