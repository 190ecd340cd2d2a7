"""The runs, factors and measures that the report is based on, and what is missing."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from robustgap.analysis.columns import label, ordered, text
from robustgap.analysis.study_table import Problem
from robustgap.formatting import join_words, plural
from robustgap.report.blocks import Block, Column, Table
from robustgap.report.findings import Findings

_LONG = 15  # the page folds a list of problems that has more rows than this


def _problems(findings: Findings) -> list[Problem]:
    if findings.study:
        return list(findings.study.problems)
    rows, varied = findings.rows, findings.rows.varied
    if "flags" not in rows.table:
        return []
    problems: list[Problem] = []
    for row, flags in zip(rows.levels.to_dict("records"), rows.table["flags"], strict=True):
        settings = " ".join(f"{factor}={row[factor]}" for factor in varied if row[factor])
        problems += [Problem(row["run_id"], settings, flag, "") for flag in text(flags).split()]
    return list(dict.fromkeys(problems))


def problem_columns(problems: list[Problem]) -> list[Column]:
    titles = "run", "settings", "problem", "detail"
    return [Column(title, [row[field] for row in problems]) for field, title in enumerate(titles)]


def shortfall(findings: Findings) -> str:
    """A summary of the missing models and the runs with problems, or '' if there are none."""
    sentences, study = [], findings.study
    if study and findings.rows.unfiltered_size < study.expected_models:
        sentences.append(
            f"The study is incomplete: it has {findings.rows.unfiltered_size:,} of "
            f"{plural(study.expected_models, 'model')}."
        )
    kinds = Counter(kind for _, kind in {(p.run_id, p.kind) for p in _problems(findings)})
    if kinds:
        words = {
            "chance": "at chance level",
            "zero_gradients": "with zero input gradients",
            "one_class": "robust on one class only",
        }
        counts = join_words(f"{n:,} {words.get(kind, kind)}" for kind, n in sorted(kinds.items()))
        sentences.append(f"Runs with problems: {counts}.")
    return " ".join(sentences)


def runs(findings: Findings) -> Iterator[Block]:
    problems = sorted(_problems(findings), key=lambda p: (p.kind, p.label, p.run_id))
    if summary := shortfall(findings):
        yield summary
    elif findings.study:
        yield "No run is missing, diverged or collapsed."
    else:
        yield "A table alone does not show which runs are missing or diverged."
    if problems:
        included = set(findings.models.levels["run_id"])
        analysed = ["yes" if problem.run_id in included else "no" for problem in problems]
        columns = [*problem_columns(problems), Column("analysed", analysed)]
        caption = "Runs with problems. A run is analysed if one of its models is in the statistics."
        folded = f"All {len(problems):,} problems" if len(problems) > _LONG else ""
        yield Table("problems", caption, columns, folded)


def design(findings: Findings) -> Iterator[Block]:
    models, study = findings.models, findings.study
    datasets = [study.dataset] if study and study.dataset else findings.values("dataset")
    where = f" on {join_words(datasets)}" if datasets else ""
    seeds = models.levels["seed"].nunique() if findings.values("seed") else 0
    with_seeds = f", with {plural(seeds, 'seed')}" if seeds else ""
    yield f"The statistics use {models.describe()}{where}{with_seeds}."
    if seeds == 1:
        yield (
            "With one seed, the effect of a factor cannot be separated from the randomness of "
            "training. The intervals include both."
        )
    yield from (*models.notes, *(study.notes if study else ()))
    if models.factors and len(models):
        sizes = [Counter(models.levels[factor]) for factor in models.factors]
        cells = [join_words((f"{k or 'n/a'} ({n[k]:,})" for k in ordered(n)), 12) for n in sizes]
        columns = [Column("factor", models.factors), Column("levels (models)", cells)]
        caption = "The factors, and the number of models at each level. n/a means not applicable."
        yield Table("factors", caption, columns)


def measures(findings: Findings) -> Iterator[Block]:
    models, study = findings.models, findings.study
    if not (names := models.measures):
        return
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
        caption += " The examples column gives the number of images used for each model's value."
    yield Table("measures", caption, columns)
