"""The runs that `Monitor` stored under one name, as the tables of a study."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from robustgap.formatting import join_words
from robustgap.results.columns import ACCURACY_LOST, VALIDATION_COLUMNS
from robustgap.results.rows import EARLY_STOP, STUDY, TRAJECTORIES, Row, build_table
from robustgap.results.study_table import (
    StudyInfo,
    format_range,
    join_distinct,
    problems_of,
    software,
    with_measures,
    with_states,
)
from robustgap.results.table_schema import STANDARD, VALIDATION, Table
from robustgap.store.monitored_runs import MonitoredRun, Step
from robustgap.store.values import Value

Runs = Sequence[MonitoredRun]
_VALIDATED = *VALIDATION_COLUMNS, *VALIDATION_COLUMNS.values()


def finished(runs: Runs) -> list[MonitoredRun]:
    """A loop that has not said its last epoch may still be open, as in a notebook.

    It then counts once no other run is longer.
    """
    longest = max((run.status.epoch or 0 for run in runs), default=0)

    def has_caught_up(run: MonitoredRun) -> bool:
        status = run.status
        return status.state == "running" and not status.epochs and status.epoch == longest

    return [run for run in runs if run.status.is_trained or (has_caught_up(run) and run.steps)]


def _checkpoints(run: MonitoredRun) -> dict[str, Step]:
    """As in a study, `best` has the lowest robust and then clean validation error."""
    names = "val_robust_error", "val_error"
    scored = [s for s in run.steps if names[0] in s.values and not s.values[names[0]].reason]
    best = min(scored[::-1], key=lambda s: [s.values[n].value for n in names], default=None)
    return ({"best": best} if best else {}) | {"last": run.steps[-1]}


def _factors(runs: Runs) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.status.labels if key != "seed"))


def _row(run: MonitoredRun, step: Step, checkpoint: str | None, factors: Sequence[str]) -> Row:
    setup = run.setup
    levels = {key: level for key, level in setup.factors.items() if key != "seed"}
    facts = {"eps": setup.eps, "attack": setup.attack, "epoch": step.epoch} | setup.factors
    values = {name: value for name, value in step.values.items() if name not in _VALIDATED}
    # A loop may log the present learning rate, and have the first one as a factor.
    taken = {*factors, *STANDARD, *_VALIDATED}
    for name, number in step.logged.items():
        values[f"logged_{name}" if name in taken else name] = Value(number)
    validation = {name: step.values[name] for name in VALIDATION if name in step.values}
    return Row(run.id, checkpoint, levels, facts, values, run.status.flags, validation)


def model_rows(runs: Runs) -> list[Row]:
    """The last epoch of each finished run, and its best one if it has validation images."""
    rows, factors = [], _factors(runs)
    for run in finished(runs):
        steps = _checkpoints(run)
        facts = {"state": run.status.state, "selected_on": "val" if "best" in steps else None}
        for checkpoint, step in steps.items():
            row = _row(run, step, checkpoint, factors)
            levels = {**row.levels, "early_stop": EARLY_STOP[checkpoint]}
            rows.append(replace(row, levels=levels, facts={**row.facts, **facts}))
    return rows


def waiting_rows(runs: Runs) -> Iterator[Row]:
    """A row without values for each run that is not finished."""
    done = set(finished(runs))
    for run in (run for run in runs if run not in done):
        status, levels = run.status, {**run.status.labels, "early_stop": EARLY_STOP["last"]}
        facts = {} if status.is_unreadable else {"eps": run.setup.eps, "attack": run.setup.attack}
        yield Row(run.id, "last", levels, facts | status.labels | {"state": status.state})


def collect_monitored(runs: Runs) -> tuple[Table, Table, StudyInfo]:
    """The table of models, the table of their epochs, and the other facts for the report."""
    rows, factors, epochs = model_rows(runs), _factors(runs), list[Row]()
    for run in (run for run in finished(runs) if len(run.steps) > 1):
        epochs += (_row(run, step, None, factors) for step in run.steps)
        if best := _checkpoints(run).get("best"):
            first, last = (step.values["test_robust_acc"].value for step in (best, run.steps[-1]))
            epochs[-1].values[ACCURACY_LOST] = Value(round(first - last, 10))
    varied = [*factors, *["early_stop"] * any(row.checkpoint == "best" for row in rows)]
    # Unlike a study's plan, nothing has made sure that these runs share their attack.
    models = build_table(rows, STUDY, varied)
    trajectories = build_table(epochs, TRAJECTORIES, factors)
    return models, trajectories, _describe(runs, rows, varied)


def _describe(runs: Runs, rows: Sequence[Row], factors: Sequence[str]) -> StudyInfo:
    done, images = {run.id: run for run in finished(runs)}, defaultdict[str, list](list)
    for row in rows:
        errors = {"val_error": row.validation.get("val_acc"), **row.values}
        for split in "train", "val", "test":
            images[split] += [error.n] if (error := errors.get(f"{split}_error")) else []
    waiting = [run.status for run in runs if run.id not in done]
    best = {row.run_id: row.facts["epoch"] for row in rows if row.checkpoint == "best"}
    rule = "the epoch of best robust accuracy on validation images and " if best else ""
    info = StudyInfo(
        factors=tuple(factors),
        expected_models=len(rows) + len(waiting) * (2 if best else 1),
        attack=join_distinct(run.setup.attack for run in done.values()),
        checkpoint_rule=f"{rule}the last epoch",
        histories={run.id: pd.DataFrame(run.history()) for run in done.values()},
        problems=tuple(problem for status in waiting for problem in problems_of(status)),
        part=" ".join(_notes(list(done.values()))),  # it is shown beside the answer
        best_epochs=best,
        run_facts={
            run.id: {
                "validation_attack": run.setup.attack,
                "software": f"a custom loop, monitored by {software(run.started())}",
            }
            for run in done.values()
        },
        planned=with_states([*rows, *waiting_rows(runs)], rows, waiting, factors)
        if waiting
        else None,
        history_images={split: format_range(counts) for split, counts in images.items()},
    )
    return with_measures(info, rows)


def _notes(runs: Runs) -> Iterator[str]:
    def named(chosen: Iterator[MonitoredRun]) -> str:
        return join_words((f"{run.id} (epoch {run.status.epoch})" for run in chosen), 5)

    longest = max((run.steps[-1].epoch for run in runs), default=0)
    if short := named(r for r in runs if not r.setup.epochs and r.steps[-1].epoch < longest):
        yield (
            f"Taken as finished, although others reach epoch {longest}: {short}. With "
            "Monitor(epochs=), a run that was stopped early is left out."
        )
    if running := named(run for run in runs if run.status.state == "running"):
        yield f"Taken as finished, although their loops may still be running: {running}."
    if mixed := named(r for r in runs if r.steps[-1].time < max(step.time for step in r.steps)):
        yield f"The last epoch is from before a restart that has not reached it again: {mixed}."
