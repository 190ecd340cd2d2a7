"""The plan that a study last ran with, kept so that `status` and `analyze` need only its name."""

import dataclasses
from pathlib import Path

from robustgap.config.measuring import Measuring
from robustgap.config.plan import Plan
from robustgap.config.records import from_record, to_record
from robustgap.store.files import damaged, write_json
from robustgap.store.run import FORMAT, read_versioned


def study_folder(out: Path, name: str) -> Path:
    return out / "studies" / name


def save_plan(out: Path, plan: Plan) -> None:
    # Most tasks share their measures, which are stored once and referred to by position.
    shared = list({id(task.measuring): task.measuring for task in plan.tasks}.values())
    positions = {id(measuring): position for position, measuring in enumerate(shared)}
    record = to_record(dataclasses.replace(plan, tasks=()))
    record["tasks"] = [
        to_record(vars(task) | {"measuring": positions[id(task.measuring)]}) for task in plan.tasks
    ]
    whole = {"format": FORMAT, "measurings": to_record(shared), "plan": record}
    write_json(study_folder(out, plan.name) / "plan.json", whole)


def load_plan(out: Path, name: str) -> Plan | None:
    path = study_folder(out, name) / "plan.json"
    whole = read_versioned(path)
    if whole is None:
        return None
    try:
        shared = [from_record(Measuring, measuring) for measuring in whole["measurings"]]
        for task in whole["plan"]["tasks"]:
            task["measuring"] = shared[task["measuring"]]
        return from_record(Plan, whole["plan"])
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(path, repr(error)) from None
