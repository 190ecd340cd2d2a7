"""Whether a finding rests on a few runs: those with one level, or with a failed attack."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from robustgap.analysis.stats import correlation
from robustgap.analysis.stats.bootstrap import MIN_CLUSTERS
from robustgap.analysis.stats.kendall import grouped_tau, tau
from robustgap.config.measure_config import ATTACK_FAILED, AUDIT_COLUMNS
from robustgap.formatting import join_words, plural
from robustgap.report.blocks import fixed
from robustgap.report.findings import MIN_RUNS
from robustgap.results.columns import label, text
from robustgap.results.results_table import ResultsTable

LEADERS = 3

Effect = Callable[[ResultsTable], float]


def tau_of(measure: str) -> Effect:
    return lambda models: tau(models[measure], models[models.target], models.settings.tau)


def lead(measure: str, rivals: Sequence[str]) -> Effect:
    """By how much the |tau| of a measure is above the highest of its rivals."""

    def effect(models: ResultsTable) -> float:
        values = np.array([models[name] for name in (measure, *rivals)])
        together = np.zeros(len(models), int)
        taus = grouped_tau(values, models[models.target], together, models.settings.tau)
        own, *others = np.abs(np.nan_to_num(taus[:, 0]))
        return own - max(others)

    return effect


def rests_on(
    models: ResultsTable,
    effect: Effect,
    what: str,
    verdict: Callable[[ResultsTable], str] = lambda rest: "",
) -> str:
    """Name the levels without which less than half of an effect is left, or return ''.

    Leaving runs out widens every interval, so the test is on the effect and not on its interval.
    """
    whole, found = effect(models), []
    for name, inside in correlation.level_rows(models):
        rest = models.rows(~inside)
        if whole and len(set(rest.runs)) >= MIN_CLUSTERS:
            left = np.nan_to_num(effect(rest))
            if left / whole < 0.5:
                found.append((len(set(models.runs[inside])), name, left, inside))
    if not found:
        return ""
    (runs, name, left, inside), *others = sorted(found, key=lambda level: level[:2])
    sentences = [
        f"{what} rests on {name}: without those {plural(runs, 'run')}, it goes from "
        f"{fixed(whole)} to {fixed(left)}.",
        verdict(models.rows(~inside)),
    ]
    if others:
        names = join_words((level[1] for level in others), 4)
        each = "each of " if len(others) > 1 else ""
        sentences.append(f"Over half of it is also lost without {each}{names}.")
    return " ".join(filter(None, sentences))


def without_failed_attacks(models: ResultsTable) -> str:
    """Whether the models on which the attack failed decide the ranking, or '' if there are none."""
    flags = models.table.get("flags", ())
    failed = np.array([ATTACK_FAILED in text(cell).split() for cell in flags], bool)
    if not failed.any() or models.target in AUDIT_COLUMNS:
        return ""
    runs = join_words(dict.fromkeys(models.levels["run_id"][failed]), 3)
    start = (
        f"The attack failed on {failed.sum():,} of {plural(len(models), 'model')} "
        f"({ATTACK_FAILED}: {runs}), so their gaps may be far off. `robustgap audit` corrects them."
    )
    others = models.rows(~failed)
    if not models.measures:
        return start
    if len(set(others.runs)) < MIN_RUNS:
        return f"{start} Too few other runs are left to rank the measures without them."
    before, after = _ranking(models), _ranking(others)
    if not before or not after:
        return start
    old, new = (list(taus)[:LEADERS] for taus in (before, after))
    shown = join_words(f"{label(name)} ({fixed(after[name])})" for name in new)
    change = max((abs(after[name] - before[name]) for name in after.keys() & before), default=0)
    verdict = f"the top of the ranking stays the same: {shown}"
    if old != new:
        verdict = f"the ranking changes: {shown} lead, in place of {join_words(map(label, old))}"
    return f"{start} Without them, {verdict}. No measure's tau moves by more than {change:.2f}."


def _ranking(models: ResultsTable) -> dict[str, float]:
    """Each measure's total tau, the strongest first."""
    taus = pd.Series({name: tau_of(name)(models) for name in models.measures}).dropna()
    return taus.sort_values(key=abs, ascending=False, kind="stable").to_dict()
