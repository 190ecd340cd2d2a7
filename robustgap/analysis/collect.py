"""From a study's run folders to its table. Nothing that a folder names is imported."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from robustgap.analysis.context import Problem, Study
from robustgap.config.measuring import ERRORS
from robustgap.config.plan import Cell, Plan, Task, describe
from robustgap.errors import Refusal
from robustgap.store import values
from robustgap.store.run import Run
from robustgap.store.values import Value, Values
from robustgap.wording import listing

# They give targets, which are not ranked as measures.
TARGET_MEASURES = (ERRORS, "clean_errors", "gap_autoattack")
FLAGS = {
    "chance": "its accuracy ended at chance level",
    "collapsed": "its robust accuracy fell to under half of its peak",
}


def collect(plan: Plan, out: Path) -> tuple[pd.DataFrame, list[str], Study]:
    """The table of measured models, its measure columns, and what a report needs beside them."""
    cells = defaultdict(list)
    for cell in plan.cells:
        cells[cell.run_id].append(cell)
    rows: list[dict[str, Any]] = []
    problems: list[Problem] = []
    histories, measured, precisions = {}, defaultdict(list), Counter[str]()
    for task in plan.tasks:
        run = Run.at(out, task.id)
        try:
            found = {cell.checkpoint: _stored(run, task, cell) for cell in cells[task.id]}
            notes = _problems(run, task)
            if (result := run.result()) and result.status == "done":
                histories[task.id] = pd.DataFrame(run.history())
                precisions[str(run.started().get("precision_used"))] += 1
        except Refusal as error:
            found, notes = {}, [("damaged", str(error))]
        problems += [Problem(task.id, describe(task.labels), *note) for note in notes]
        for cell in cells[task.id]:
            targets, measures = found.get(cell.checkpoint, ({}, {}))
            if "test_error" in targets:
                rows.append(_row(run, task, cell, targets, measures))
                for name, value in measures.items():
                    measured[name].append(value)
    study = Study(
        factors=plan.factors,
        expected_models=len(plan.cells),
        dataset=_joined(task.recipe.dataset.name for task in plan.tasks),
        paper_grid=plan.paper_grid,
        attack=_joined(str(task.measuring.attack) for task in plan.tasks),
        checkpoint_rule=_checkpoint_rule(plan),
        histories=histories,
        problems=tuple(problems),
        notes=(*_masking(rows), *_mixing(precisions)),
        samples={name: text for name, found in measured.items() if (text := _samples(found))},
        caveats={name: text for name, found in measured.items() if (text := _caveats(found))},
    )
    return pd.DataFrame(rows), list(measured), study


def _stored(run: Run, task: Task, cell: Cell) -> tuple[Values, Values]:
    """The targets and the measures of one checkpoint."""
    targets: Values = {}
    measures: Values = {}
    if run.result() is not None:
        for name in task.measuring.measures:
            found = values.load(run.measures(cell.checkpoint), task.measuring, name)
            (targets if name in TARGET_MEASURES else measures).update(found)
    return targets, measures


def _problems(run: Run, task: Task) -> list[tuple[str, str]]:
    result, failure = run.result(), run.failure()
    failed = [("failed", f"{failure['stage']}: {failure['cause']}")] if failure else []
    if result is None:
        done = f"{len(run.history())} of {task.recipe.epochs} epochs are trained"
        return failed or [("missing", done)]
    if result.status == "diverged":
        return [("diverged", result.divergence)]
    problems = [(flag, FLAGS.get(flag, "")) for flag in result.flags]
    lacking = sum(len(values.missing(run.measures(c), task.measuring)) for c in task.checkpoints)
    if lacking:
        problems += failed or [("unmeasured", f"{lacking} measures are still to take")]
    return problems


def _row(run: Run, task: Task, cell: Cell, targets: Values, measures: Values) -> dict[str, Any]:
    result, recipe = run.result(), task.recipe
    assert result is not None
    flags = [*result.flags, *(flag for value in targets.values() for flag in value.flags)]
    return {
        "run_id": run.id,
        "checkpoint": cell.checkpoint,
        **cell.levels,
        "seed": recipe.seed,
        "dataset": cell.levels.get("dataset", recipe.dataset.name),
        "eps": cell.levels.get("eps", task.measuring.attack.eps),
        "attack": str(task.measuring.attack),
        "selected_on": recipe.selection.split,
        "epoch": result.epoch_of(cell.checkpoint),
        "test_size": targets["test_error"].n,
        "flags": " ".join(dict.fromkeys(flags)),
        **{name: value.value for name, value in (targets | measures).items()},
    }


def _masking(rows: list[dict[str, Any]]) -> tuple[str, ...]:
    masked = sum("zero_gradients" in row["flags"] for row in rows)
    note = (
        f"In {masked:,} of {len(rows):,} models some input gradients are exactly 0, so PGD may "
        "overrate them. They are flagged in table.csv; check them with AutoAttack."
    )
    return (note,) if masked else ()


def _mixing(precisions: Counter[str]) -> tuple[str, ...]:
    tally = listing(f"{count:,} in {name}" for name, count in sorted(precisions.items()))
    note = (
        f"The runs were trained in different precisions: {tally}. precision=auto follows the "
        "hardware and the model's size; precision=fp32 or bf16 gives every run the same."
    )
    return (note,) if len(precisions) > 1 else ()


def _checkpoint_rule(plan: Plan) -> str:
    used = {cell.checkpoint for cell in plan.cells}
    splits = {"val": "held-out training images", "test": "TEST images"}
    split = _joined(splits[task.recipe.selection.split] for task in plan.tasks)
    rules = {"best": f"the epoch of best PGD-10 accuracy on {split}", "last": "the last epoch"}
    return " and ".join(rule for name, rule in rules.items() if name in used)


def _samples(found: list[Value]) -> str:
    sizes = sorted({value.n for value in found if value.n})
    if len(sizes) > 1:
        return f"{sizes[0]:,} to {sizes[-1]:,}"
    return f"{sizes[0]:,}" if sizes else ""


def _caveats(found: list[Value]) -> str:
    flags = Counter(flag.replace("_", " ") for value in found for flag in value.flags)
    reasons = Counter(value.reason for value in found if value.reason)
    parts = [f"{flag} in {count:,} of {len(found):,} models" for flag, count in flags.items()]
    return "; ".join(parts + [f"no value in {n}: {reason}" for reason, n in reasons.items()])


def _joined(texts: Any) -> str:
    return "; ".join(dict.fromkeys(texts))
