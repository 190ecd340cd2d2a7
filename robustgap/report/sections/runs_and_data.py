"""The runs, factors and measures that the report is based on, and what is missing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from robustgap.formatting import join_words, plural
from robustgap.report.blocks import Block, Column, Table, fixed
from robustgap.report.findings import Findings
from robustgap.report.sections import sensitivity
from robustgap.results.columns import ACCURACY_LOST, label, ordered, text
from robustgap.results.results_table import ResultsTable
from robustgap.results.study_table import FLAGS, Problem

_EVIDENCE = "test_error", "test_robust_error"
_EXPLAINED = "train_robust_error", "test_robust_acc", ACCURACY_LOST
_LONG = 15  # the page folds a list of problems that has more rows than this


def _problems(findings: Findings) -> list[Problem]:
    """The study's problems, and the flags and missing targets that the table itself shows."""
    rows, study = findings.rows, findings.study
    problems = {(p.run_id, p.kind): p for p in (study.problems if study else ())}
    flags = rows.table["flags"].map(text) if "flags" in rows.table else [""] * len(rows)
    run_ids, affected = rows.levels["run_id"].to_numpy(), defaultdict(list)
    for at, (flagged, target) in enumerate(zip(flags, rows[rows.target], strict=True)):
        for kind in [*flagged.split(), *["left out"] * bool(np.isnan(target))]:
            affected[run_ids[at], kind].append(at)
    models_of = rows.levels.groupby("run_id").indices
    for (run, kind), marked in affected.items():
        cause = f"no value of {rows.target}" if kind == "left out" else FLAGS.get(kind, "flagged")
        problem = problems.get((run, kind), Problem(run, findings.run_settings[run], kind, cause))
        evidence = "; ".join(filter(None, (_evidence(rows, at, marked) for at in models_of[run])))
        detail = f"{problem.detail} ({evidence})" if evidence else problem.detail
        problems[run, kind] = problem._replace(detail=detail)
    return list(problems.values())


def _evidence(rows: ResultsTable, at: int, marked: list[int]) -> str:
    """The errors of one checkpoint of a run, whose rows in `marked` have the problem."""
    name = text(rows.table["checkpoint"].iloc[at]) if "checkpoint" in rows.table else ""
    name = ", ".join(filter(None, [name, "" if at in marked else "not affected"]))
    errors = ", ".join(f"{key} {fixed(rows[key][at], 1)}" for key in _EVIDENCE if rows.has(key))
    return ": ".join(filter(None, [name, errors]))


def problem_columns(problems: list[Problem]) -> list[Column]:
    titles = "run", "settings", "problem", "detail"
    return [Column(title, [row[field] for row in problems]) for field, title in enumerate(titles)]


def warnings(findings: Findings) -> Iterator[str]:
    """What a reader must know before trusting the answer."""
    yield from filter(None, [findings.study and findings.study.part, shortfall(findings)])
    yield from filter(None, [sensitivity.without_failed_attacks(findings.models)])


def shortfall(findings: Findings) -> str:
    """A summary of the missing models and the runs with problems, or '' if there are none."""
    sentences, study = [], findings.study
    if study and findings.rows.unfiltered_size < study.expected_models:
        sentences.append(
            f"The study is incomplete: it has {findings.rows.unfiltered_size:,} of "
            f"{plural(study.expected_models, 'model')}."
        )
    problems = _problems(findings)
    kinds, affected = Counter(p.kind for p in problems), {p.run_id for p in problems}
    if kinds:
        words = {
            "chance": "at chance level",
            "zero_gradients": "with zero input gradients",
            "attack_failed": "on which the attack failed",
            "one_class": "robust on one class only",
        }
        counts = join_words(f"{n:,} {words.get(kind, kind)}" for kind, n in sorted(kinds.items()))
        analysed = int(findings.models.levels["run_id"].isin(affected).sum())
        overlap = " A run can have several." if len(problems) > len(affected) else ""
        sentences.append(
            f"Problems affect {plural(len(affected), 'run')}: {counts}.{overlap} "
            f"The statistics include {plural(analysed, 'model')} from those runs."
        )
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
        included = Counter(findings.models.levels["run_id"])
        analysed = [included[problem.run_id] for problem in problems]
        columns = [*problem_columns(problems), Column("models analysed", analysed, 0)]
        caption = (
            "Runs with problems. Errors are in percent. A flagged model stays in the statistics."
        )
        folded = f"All {len(problems):,} problems" if len(problems) > _LONG else ""
        yield Table("problems", caption, columns, folded)


def design(findings: Findings) -> Iterator[Block]:
    models, study = findings.models, findings.study
    datasets = [study.dataset] if study and study.dataset else findings.values["dataset"]
    where = f" on {join_words(datasets)}" if datasets else ""
    seeds = models.levels["seed"].nunique() if findings.values["seed"] else 0
    with_seeds = f", with {plural(seeds, 'seed')}" if seeds else ""
    yield f"The statistics use {models.describe()}{where}{with_seeds}."
    if seeds == 1 and not findings.is_small:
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
    for title, texts in ("examples", study.samples if study else {}), ("caveats", findings.caveats):
        if texts:
            columns.append(Column(title, [texts.get(name, "") for name in names]))
    caption = (
        "The measures. A model is left out of a measure's statistics where its value is missing. "
        "An infinite value ranks first or last, and is left out of regressions and plots."
    )
    if study and study.samples:
        caption += " The examples column gives the number of images used for each model's value."
    yield Table("measures", caption, columns)


def left_out(findings: Findings) -> Iterator[Block]:
    """Why the page lacks some of its usual parts. It must follow all of those."""
    if reasons := list(dict.fromkeys(findings.left_out)):
        caption = "The analyses that these data do not allow."
        yield Table("left_out", caption, [Column("reason", reasons)], "What is not shown, and why")


def glossary(findings: Findings) -> Iterator[Block]:
    """The page links each mention of a term or a measure to its entry."""
    texts = yaml.safe_load(Path(__file__).with_name("glossary.yaml").read_bytes())
    entries, known = texts["terms"], texts["columns"]
    known |= {f"{m}_pgd": f"{text} It is computed on attacked images." for m, text in known.items()}
    known |= findings.study.descriptions if findings.study else {}
    others = filter((findings.epochs or findings.rows).has, _EXPLAINED)
    for name in [*findings.rows.measures, *others]:
        unknown = "A column of your own. A plug-in's docstring would appear here."
        entries.setdefault(label(name), known.get(name, unknown))
    yield entries
