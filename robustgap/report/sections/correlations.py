"""Tables of psi, pi and total tau, and three stricter tests that Kim et al. do not run."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from robustgap.analysis.stats import correlation, signs
from robustgap.analysis.stats.mutual_information import cmi
from robustgap.formatting import join_words
from robustgap.report import plots
from robustgap.report.blocks import Block, Column, Table, estimate_column, measure_column
from robustgap.report.findings import Findings
from robustgap.results.results_table import ResultsTable, Unsupported
from robustgap.results.study_table import format_range

_KINDS = {
    "psi": (correlation.psi, "ψ", "groups of models that differ only in the column's factor"),
    "pi": (correlation.pi, "π", "the levels of the column's factor"),
}


def _require_values(frame: pd.DataFrame, what: str, models: ResultsTable) -> None:
    if frame["value"].isna().all():
        raise Unsupported(
            f"{what} cannot be computed from {models.describe()}. It needs models that differ "
            f"both in a measure and in {models.target}."
        )


def by_factor(findings: Findings) -> Iterator[Block]:
    models = findings.models
    correlation.require_factors(models)
    yield (
        "A measure can get a high total τ just by tracking one influential factor. ψ shows whether "
        "the measure follows the target when only the column's factor changes. π shows whether it "
        "follows the target when that factor is held fixed and all others vary."
    )
    yield from _factor_tables(findings, models, "")


def among_robust(findings: Findings) -> Iterator[Block]:
    models = findings.models
    robust = models.robust()
    _require_values(findings.total(robust), "τ", robust)
    if len(robust) == len(models):
        yield f"Every model has {robust.robust_rule}, so the condition changes nothing."
        correlation.require_factors(models)
        for statistic, _, _ in _KINDS.values():
            findings.get(statistic, robust)
        return
    yield (
        f"{len(robust):,} of the {len(models):,} models have {robust.robust_rule}. Models "
        "that never became robust can create or hide a correlation, so they are left out here."
    )
    sides = {"all models": models, robust.robust_rule: robust}
    caption = f"Total τ with {models.target} among all models and among the robust ones"
    yield from _side_by_side(findings, "robust_models", caption, sides)
    yield from _factor_tables(findings, robust, "_robust")


def second_target(findings: Findings) -> Iterator[Block]:
    models, second = findings.models, findings.second()
    _require_values(findings.total(second), "τ", second)
    yield f"A measure that predicts {models.target} does not always predict {second.target}."
    caption = f"Total τ with {models.target} and with {second.target}"
    sides = {models.target: models, second.target: second}
    yield from _side_by_side(findings, "two_targets", caption, sides)
    yield from _factor_tables(findings, second, "_second_target")


def second_target_among_robust(findings: Findings) -> Iterator[Block]:
    # If the baseline or the second target is missing, an earlier section has already said so.
    if findings.rows.has(findings.rows.settings.baseline) and findings.has_second:
        robust = findings.second().robust()
        _require_values(findings.total(robust), "τ", robust)
        yield from _factor_tables(findings, robust, "_second_target_robust")


def _side_by_side(
    findings: Findings, name: str, caption: str, sides: dict[str, ResultsTable]
) -> Iterator[Block]:
    totals = {title: findings.total(models) for title, models in sides.items()}
    first, second = sides.values()
    caption += ", with 95% intervals."
    if len(second) != len(first):
        caption += f" The second series has {len(second):,} models."
    caption += f" {findings.facts(first)}"
    yield plots.taus(name, caption, {"total τ": totals})
    columns = [measure_column(findings.total(first))]
    for title, total in totals.items():
        columns += [estimate_column(title, total), Column(f"n ({title})", list(total["n"]), 0)]
    yield Table(name, caption, columns, folded="The same as a table")


def _factor_tables(findings: Findings, models: ResultsTable, suffix: str) -> Iterator[Block]:
    """The tables of psi and pi. Those with a suffix are secondary, so the page folds them."""
    if not models.factors:
        return
    total = findings.total(models)
    if (single := [f for f in models.factors if f not in models.varied]) and len(models) > 1:
        subject = "the robust models" if models.condition else "the models"
        yield f"There is no ψ or π for {join_words(single)}, because {subject} have only one level."
    for kind, (statistic, symbol, groups) in _KINDS.items():
        frame = findings.get(statistic, models)
        frame = frame[frame["factor"].isin(models.varied)]
        if frame["value"].isna().all():
            yield (
                f"{symbol} cannot be computed. It is an average over {groups}, and none of those "
                f"contains two models that differ in a measure and in {models.target}."
            )
            continue
        columns = [measure_column(total)]
        for factor in models.varied:
            part = frame[frame["factor"] == factor].set_index("measure").loc[total.index]
            column = estimate_column(factor, part)
            column = replace(column, std=list(part["std"]), n=list(part["n"]))
            columns.append(column if kind == "psi" else replace(column, low=None, high=None))
        columns.append(Column("total τ", list(total["value"]), 2, scale=(0, 1)))
        caption = (
            f"{symbol} with {models.target}: mean ± standard deviation of τ over {groups} "
            f"({format_range(frame['n'])} per cell). A dash means that no τ is defined."
        )
        if kind == "psi":
            caption += " In bold cells, the 95% interval of the mean excludes zero."
            unsure = frame.loc[frame["value"].notna() & frame["ci_low"].isna(), "factor"].unique()
            if len(unsure):
                why = "too few independent groups" if models.settings.bootstrap else "bootstrap=0"
                caption += f" For {join_words(unsure)}, some or all cells have no interval ({why})."
        among = f" among models with {models.robust_rule}" if models.condition else ""
        folded = f"{symbol} with {models.target}{among}" if suffix else ""
        yield Table(kind + suffix, f"{caption} {findings.facts(models)}", columns, folded)


def partial(findings: Findings) -> Iterator[Block]:
    models, control = findings.models, findings.models.settings.control
    frame = findings.get(correlation.partial, models).set_index("measure").loc[findings.order]
    _require_values(frame, "Partial τ", models)
    yield (
        f"A measure can correlate with {models.target} merely by tracking {control}. Partial τ "
        f"corrects for that only in part: a noisy copy of {control} can keep a value well above "
        "zero. So a drop from total τ is informative, but what remains proves nothing."
    )
    columns = [
        measure_column(frame),
        estimate_column("total τ", findings.total(models)),
        estimate_column("partial τ", frame),
        Column("n", list(frame["n"]), 0),
    ]
    caption = f"Kendall's partial τ with {models.target} given {control}, with 95% intervals."
    yield Table("partial_tau", f"{caption} {findings.facts(models)}", columns)


def information(findings: Findings) -> Iterator[Block]:
    models = findings.models
    frame = findings.get(cmi, models).set_index("measure")
    _require_values(frame, "Conditional mutual information", models)
    frame = frame.sort_values("value", ascending=False, kind="stable")
    given = frame["given"].replace("", "no factor")
    columns = [
        measure_column(frame),
        Column("score", list(frame["value"]), 3, scale=(0, 1)),
        Column("lowest given", list(given.where(frame["value"].notna(), ""))),
        Column("n", list(frame["n"]), 0),
    ]
    caption = (
        "Conditional mutual information (Jiang et al. 2020): the share of the uncertainty about "
        f"which of two models has the larger {models.target} that the measure removes. The score "
        "is the lowest value given any set of up to two factors. It ignores the direction of the "
        f"effect, and is too high when there are few models. {findings.facts(models, tau=False)}"
    )
    yield Table("mutual_information", caption, columns)


def sign_error(findings: Findings) -> Iterator[Block]:
    models = findings.models
    frame = findings.get(signs.sign_error, models)
    values = frame.pivot(index="measure", columns="statistic", values="value")
    values = values.sort_values("sign_error_mean", kind="stable")
    titles = {"mean": "mean", "p90": "90th percentile", "max": "maximum"}
    columns = [measure_column(values)]
    for key, title in titles.items():
        columns.append(Column(title, list(values[f"sign_error_{key}"]), 2, scale=(0.5, 0)))
    counts = frame.groupby("measure")["n"].max()[values.index]
    columns.append(Column("environments", list(counts), 0))
    caption = (
        "Robust sign-error (Dziugaite et al. 2020). An environment is a pair of configurations "
        f"that differ in one factor. At 0 the measure always rises with {models.target}, at 1 it "
        "always falls, and at 0.5 it is uninformative. Environments with fewer than "
        f"{signs.MIN_SAMPLES} effective samples are left out. {findings.facts(models, tau=False)}"
    )
    yield Table("sign_error", caption, columns)
