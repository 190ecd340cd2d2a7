"""The dry run: what a study would do and cost. It writes nothing."""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from robustgap.config import AnalysisSettings, Local, Plan, Runtime, Slurm, Task
from robustgap.config.schema import Flag, Settings, parse
from robustgap.errors import Refusal
from robustgap.formatting import format_bytes, format_duration, plural
from robustgap.planning import cost, flops, preflight
from robustgap.planning.job_arrays import plan_arrays
from robustgap.planning.outdated import as_if_settled
from robustgap.planning.trial.trial_process import run_trial
from robustgap.scheduling import console
from robustgap.scheduling.run_status import run_statuses
from robustgap.scheduling.slurm import commands
from robustgap.scheduling.slurm.job_queue import read_queue
from robustgap.scheduling.slurm.sbatch import Arrays, sbatch_script
from robustgap.scheduling.slurm.submit import array_record
from robustgap.store.run import with_work_left
from robustgap.store.studies import replacement_lines, study_folder

SLURM_TIMEOUT = 3  # seconds; short, because a dry run is also useful without a cluster
FACTORS_SHOWN = 3
BASES = {
    "same model": "from this study's finished runs of the same model",
    "other models": "from operation counts, at the speed of this study's finished runs",
    "measured": (
        "at the rates measured on one core of a 2.0 GHz Xeon, which are assumed to hold here "
        "(for a GPU, give device=cuda)"
    ),
    "assumed": (
        f"from operation counts, at an assumed {flops.GPU_FLOP_PER_SECOND / 1e12:g} "
        "TFLOP/s on a GPU (not measured; small models and batches reach far less)"
    ),
    "unknown": "unknown, and not included in the total",
}

Table = dict[str, dict[str, float]]


def is_dry_run(settings: Settings) -> bool:
    is_dry, as_json = (parse(Flag, settings[key], key) for key in ("dry_run", "json"))
    if as_json and not is_dry:
        raise Refusal("json=true needs dry_run=true. For progress: robustgap status json=true")
    return is_dry


def print_dry_run(
    plan: Plan, runtime: Runtime, site: Local | Slurm, analysis: AnalysisSettings, as_json: bool
) -> None:
    with redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
        record, lines = dry_run(plan, runtime, site, analysis)
    print(json.dumps(record, indent=1) if as_json else "\n".join(lines))


