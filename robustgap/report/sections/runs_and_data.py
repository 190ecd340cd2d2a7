"""What the report rests on, and what it lacks."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from robustgap.analysis.columns import label, ordered, text
from robustgap.analysis.study_table import Problem
from robustgap.formatting import join_words, plural
from robustgap.report.blocks import Block, Column, Table
from robustgap.report.findings import Findings, describe_size

_LONG = 15  # rows above which the page folds the list of problems


def _problems(findings: Findings) -> list[Problem]:
    if findings.study:
        return list(findings.study.problems)
    rows = findings.rows
    if "flags" not in rows.table:
        return []
    found = (
        Problem(row["run_id"], " ".join(f"{f}={row[f]}" for f in rows.varied if row[f]), flag, "")
        for row, flags in zip(
            rows.levels.to_dict("records"), map(text, rows.table["flags"]), strict=True
        )
        for flag in flags.split()
    )
    return list(dict.fromkeys(found))


def shortfall(findings: Findings) -> str:
    """A sentence or two on missing models and troubled runs; empty if there are none."""
    sentences, study = [], findings.study
    if study and findings.rows.given < study.expected_models:
        sentences.append(
            f"The study is incomplete: it has {findings.rows.given:,} of "
            f"{plural(study.expected_models, 'model')}."
        )
    kinds = Counter(kind for _, kind in {(p.run_id, p.kind) for p in _problems(findings)})
    if kinds:
        words = {"chance": "at chance level", "zero_gradients": "with zero input gradients"}
        tally = join_words(f"{n:,} {words.get(kind, kind)}" for kind, n in sorted(kinds.items()))
        sentences.append(f"Runs with problems: {tally}.")
    return " ".join(sentences)


def runs(findings: Findings) -> Iterator[Block]:
    problems = sorted(_problems(findings), key=lambda p: (p.kind, p.label, p.run_id))
    if lacking := shortfall(findings):
        yield lacking
    elif findings.study:
        yield "No run is missing, diverged or collapsed."
    else:
        yield "A table alone does not show which runs are missing or diverged."
    if problems:
        included = set(findings.models.levels["run_id"])
        columns = [
            Column("run", [problem.run_id for problem in problems]),
            Column("settings", [problem.label for problem in problems]),
            Column("problem", [problem.kind for problem in problems]),
            Column("detail", [problem.detail for problem in problems]),
            Column("analysed", ["yes" if p.run_id in included else "no" for p in problems]),
        ]
        caption = "Runs with problems. Analysed: whether a model of the run is in the statistics."
        folded = f"All {len(problems):,} problems" if len(problems) > _LONG else ""
        yield Table("problems", caption, columns, folded)


def design(findings: Findings) -> Iterator[Block]:
    models, study = findings.models, findings.study
    datasets = [study.dataset] if study and study.dataset else findings.values("dataset")
    where = f" on {join_words(datasets)}" if datasets else ""
    seeds = models.levels["seed"].nunique() if findings.values("seed") else 0
    yield f"The statistics use {describe_size(models)}{where}" + (
        f", with {plural(seeds, 'seed')}." if seeds else "."
    )
    if seeds == 1:
        yield (
            "With one seed, a factor's effect cannot be told from the luck of one training: the "
            "intervals reflect both."
        )
    yield from (*models.notes, *(study.notes if study else ()))
    if models.factors and len(models):
        sizes = [Counter(models.levels[factor]) for factor in models.factors]
        cells = [join_words((f"{k or 'n/a'} ({n[k]:,})" for k in ordered(n)), 12) for n in sizes]
        columns = [Column("factor", models.factors), Column("levels (models)", cells)]
        caption = "The factors, and the number of models at each level. n/a: does not apply."
        yield Table("factors", caption, columns)


def measures(findings: Findings) -> Iterator[Block]:
    models, study = findings.models, findings.study
    if not models.measures:
        return
    names = models.measures
    columns = [
        Column("measure", [label(name) for name in names]),
        Column("models", [int((~np.isnan(models[name])).sum()) for name in names], 0),
        Column("missing", [int(np.isnan(models[name]).sum()) for name in names], 0),
        Column("infinite", [int(np.isinf(models[name]).sum()) for name in names], 0),
    ]
    for title, texts in (("examples", study.samples), ("caveats", study.caveats)) if study else ():
        if texts:
            columns.append(Column(title, [texts.get(name, "") for name in names]))
    caption = (
        "The measures. A model is left out of a measure's statistics where its value is missing. "
        "An infinite value ranks first or last, and is left out of regressions and plots."
    )
    if study and study.samples:
        caption += " Examples: how many images each model's value was computed on."
    yield Table("measures", caption, columns)
