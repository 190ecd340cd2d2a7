"""The notes under the comparison: how to read the table, and how its numbers were made."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from robustgap.formatting import join_words, plural
from robustgap.report.findings import Findings
from robustgap.results.study_table import StudyInfo, format_range, software
from robustgap.store.provenance import provenance

# A run's state or flag: its symbol, what happened, and what that means for the table.
MARKS = {
    "diverged": ("†", "diverged", "left out"),
    "chance": ("‡", "ended at chance level", "kept in the means; never bold for a gap or a tie"),
    "attack_failed": ("§", "failed the attack check", "PGD overrates their accuracy"),
    "outdated": ("¶", "used code that has changed since", "kept in the means"),
}
# The images behind each column of table.csv, in words.
IMAGES = {
    "test_robust_error": "{} test",
    "train_robust_error": "{} training for the gap",
    "test_audit_acc": "{} test for the audit",
    "test_autoattack_error": "{} test for AutoAttack",
    "val_robust_acc": "{} validation",
}


def title_of(findings: Findings, quantity: str, heading: bool = False) -> str:
    if quantity == "difference":
        return f"Δ {title_of(findings, findings.comparison.strongest, heading)}"
    if quantity == "robust":
        attacks = {attack.partition("-")[0] for attack in findings.values["attack"]}
        quantity = attacks.pop() if attacks in ({"PGD"}, {"APGD"}) else quantity
    return quantity[0].upper() + quantity[1:] if heading else quantity


def recorded(study: StudyInfo, runs: Iterable[str], fact: str) -> list[Any]:
    """The distinct values that these runs have of a fact."""
    found = (study.run_facts.get(run, {}).get(fact) for run in runs)
    return sorted({value for value in found if value is not None})


def notes(findings: Findings, symbols: bool) -> Iterator[str]:
    yield from _legend(findings, symbols)
    yield from _shortfalls(findings, symbols)
    yield from _method(findings)


def _legend(findings: Findings, symbols: bool) -> Iterator[str]:
    found, configurations = findings.comparison, findings.comparison.configurations
    has_seeds = found.most_seeds > 1
    seeds = format_range(found.seeds)
    yield f"Mean ± sample standard deviation over {seeds} seeds." if has_seeds else "1 seed."
    if pd.Series(configurations.conditions).duplicated().any():
        among = (
            " among rows with the same data and attack" if any(configurations.conditions) else ""
        )
        tie = " (the 95% interval of their paired difference includes 0)" if has_seeds else ""
        best = "the highest accuracy or smallest gap" + " (underlined)" * (symbols and has_seeds)
        yield f"Bold: {best}{among}, and any that ties with it{tie}."
    if found.is_reference.all():
        return
    references = [found.names[at] for at in np.unique(found.references[~found.is_reference])]
    reference = references[0]
    if len(references) > 1:
        has_validation = "validation" in found.values
        reference = "the reference that has most settings in common with the row"
        reference += " (the best on validation images, if several have)" * has_validation
    interval = ", with its 95% t interval (not corrected for several comparisons)" * has_seeds
    yield (
        f"Difference (Δ): {title_of(findings, found.strongest)} accuracy minus that of "
        f"{reference}, paired by seed{interval}."
    )


def _shortfalls(findings: Findings, symbols: bool) -> Iterator[str]:
    found, models = findings.comparison, findings.comparison.configurations.models
    runs = models["run_id"].nunique()
    for mark, (symbol, words, effect) in MARKS.items():
        if count := found.runs_with(mark).sum():
            start = f"{symbol}n: n of the row's runs" if symbols else "Some runs"
            yield f"{start} {words} ({count:,} of {runs:,} in all; {effect})."
    if missing := runs - found.seeds.sum() - found.runs_with("diverged").sum():
        yield f"Incomplete: {missing:,} of {plural(runs, 'run')} have no results yet."
    for attack, count in found.values.filter(["audit", "AutoAttack"]).count().items():
        if count < len(found.values):
            yield f"Only {count:,} of {len(found.values):,} models have the {attack} accuracy."


def _method(findings: Findings) -> Iterator[str]:
    rows, study = findings.rows, findings.study or StudyInfo()
    runs = rows.levels["run_id"].unique()
    notes = rows.table.reindex(columns=["epoch", "test_size"]).apply(pd.to_numeric, errors="coerce")
    is_last = findings.comparison.configurations.models["checkpoint"][: len(rows)] != "best"
    epochs = recorded(study, runs, "epochs") or _counts(notes["epoch"][is_last.to_numpy()])
    yield f"Epochs: {format_range(epochs) or 'not stated'}."
    if datasets := findings.values["dataset"]:
        yield f"Data: {join_words(datasets, 4)}."
    counts = {column: recorded(study, runs, column) for column in IMAGES}
    counts["test_robust_error"] = counts["test_robust_error"] or _counts(notes["test_size"])
    images = [IMAGES[column].format(format_range(n)) for column, n in counts.items() if n]
    yield f"Images: {', '.join(images) or 'not stated'}."
    yield findings.facts(rows, tau=False)
    ours, trained = software(provenance()), recorded(study, runs, "software")
    if trained in ([], [ours]):
        yield f"Made with {ours}."
    else:
        yield f"Trained with {join_words(trained, 4, ';')}. Table made with {ours}."


def _counts(cells: pd.Series) -> list[int]:
    return [int(count) for count in cells[np.isfinite(cells)]]


def command(findings: Findings) -> str:
    """The command that makes the table, with the analysis settings that change it."""
    settings = findings.rows.settings
    given = {"where": settings.where, "reference": settings.reference}
    given["factors"] = settings.factors and f"[{','.join(settings.factors)}]" or None
    given |= {f"roles.{role}": column for role, column in settings.roles.items()}
    arguments = [shlex.quote(f"{key}={value}") for key, value in given.items() if value]
    return " ".join([findings.command, *arguments])
