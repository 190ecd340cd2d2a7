"""Checks for missing data, code and disk space before any work starts. Few of them need torch."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from robustgap.config import Component, Runtime, Task
from robustgap.config.component import TIMM, add_import_paths
from robustgap.config.measure_config import AUDIT_MEASURE
from robustgap.config.parsing import rough_weights
from robustgap.data.load import missing_data
from robustgap.errors import Refusal
from robustgap.formatting import format_bytes
from robustgap.planning import flops
from robustgap.store.run import Run, RunStatus, checkpoints_of


def check(tasks: Sequence[Task], runtime: Runtime, trains: bool = True) -> None:
    """`trains=False` leaves out the code that only training needs, which may not be trusted."""
    if missing := missing_data_of(tasks, runtime):
        raise Refusal("\n".join(missing))
    check_code(tasks, runtime, trains)


def check_code(tasks: Sequence[Task], runtime: Runtime, trains: bool = True) -> None:
    if runtime.tensorboard and tasks and find_spec("tensorboard") is None:
        raise Refusal("tensorboard=true needs the package: pip install tensorboard")
    add_import_paths(runtime.import_paths)
    targets = {function.target for _, function in _functions(tasks, trains)}
    uses_apgd = any(task.measuring.gap_attack.startswith("APGD") for task in tasks)
    audits = (task.measuring.measures[AUDIT_MEASURE] for task in tasks if task.measuring.audits)
    uses_apgd |= any(audit.params.get("effort") == "full" for audit in audits)
    uses_apgd |= "robustgap.measures.gap_autoattack" in targets
    if uses_apgd and not find_spec("pyautoattack"):
        raise Refusal("APGD and AutoAttack need pyautoattack: pip install 'robustgap[autoattack]'.")
    for model in {task.recipe.model for task in tasks if task.recipe.model.target == TIMM}:
        from robustgap.models.timm_models import check_timm

        check_timm(str(model.params["name"]), model.params)
    for target in sorted(targets):
        package, dot, _ = target.partition(".")
        if not (package and dot) or find_spec(package) is None:
            raise Refusal(
                f"_target_ {target} is not found. Name it as file.function, and put the file in "
                "the folder given by --config-dir, or on PYTHONPATH."
            )
    check_settings(tasks, trains)
    for recipe in {t.recipe.method: t.recipe for t in tasks if t.recipe.label_smoothing}.values():
        if trains and not recipe.method.built_in:
            from robustgap.training.train_state import load_method

            load_method(recipe)  # refuses a method that would ignore the smoothing


def check_settings(tasks: Sequence[Task], trains: bool = True) -> None:
    for key, function in _functions(tasks, trains):
        function.check(key)


def _functions(tasks: Sequence[Task], trains: bool) -> list[tuple[str, Component]]:
    """Each function with the key of its settings, without repeats."""
    named = [item for task in tasks for item in task.recipe.functions(trains).items()]
    for measures in {id(task.measuring): task.measuring.measures for task in tasks}.values():
        named += [(f"measures.{name}", measure) for name, measure in measures.items()]
    return list({repr(item): item for item in named}.values())


def disk_shortage(tasks: Sequence[Task], statuses: Sequence[RunStatus], out: Path) -> str | None:
    """A message, if the weights that are still to come do not fit under `out`."""
    free = shutil.disk_usage(next(f for f in (out, *out.parents) if f.exists())).free
    left = [task.recipe for task, s in zip(tasks, statuses, strict=True) if s.stage == "train"]
    needed = 0.0
    for recipe in left:
        files, model = 1 + len(checkpoints_of(recipe)), recipe.model
        # Counting a model's weights imports torch, which a small study can do without.
        if model.is_own_architecture and 40 * rough_weights(model) * files * len(left) > free:
            flops.count_model_size(recipe)
        written = len(Run.at(out, recipe.id).stored_weights())
        needed += flops.disk_bytes(recipe) * max(0, 1 - written / files)
    if needed <= free:
        return None
    return (
        f"The trainings left need about {format_bytes(needed)} of disk, and {out} has "
        f"{format_bytes(free)} free. Give another out=, free space with `robustgap prune`, or run "
        "a part of the study with budget.runs=."
    )


def missing_data_of(tasks: Sequence[Task], runtime: Runtime) -> list[str]:
    sources = dict.fromkeys((task.recipe.dataset, task.recipe.extra_data) for task in tasks)
    messages = (m for source in sources for m in missing_data(*source, runtime.data_dir))
    return list(dict.fromkeys(messages))
