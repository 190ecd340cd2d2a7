"""Tables of psi, pi and total tau, and three stricter tests that Kim et al. do not run."""

from collections.abc import Iterator
from dataclasses import replace

from robustgap.analysis.results_table import ResultsTable
from robustgap.analysis.stats import correlation, signs
from robustgap.analysis.stats.mutual_information import cmi
from robustgap.formatting import join_words
from robustgap.report import plots
from robustgap.report.blocks import Block, Column, Table
from robustgap.report.findings import (
    Findings,
    count_column,
    estimate_column,
    measure_column,
    require_values,
    robust_condition,
)

_KINDS = {
    "psi": (correlation.psi, "ψ", "groups of models that differ only in the column's factor"),
    "pi": (correlation.pi, "π", "the levels of the column's factor"),
}


def by_factor(findings: Findings) -> Iterator[Block]:
    models = findings.models
    correlation.require_factors(models)
    yield (
        "A measure can earn a high total τ by tracking one influential factor. ψ shows whether it "
        "follows the target when only the column's factor changes; π, whether it still does when "
        "that factor is held fixed and all others vary."
    )
    yield from _factor_tables(findings, models, "", fold=())


def among_robust(findings: Findings) -> Iterator[Block]:
    models = findings.models
    robust = models.robust()
    require_values(findings.total(robust), "τ", robust)
    if len(robust) == len(models):
        yield f"Every model has {robust_condition(robust)}, so the condition changes nothing."
        correlation.require_factors(models)
        for statistic, _, _ in _KINDS.values():
            findings.get(statistic, robust)
        return
    yield (
        f"{len(robust):,} of the {len(models):,} models have {robust_condition(robust)}. Models "
        "that never became robust can create or hide a correlation, so they are left out here."
    )
    sides = {"all models": models, robust_condition(robust): robust}
    caption = f"Total τ with {models.target} among all models and among the robust ones"
    yield from _side_by_side(findings, "robust_models", caption, sides)
    yield from _factor_tables(findings, robust, "_robust", fold=("psi", "pi"))


def second_target(findings: Findings) -> Iterator[Block]:
    models, second = findings.models, findings.second()
    require_values(findings.total(second), "τ", second)
    yield f"A measure that ranks {models.target} need not rank {second.target}."
    caption = f"Total τ with {models.target} and with {second.target}"
    sides = {models.target: models, second.target: second}
    yield from _side_by_side(findings, "two_targets", caption, sides)
    yield from _factor_tables(findings, second, "_second_target", fold=("psi", "pi"))


def second_target_among_robust(findings: Findings) -> Iterator[Block]:
    rows, settings = findings.rows, findings.rows.settings
    # Other parts of the report have already said which of the two is lacking.
    if rows.has(settings.baseline) and findings.has_second:
        robust = findings.second().robust()
        require_values(findings.total(robust), "τ", robust)
        yield from _factor_tables(findings, robust, "_second_target_robust", ("psi", "pi"))


def _side_by_side(
    findings: Findings, name: str, caption: str, sides: dict[str, ResultsTable]
) -> Iterator[Block]:
    totals = {title: findings.total(models) for title, models in sides.items()}
    first, second = sides.values()
    caption += ", with 95% intervals."
    if len(second) != len(first):
        caption += f" The second series has {len(second):,} models."
    caption += f" {findings.facts(first)}"
    yield plots.taus(name, caption, totals, "total τ")
    columns = [measure_column(findings.total(first))]
    for title, total in totals.items():
        columns += [estimate_column(title, total), count_column(f"n ({title})", total["n"])]
    yield Table(name, caption, columns, folded="The same as a table")