def dry_run(
    plan: Plan, runtime: Runtime, site: Local | Slurm, analysis: AnalysisSettings
) -> tuple[dict[str, Any], list[str]]:
    """The result of the dry run, both as a record for json=true and as lines of text."""
    queue = read_queue(runtime.out, always_ask=isinstance(site, Slurm), seconds=SLURM_TIMEOUT)
    statuses = as_if_settled(run_statuses(plan.tasks, runtime.out, queue), runtime)
    pending = with_work_left(plan.tasks, statuses)
    untrained = {s.id: s.epoch or 0 for s in statuses if s.stage == "train"}
    order, scripts = [task.id for task in plan.in_start_order(pending)], []
    if isinstance(site, Slurm) and pending:
        if queue.error:
            limit = site.max_array or commands.DEFAULT_ARRAY_LIMIT
            scripts = [f"Cannot reach SLURM ({queue.error}), so arrays get at most {limit:,} jobs."]
        else:
            site = replace(site, max_array=site.max_array or commands.array_limit(SLURM_TIMEOUT))
        arrays = plan_arrays(plan.in_start_order(plan.tasks), statuses, queue, site)
        scripts += _scripts(plan, arrays, runtime.out, site, analysis)
        new = dict.fromkeys(t.id for array in arrays for t in array.tasks)
        order = [*(run_id for run_id in order if run_id not in new), *new]

    preflight.check_settings(pending)
    run_trial(pending, statuses, runtime, here=False, dry=True)
    for task in plan.tasks:
        flops.count_model_size(task.recipe)
    estimate = cost.estimate(plan, statuses, runtime, site)
    missing = preflight.missing_data_of(pending, runtime)
    shortage = preflight.disk_shortage(plan.tasks, statuses, runtime.out)
    ids = set(order)
    unmeasured = sum(cell.run_id in ids for cell in plan.cells)
    disk = {task.id: flops.disk_bytes(task.recipe) for task in plan.tasks}
    record = {
        "study": plan.name,
        "trainings": len(plan.tasks),
        "trainings_in_grid": plan.grid_size or len(plan.tasks),
        "models": len(plan.cells),
        "trainings_left": len(untrained),
        "models_left": unmeasured,
        "device_hours": estimate.seconds / 3600,
        "hours_by_stage": {stage: seconds / 3600 for stage, seconds in estimate.stages.items()},
        "hours_by_level": _by_level(plan, pending, estimate),
        "calibrated": all(run.is_calibrated for run in estimate.runs.values()),
        "basis": dict(Counter(run.basis for run in estimate.runs.values())),
        "disk_gb": sum(disk.values()) / 1e9,
        "disk_left_gb": sum(disk[run_id] for run_id in untrained) / 1e9,
        "disk_is_short": shortage is not None,
        "resume_writes_gb": sum(_writes(t, untrained, estimate, runtime) for t in pending) / 1e9,
        "memory_gb": _memory(pending, estimate),
        "missing_data": missing,
        "run_ids": order,
    }
    lines = [
        console.headline(plan, statuses),
        *replacement_lines(runtime.out, plan, "would replace"),
        *console.blocked_lines(statuses),
        *console.edited_measure_lines(statuses),
        f"Left: {plural(len(untrained), 'training')}, "
        f"and the measures of {plural(unmeasured, 'model')}.",
        *(() if plan.only_audits else _disk_lines(record, list(disk.values()).count(0))),
        *filter(None, [shortage]),
    ]
    if pending:
        recipes = [task.recipe for task in pending if task.id in untrained]
        shares = [(recipe, 1 - untrained[recipe.id] / recipe.epochs) for recipe in recipes]
        flop = sum(flops.training_flop(recipe) * share for recipe, share in shares)
        lines += [*_compute_lines(record, flop), *_memory_lines(record, site)]
    lines += [*(missing or ["No data is missing."]), *scripts]
    return record, [*lines, "This was a dry run: nothing was written."]


def _writes(task: Task, done: dict[str, int], estimate: cost.StudyCost, runtime: Runtime) -> float:
    """The bytes that the run will write so that it can resume."""
    recipe, price = task.recipe, estimate.runs[task.id]
    epochs = range(done.get(task.id, recipe.epochs) + 1, recipe.epochs + 1)
    left = price.sharing * (price.stages["training"] + price.stages["validation"])
    size, saves, unsaved = flops.state_bytes(recipe), 0.0, 0.0
    each = left / max(1, len(epochs))
    for epoch in epochs:
        by_clock, unsaved = divmod(unsaved + each, runtime.checkpoint_seconds)
        wanted = runtime.saves_after(epoch, epoch * each, each, unsaved, size)
        if wanted or epoch in (recipe.keep_epochs or ()):
            saves, unsaved = saves + 1, 0
        saves += by_clock
    return saves * size


def _by_level(plan: Plan, pending: list[Task], estimate: cost.StudyCost) -> Table:
    """The hours by factor and level. The factors whose levels differ most in cost come first."""
    hours: Table = defaultdict(lambda: defaultdict(float))
    for task in pending:
        for factor in (factor for factor in plan.factors if factor in task.labels):
            level = "none" if task.labels[factor] is None else str(task.labels[factor])
            hours[factor][level] += sum(estimate.runs[task.id].stages.values()) / 3600
    varied = [(factor, dict(levels)) for factor, levels in hours.items() if len(levels) > 1]
    return dict(sorted(varied, key=lambda item: min(item[1].values()) - max(item[1].values())))


