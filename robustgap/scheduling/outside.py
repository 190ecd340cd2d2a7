"""`measure checkpoint=` and `robustbench=`: from the command's settings to a table."""

import dataclasses
import re

from robustgap.analysis.cells import csv_text
from robustgap.config import catalogue, checks, grid, reading
from robustgap.config.arguments import root
from robustgap.config.composing import Composed
from robustgap.errors import Refusal
from robustgap.measures.outside import Measured, Request, measure_all
from robustgap.scheduling import display
from robustgap.store.files import write_text
from robustgap.store.plans import keep_clear_of_studies


def measure_outside(composed: Composed) -> None:
    settings = composed.settings
    runtime, request = reading.runtime(settings), _request(composed)
    stem = request.checkpoint.stem if request.checkpoint else "-".join(request.robustbench)
    name = grid.folder_name(settings["name"] or re.sub(r"[^\w.+-]", "_", f"measured-{stem}")[:100])
    keep_clear_of_studies(runtime.out, name)
    table = runtime.out / "reports" / name / "table.csv"
    rows: list[dict[str, object]] = []
    failures: list[Exception] = []
    for result in measure_all(request, runtime):
        if isinstance(result, Refusal):
            failures.append(result)
            continue
        failures += [result.failure] if result.failure else []
        print(display.computed_line(result.computed))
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


def _request(composed: Composed) -> Request:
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
        checks.path(settings[key]) if settings[key] else None for key in ("checkpoint", "init")
    )
    return Request(
        checkpoint,
        tuple(map(str, names if isinstance(names, list) else [names])),
        init,
        reading.model(settings),
        dataset,
        catalogue.measuring(settings, reading.attack(settings)),
        checks.choice("precision", settings["precision"], ("auto", "fp32", "bf16")),
    )


def _row(result: Measured, request: Request) -> dict[str, object]:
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