def _factor_tables(
    findings: Findings, models: ResultsTable, suffix: str, fold: tuple[str, ...]
) -> Iterator[Block]:
    if not models.factors:
        return
    total = findings.total(models)
    if (single := [f for f in models.factors if f not in models.varied]) and len(models) > 1:
        who = "the robust models" if models.condition else "the models"
        yield f"There is no ψ or π for {join_words(single)}, where {who} have only one level."
    for kind, (statistic, symbol, groups) in _KINDS.items():
        frame = findings.get(statistic, models)
        frame = frame[frame["factor"].isin(models.varied)]
        if frame["value"].isna().all():
            yield (
                f"{symbol} cannot be computed: it is an average over {groups}, and none of those "
                f"holds two models that differ in a measure and in {models.target}."
            )
            continue
        columns = [measure_column(total)]
        for factor in models.varied:
            part = frame[frame["factor"] == factor].set_index("measure").loc[total.index]
            value, std, n, low, high = (list(part[key]) for key in correlation.COLUMNS[3:])
            column = Column(factor, value, 2, std, n=n, scale=(0, 1))
            columns.append(replace(column, low=low, high=high) if kind == "psi" else column)
        columns.append(Column("total τ", list(total["value"]), 2, scale=(0, 1)))
        used = frame.loc[frame["n"] > 0, "n"]
        span = f"{used.min():,}" + (f" to {used.max():,}" if used.max() > used.min() else "")
        bold = " Bold: the 95% interval of the mean excludes zero." if kind == "psi" else ""
        unsure = frame.loc[frame["value"].notna() & frame["ci_low"].isna(), "factor"].unique()
        if bold and len(unsure):
            why = "too few independent groups" if models.settings.bootstrap else "bootstrap=0"
            bold += f" Under {join_words(unsure)}, some or all cells have no interval: {why}."
        caption = (
            f"{symbol} with {models.target}: mean ± standard deviation of τ over {groups} "
            f"({span} a cell).{bold} A dash: τ is undefined in all of them. "
            f"{findings.facts(models)}"
        )
        among = f" among models with {robust_condition(models)}" if models.condition else ""
        folded = f"{symbol} with {models.target}{among}" if kind in fold else ""
        yield Table(kind + suffix, caption, columns, folded)


def partial(findings: Findings) -> Iterator[Block]:
    models, control = findings.models, findings.models.settings.control
    frame = findings.get(correlation.partial, models).set_index("measure").loc[findings.order]
    require_values(frame, "Partial τ", models)
    yield (
        f"A measure can correlate with {models.target} merely by tracking {control}. Partial τ "
        "discounts that, though not fully: it can stay well above zero for a measure that is "
        f"only a noisy copy of {control}. A fall is informative; a remainder is no proof."
    )
    columns = [
        measure_column(frame),
        estimate_column("total τ", findings.total(models)),
        estimate_column("partial τ", frame),
        count_column("n", frame["n"]),
    ]
    caption = f"Kendall's partial τ with {models.target} given {control}, with 95% intervals."
    yield Table("partial_tau", f"{caption} {findings.facts(models)}", columns)


def information(findings: Findings) -> Iterator[Block]:
    models = findings.models
    frame = findings.get(cmi, models).set_index("measure")
    require_values(frame, "Conditional mutual information", models)
    frame = frame.sort_values("value", ascending=False, kind="stable")
    given = frame["given"].replace("", "no factor")
    columns = [
        measure_column(frame),
        Column("score", list(frame["value"]), 3, scale=(0, 1)),
        Column("lowest given", list(given.where(frame["value"].notna(), ""))),
        count_column("n", frame["n"]),
    ]
    caption = (
        "Conditional mutual information (Jiang et al. 2020): the share of the uncertainty about "
        f"which of two models has the larger {models.target} that the measure removes, at its "
        "lowest over conditioning on up to two factors. It ignores the direction, and few models "
        f"bias it upwards. {findings.facts(models, tau=False)}"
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
    columns.append(count_column("environments", frame.groupby("measure")["n"].max()[values.index]))
    caption = (
        "Robust sign-error (Dziugaite et al. 2020) over environments, each a pair of "
        f"configurations that differ in one factor. 0: the measure always rises with "
        f"{models.target}; 1: it always falls; 0.5: it says nothing. Environments with fewer than "
        f"{signs.MIN_SAMPLES} effective samples are left out. {findings.facts(models, tau=False)}"
    )
    yield Table("sign_error", caption, columns)
