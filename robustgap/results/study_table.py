"""Collect a study's table from its run folders, without importing any code that a run names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from robustgap.config import Plan, describe
from robustgap.config.measure_config import ATTACK_FAILED
from robustgap.formatting import join_words
from robustgap.results.rows import (
    STUDY,
    Row,
    build_table,
    designed_table,
    mixed_versions,
    planned_row,
    stored_values,
    validation_by_epoch,
)
from robustgap.results.table_schema import STANDARD, Table
from robustgap.store.fingerprints import version
from robustgap.store.run import STATES, Run, RunStatus
from robustgap.store.values import Value

FLAGS = {
    "chance": "its accuracy ended at chance level",
    "collapsed": "its robust accuracy fell to under half of its peak",
    "zero_gradients": "some input gradients are exactly 0, so PGD may overrate it",
    ATTACK_FAILED: "a short audit shows that PGD failed on it, so its gap may be far off",
    "one_class": "almost all of its robust accuracy comes from one class",
    "outdated": "a plug-in has been edited since it trained the run",
    "test_in_train": "it trained on test images, so its gap is too small",
    "repeated_examples": "its data repeats images",
    "classes_differ": "its training and test images differ in their classes",
    "pixels_differ": "its splits differ in their mean or contrast",
    "dark_images": "its images use only a small part of [0, 1]",
}


class Problem(NamedTuple):
    run_id: str
    label: str
    kind: str  # the run's state, as `robustgap status` gives it, or one of its flags
    detail: str


@dataclass(frozen=True)
class StudyInfo:
    factors: tuple[str, ...] = ()
    expected_models: int = 0
    dataset: str = ""
    paper_grid: bool = False  # whether this is Kim et al.'s own experiment
    attack: str = ""
    checkpoint_rule: str = ""
    histories: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # by run id
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    samples: Mapping[str, str] = field(default_factory=dict)  # by measure
    caveats: Mapping[str, str] = field(default_factory=dict)  # by measure
    best_epochs: Mapping[str, int | None] = field(default_factory=dict)  # by run id
    descriptions: Mapping[str, str] = field(default_factory=dict)  # plug-ins' docstrings
    part: str = ""  # says that a budget cut its grid, or that monitored runs may be unfinished
    history_images: Mapping[str, str] = field(default_factory=dict)  # their number, by split
    # By run id: its epochs, validation_attack and software, and the images behind each error.
    run_facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    planned: pd.DataFrame | None = None  # all models with their `state`, if some have no values

    def images_of(self, split: str) -> str:
        """How many images a curve of the history was computed on."""
        count = self.history_images.get(split)
        return f"{count} images" if count else "size not recorded"


def collect_study(plan: Plan, out: Path, statuses: Sequence[RunStatus]) -> tuple[Table, StudyInfo]:
    """The table of measured models, and the other facts for the report."""
    rows = measured_rows(plan, out, statuses)
    return designed_table(rows, STUDY, plan.factors), describe_study(plan, out, statuses, rows)


def measured_rows(plan: Plan, out: Path, statuses: Sequence[RunStatus]) -> list[Row]:
    cells, rows = defaultdict(list), []
    for cell in plan.cells:
        cells[cell.run_id].append(cell)
    for task, status in zip(plan.tasks, statuses, strict=True):
        run = Run.at(out, task.id)
        if status.is_trained and (result := run.result()):
            epochs = [result.epoch_of(cell.checkpoint) for cell in cells[task.id]]
            validation = validation_by_epoch(run, task.recipe, epochs)
            for cell, epoch in zip(cells[task.id], epochs, strict=True):
                values = stored_values(run, cell.checkpoint, task.measuring)
                row = planned_row(task, cell.checkpoint, cell.levels, epoch)
                row = replace(row, values=values, validation=validation[epoch])
                rows.append(replace(row, flags=(*result.flags, *["outdated"] * bool(status.edits))))
    return [row for row in rows if "test_error" in row.values]


def describe_study(
    plan: Plan, out: Path, statuses: Sequence[RunStatus], rows: Sequence[Row]
) -> StudyInfo:
    problems: list[Problem] = []
    histories, precisions = {}, Counter[str]()
    best_epochs, images, facts = {}, defaultdict(list), {}
    for task, status in zip(plan.tasks, statuses, strict=True):
        problems += problems_of(status)
        if not status.is_trained:
            continue
        run = Run.at(out, task.id)
        histories[task.id] = history = pd.DataFrame(run.history())
        for flag in status.flags:
            detail = FLAGS[flag] + _evidence(flag, history) if flag in FLAGS else ""
            problems.append(Problem(task.id, describe(task.labels), flag, detail))
        record, result = run.started(), run.result()
        precisions[str(record.get("precision_used"))] += 1
        best_epochs[task.id] = result.best_epoch if result else None
        facts[task.id] = {
            "epochs": task.recipe.epochs,
            "validation_attack": str(task.recipe.selection.attack),
            "software": software(record),
        }
        for start in record.get("starts", []):
            # Release 0.1 did not record the subsets' sizes.
            known = {"val": record["sizes"]["val"]} if task.recipe.selection.split == "val" else {}
            for split, count in start.get("history_images", known).items():
                images[split].append(count)
    tasks = {task.id: task for task in plan.tasks}
    planned = (planned_row(tasks[c.run_id], c.checkpoint, c.levels, None) for c in plan.cells)
    is_complete = len(rows) >= len(plan.cells)
    info = StudyInfo(
        factors=plan.factors,
        expected_models=len(plan.cells),
        dataset=join_distinct(task.recipe.dataset.name for task in plan.tasks),
        paper_grid=plan.paper_grid,
        attack=join_distinct(task.measuring.gap_attack for task in plan.tasks),
        checkpoint_rule=_checkpoint_rule(plan),
        histories=histories,
        problems=tuple(problems),
        notes=(*_notes(rows, precisions), *_code_notes(out, statuses)),
        best_epochs=best_epochs,
        part=_part(plan),
        run_facts=facts,
        planned=None if is_complete else with_states(planned, rows, statuses, plan.factors),
        history_images={split: format_range(counts) for split, counts in images.items()},
    )
    return with_measures(info, rows)


def with_measures(info: StudyInfo, rows: Sequence[Row]) -> StudyInfo:
    """Add the sample size of each error and measure, and the measures' descriptions and caveats."""
    measured, facts = defaultdict(list), {run: dict(one) for run, one in info.run_facts.items()}
    for row in rows:
        errors = {name: value for name, value in row.values.items() if name in STANDARD}
        facts[row.run_id] |= {name: value.n for name, value in (errors | row.validation).items()}
        for name in (name for name in row.values if name not in STANDARD):
            measured[name].append(row.values[name])
    samples = {name: format_range(value.n for value in stored) for name, stored in measured.items()}
    return replace(
        info,
        run_facts=facts,
        notes=(*info.notes, *mixed_versions(rows)),
        descriptions={name: v.doc for name, stored in measured.items() for v in stored if v.doc},
        samples={name: text for name, text in samples.items() if text},
        caveats={name: text for name, stored in measured.items() if (text := _caveats(stored))},
    )