def _memory(pending: list[Task], estimate: cost.StudyCost) -> Table:
    """The peak host and device memory of one job or worker in GB, by model."""
    peaks: Table = defaultdict(dict)
    for task in pending:
        for where, size in estimate.runs[task.id].memory.items():
            peak = peaks[str(task.labels.get("model"))]
            peak[where] = max(peak.get(where, 0), size / 1e9)
    return dict(peaks)


def _disk_lines(record: dict[str, Any], unknown: int) -> Iterator[str]:
    if not record["disk_gb"]:
        yield "Disk: unknown for these models."
        return
    total, left = (format_bytes(record[key] * 1e9) for key in ("disk_gb", "disk_left_gb"))
    more = f" Unknown for {unknown:,} more trainings." if unknown else ""
    yield f"Disk: about {total} of weights, {left} of it for the trainings left.{more}"
    if writes := record["resume_writes_gb"]:
        yield (
            f"  For resuming, {format_bytes(writes * 1e9)} is written in the background and later "
            f"deleted. A larger checkpoint_minutes or checkpoint_every writes less."
        )


def _compute_lines(record: dict[str, Any], flop: float) -> Iterator[str]:
    def duration(hours: float) -> str:
        return format_duration(3600 * hours)

    if set(record["basis"]) == {"unknown"}:
        yield "Compute: unknown for these models."
    else:
        counted = f" ({flop:.1e} FLOP of training)" if flop else ""
        yield f"Compute: about {duration(record['device_hours'])}, summed over workers{counted}."
        stages = (f"{name} {duration(h)}" for name, h in record["hours_by_stage"].items() if h)
        yield f"  By stage: {', '.join(stages)}."
        for factor, levels in list(record["hours_by_level"].items())[:FACTORS_SHOWN]:
            parts = (f"{duration(hours)} for {level}" for level, hours in levels.items())
            yield f"  By {factor}: {', '.join(parts)}."
        for basis, count in record["basis"].items():
            yield f"  {plural(count, 'training')}: {BASES.get(basis, basis)}."
    if not record["calibrated"]:
        yield "  For a better estimate, first run `robustgap calibrate` with the same settings."


def _memory_lines(record: dict[str, Any], site: Local | Slurm) -> Iterator[str]:
    how = "" if record["calibrated"] else " (assumed)"
    for where in "host", "device":
        parts = [f"{m} {gb[where]:.1f} GB" for m, gb in record["memory_gb"].items() if where in gb]
        if parts:
            holder = "job" if isinstance(site, Slurm) else "worker"
            yield f"{where.capitalize()} memory of a {holder}{how}: {', '.join(parts)}."
    if isinstance(site, Slurm):
        needed = [
            gb["host"]
            for model, gb in record["memory_gb"].items()
            if not any(flag.startswith("mem") for flag, _ in site.request("train", model).flags)
        ]
        if needed:
            yield (
                "  The jobs do not request any memory, and many sites then give only 4 GB. "
                f"Set cluster.mem={math.ceil(1.25 * max(needed))}G."
            )


def _scripts(
    plan: Plan, arrays: Arrays, out: Path, site: Slurm, analysis: AnalysisSettings
) -> Iterator[str]:
    if len(arrays) == 1:  # only the report
        yield "There is nothing to submit."
        return
    yield f"Jobs: {sum(len(array.packs) for array in arrays):,}, in {len(arrays):,} submissions."
    shown, code = set(), study_folder(out, plan.name) / "code/SNAPSHOT"
    for number, array in enumerate(arrays, 1):
        array.id = f"ID{number}"
        yield f"\n{array.id}: {plural(len(array.packs), array.stage + ' job')}"
        if (array.stage, array.request) in shown:
            yield f"The same script as above, with this dependency: {array.dependency() or 'none'}."
            continue
        shown.add((array.stage, array.request))
        record = array_record(array, plan, analysis)
        yield sbatch_script(array, record.name, record.folder(out), site, code)
