"""Tests that Kim et al. do not run: partial tau, mutual information and sign-error."""

from collections.abc import Iterator

from robustgap.analysis.stats import correlation, signs
from robustgap.analysis.stats.mutual_information import cmi
from robustgap.report.blocks import Block, Column, Table
from robustgap.report.findings import (
    Findings,
    count_column,
    estimate_column,
    measure_column,
    require_values,
)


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