def software(record: Mapping[str, Any]) -> str:
    """The version and the commit in a run's record, in words."""
    version = record.get("versions", {}).get("robustgap", "of unknown version")
    digits, dash, dirty = (record.get("commit") or "unknown").partition("-")
    return f"robustgap {version}, commit {digits[:12]}{dash}{dirty}"


def with_states(
    planned: Iterable[Row], done: Sequence[Row], runs: Sequence[RunStatus], factors: Sequence[str]
) -> pd.DataFrame:
    """The planned models, each with its state."""
    measured = {(row.run_id, row.checkpoint) for row in done}
    diverged, rows = {run.id for run in runs if run.state == "diverged"}, []
    for row in planned:
        lacking = "diverged" if row.run_id in diverged else "todo"
        state = "done" if (row.run_id, row.checkpoint) in measured else lacking
        rows.append(replace(row, facts={**row.facts, "state": state}))
    return build_table(rows, replace(STUDY, after=(*STUDY.after, "state")), factors).frame


def _part(plan: Plan) -> str:
    if not plan.grid_size:
        return ""
    return (
        f"This study's budget keeps the first {len(plan.tasks):,} of the grid's {plan.grid_size:,} "
        "trainings, in balanced order. Psi needs models that differ in only one factor, so on a "
        "small part of a grid it has few groups or none."
    )


