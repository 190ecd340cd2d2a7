"""Take the measures that a run, or a model trained elsewhere, lacks, and print them all.

robustgap measure dataset=digits method=trades          the run with these settings
robustgap measure run=1f0c2a9b7e44 early_stop=off       a run by its id; its last checkpoint
robustgap measure -m method=at,mart dataset=digits measures=basic
robustgap measure checkpoint=m.pt model=wrn34_10 dataset=cifar10     a file, or a folder of them
robustgap measure robustbench=Rice2020Overfitting dataset=cifar10
"""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING

from robustgap import cli
from robustgap.config import checks, grid, reading
from robustgap.config.arguments import root
from robustgap.config.composing import Composed
from robustgap.config.plan import describe
from robustgap.errors import Refusal
from robustgap.scheduling import display, preflight
from robustgap.scheduling.state import run_state
from robustgap.scheduling.stored import stored_task
from robustgap.store.files import write_text
from robustgap.store.run import Run

if TYPE_CHECKING:
    from robustgap.measures.outside import Measured, Request


def measure(composed: Composed) -> None:
    given = [key for key in ("run", "checkpoint", "robustbench") if composed.raw[key]]
    if len(given) > 1:
        raise Refusal(f"{' and '.join(given)} each name what to measure. Give one of them.")
    if composed.raw["init"] and given != ["checkpoint"]:
        raise Refusal("init=FILE goes with checkpoint=FILE only. A run keeps its initial weights.")
    if given and given != ["run"]:
        measure_outside(composed)
    else:
        measure_run(composed)


def measure_run(composed: Composed) -> None:
    runtime = reading.runtime(composed.settings)
    task = stored_task(composed) if composed.raw["run"] else grid.single_task(composed)
    run = Run.at(runtime.out, task.id)
    if run.result() is None:
        raise Refusal(
            f"Run {task.id} ({describe(task.labels)}) is not trained under {runtime.out}. "
            "Give `robustgap train` the same settings first."
        )
    print(f"run {task.id}: {describe(task.labels)}", flush=True)
    computed = 0
    if run_state(run, task).pending:
        preflight.check([task], runtime)
        from robustgap.scheduling import work  # imports torch

        computed = work.measure_task(task, runtime)
    print(f"Computed {computed} measures." if computed else "Nothing to compute.")
    print(display.outcome(run, task), flush=True)


def measure_outside(composed: Composed) -> None:
    settings = composed.settings
    runtime, request = reading.runtime(settings), _request(composed)
    stem = request.checkpoint.stem if request.checkpoint else "-".join(request.robustbench)
    name = grid.folder_name(settings["name"] or re.sub(r"[^\w.+-]", "_", f"measured-{stem}")[:100])
    table = runtime.out / "reports" / name / "table.csv"
    from robustgap.analysis.cells import csv_text  # imports pandas
    from robustgap.measures.outside import measure_all

    rows: list[dict[str, object]] = []
    failures: list[Exception] = []
    for result in measure_all(request, runtime):
        if isinstance(result, Refusal):
            failures.append(result)
            continue
        failures += [result.failure] if result.failure else []
        print(f"Computed {result.computed} measures." if result.computed else "Nothing to compute.")
        print(f"Errors and gap in percent; {request.measuring.attack}:")
        print(display.value_lines(result.values), flush=True)
        if "test_error" in result.values:
            rows.append(_row(result, request))
    if rows:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        write_text(table, csv_text([columns, *([row.get(c) for c in columns] for row in rows)]))
        print(f"Table: {table}", flush=True)
    for failure in failures:
        if not isinstance(failure, Refusal):
            raise failure
    if failures:
        raise Refusal("\n".join(dict.fromkeys(map(str, failures))))


def _request(composed: Composed) -> "Request":
    settings = composed.settings
    names = settings["robustbench"] or []
    for override in composed.touches(grid.RECIPE_KEYS):
        if root(override) not in ("model", "dataset", "eps", "norm", "precision"):
            raise Refusal(
                f"{override} is a setting of training, which is over for this model. "
                "probe.steps, probe.step_size and probe.seed set how it is measured."
            )
        if names and override.lstrip("+").startswith(("model", "dataset.mean", "dataset.std")):
            raise Refusal(f"A RobustBench model is complete as it is, so remove {override}.")
    dataset = reading.dataset(settings)
    if not composed.given("dataset.val_size"):  # it was trained on all the training images
        size = dataset.train_size if composed.given("dataset.train_size") else None
        dataset = dataclasses.replace(dataset, val_size=0, train_size=size)
    checkpoint, init = (
        Path(settings[key]).expanduser().absolute() if settings[key] else None
        for key in ("checkpoint", "init")
    )
    from robustgap.measures.outside import Request  # imports torch

    return Request(
        checkpoint,
        tuple(map(str, names if isinstance(names, list) else [names])),
        init,
        reading.model(settings),
        dataset,
        reading.measuring(settings, reading.attack(settings)),
        checks.choice("precision", settings["precision"], ("auto", "fp32", "bf16")),
    )


def _row(result: "Measured", request: "Request") -> dict[str, object]:
    return {
        "run_id": result.weights,
        "checkpoint": result.name,
        "dataset": request.dataset.name,
        "eps": request.measuring.attack.eps,
        "attack": str(request.measuring.attack),
        "test_size": result.values["test_error"].n,
        "flags": " ".join(result.flags),
        **{name: value.value for name, value in result.values.items()},
    }


def main() -> None:
    cli.run("measure", measure, __doc__)


if __name__ == "__main__":
    main()
