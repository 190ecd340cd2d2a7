"""The plan that a study last ran with, kept so that `status` and `analyze` need only its name."""

from dataclasses import replace
from pathlib import Path

from robustgap.config import MeasureConfig, Plan
from robustgap.errors import Refusal, suggest
from robustgap.store.files import parsing, write_json
from robustgap.store.run import FORMAT, read_versioned
from robustgap.store.serialization import from_record, to_record


def study_folder(out: Path, name: str) -> Path:
    return out / "studies" / name


def save_plan(out: Path, plan: Plan) -> None:
    # Most tasks share their measures, which are stored once and referred to by position.
    shared = list({id(task.measuring): task.measuring for task in plan.tasks}.values())
    positions = {id(measuring): position for position, measuring in enumerate(shared)}
    record = to_record(replace(plan, tasks=()))
    record["tasks"] = [
        to_record(vars(task) | {"measuring": positions[id(task.measuring)]}) for task in plan.tasks
    ]
    content = {"format": FORMAT, "measurings": to_record(shared), "plan": record}
    write_json(study_folder(out, plan.name) / "plan.json", content)


def load_plan(out: Path, name: str) -> Plan | None:
    path = study_folder(out, name) / "plan.json"
    content = read_versioned(path)
    if content is None:
        return None
    with parsing(path):
        shared = [from_record(MeasureConfig, measuring) for measuring in content["measurings"]]
        for task in content["plan"]["tasks"]:
            task["measuring"] = shared[task["measuring"]]
        return from_record(Plan, content["plan"])


def study_names(out: Path) -> list[str]:
    return sorted(path.parent.name for path in out.glob("studies/*/plan.json"))


def require_plan(out: Path, name: str) -> Plan:
    plan = load_plan(out, name)
    if plan is None:
        names = study_names(out)
        hint = suggest(name, names) if names else "Give the out= that it ran with."
        raise Refusal(f"No study named '{name}' has run under {out}. {hint}")
    return plan


def check_report_name(out: Path, name: str) -> None:
    """Refuse a report name that would overwrite a study's report."""
    if name in study_names(out):
        raise Refusal(f"The report '{name}' belongs to the study of that name. Give another name=.")