def _evidence(flag: str, history: pd.DataFrame) -> str:
    """The numbers of a run's history that raised a flag. The flags of its data have none."""
    split, name = ("val", "validation") if history["val_error"].count() else ("test", "test")
    if flag == "chance":
        return f": its {name} accuracy was {100 - history[f'{split}_error'].iloc[-1]:.1f}%"
    if flag == "collapsed":
        accuracy = 100 - history[f"{split}_robust_error"]
        return f": from {accuracy.max():.1f}% to {accuracy.iloc[-1]:.1f}% on {name} images"
    return ""


def problems_of(status: RunStatus) -> list[Problem]:
    if status.is_blocked or status.state == "diverged":
        detail = status.cause or ""
    elif not status.stage:
        return []
    elif status.cause and status.state in ("failed", "unknown"):
        detail = f"{status.stage}: {status.cause}"
    elif status.stage == "train":
        detail = f"missing: {status.epoch} of {status.epochs or '?'} epochs are trained"
    else:
        detail = f"{status.unmeasured} measures are missing"
    return [Problem(status.id, describe(status.labels), STATES[status.state], detail)]


def _notes(rows: Sequence[Row], precisions: Counter[str]) -> Iterator[str]:
    if masked := sum("zero_gradients" in row.all_flags for row in rows):
        yield (
            f"In {masked:,} of {len(rows):,} models some input gradients are exactly 0, so PGD may "
            "overrate their robustness. They are flagged in table.csv; check them with AutoAttack."
        )
    if len(precisions) > 1:
        counts = join_words(f"{count:,} in {name}" for name, count in sorted(precisions.items()))
        yield (
            f"The runs were trained in different precisions: {counts}. precision=auto depends on "
            "the hardware and the model's size. Set precision=fp32 or bf16 to use one for all runs."
        )


def _code_notes(out: Path, statuses: Sequence[RunStatus]) -> Iterator[str]:
    for edits in dict.fromkeys(edits for status in statuses for edits in status.stale):
        yield (
            f"The code of {edits} has changed, so the values that it gave are left out. Repeat "
            "the study's command to compute them again."
        )
    # Someone who lacks the plug-ins sees no run as outdated.
    versions = defaultdict(set)
    for status in (status for status in statuses if status.is_trained and not status.edits):
        for code in Run.at(out, status.id).code()[-1:]:
            for target in code:
                versions[target].add(version(code, target))
    if mixed := [target for target in versions if len(versions[target]) > 1]:
        yield f"The runs were trained with different versions of the code of {join_words(mixed)}."


def _checkpoint_rule(plan: Plan) -> str:
    used = {cell.checkpoint for cell in plan.cells}
    splits = {"val": "held-out training images", "test": "TEST images"}
    split = join_distinct(splits[task.recipe.selection.split] for task in plan.tasks)
    rules = {"best": f"the epoch of best PGD-10 accuracy on {split}", "last": "the last epoch"}
    return ", and ".join(rule for name, rule in rules.items() if name in used)


def format_range(counts: Iterable[int | None]) -> str:
    """For example '4 to 12', or '4' if all counts are equal. None and 0 are ignored."""
    sizes = sorted({count for count in counts if count})
    if len(sizes) > 1:
        return f"{sizes[0]:,} to {sizes[-1]:,}"
    return f"{sizes[0]:,}" if sizes else ""


def _caveats(stored: list[Value]) -> str:
    flags = Counter(flag.replace("_", " ") for value in stored for flag in value.flags)
    reasons = Counter(value.reason for value in stored if value.reason)
    parts = [f"{flag} in {count:,} of {len(stored):,} models" for flag, count in flags.items()]
    return "; ".join(parts + [f"no value in {n}: {reason}" for reason, n in reasons.items()])


def join_distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))
