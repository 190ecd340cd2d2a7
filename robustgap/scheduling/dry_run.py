"""The dry run: what a study would do and cost. It writes nothing."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustgap.config import AnalysisSettings, Local, Plan, Runtime, Slurm, Task
from robustgap.config.component import add_import_paths
from robustgap.formatting import format_bytes, format_duration, plural
from robustgap.scheduling import console, cost, flops, local, preflight
from robustgap.scheduling.run_status import run_statuses
from robustgap.scheduling.slurm import commands
from robustgap.scheduling.slurm.job_arrays import PlannedArray, plan_arrays
from robustgap.scheduling.slurm.job_queue import read_queue
from robustgap.scheduling.slurm.submit import array_record, sbatch_script
from robustgap.store.studies import study_folder

PATIENCE = 3  # seconds; the plan is of use without a cluster too
FACTORS_SHOWN = 3
BASES = {
    "same model": "from this study's finished runs of the same model",
    "other models": "from operation counts, at the rate of this study's finished runs",
    "measured": (
        "at the rates measured on one core of a 2.0 GHz Xeon, which are assumed to hold here "
        "(for a GPU, give device=cuda)"
    ),
    "assumed": (
        f"from operation counts, at an assumed {flops.GPU_FLOP_PER_SECOND / 1e12:g} "
        "TFLOP/s on a GPU (not measured; small models and batches reach far less)"
    ),
    "unknown": "unknown, and left out",
}


@dataclass(frozen=True)
class DryRun:
    record: dict[str, Any]  # for scripts
    lines: list[str]  # for people


def dry_run(
    plan: Plan, runtime: Runtime, site: Local | Slurm, analysis: AnalysisSettings
) -> DryRun:
    queue = read_queue(runtime.out, always_ask=isinstance(site, Slurm), seconds=PATIENCE)
    statuses = run_statuses(plan.tasks, runtime.out, queue)
    pending = [task for task, s in zip(plan.tasks, statuses, strict=True) if s.stage]
    untrained = {s.id: s.epoch or 0 for s in statuses if s.stage == "train"}
    order, scripts = [task.id for task in local.start_order(pending)], []
    if isinstance(site, Slurm) and pending:
        limit = site.max_array or commands.DEFAULT_ARRAY_LIMIT
        if queue.error:
            scripts = [
                f"SLURM cannot be asked ({queue.error}), so arrays are split at {limit:,} jobs."
            ]
        elif site.max_array is None:
            limit = commands.array_limit(PATIENCE)
        batches = plan_arrays(plan.tasks, statuses, queue, site, limit)
        scripts += _scripts(plan, batches, runtime.out, site, analysis)
        new = dict.fromkeys(t.id for batch in batches for pack in batch.packs for t in pack)
        order = [*(run_id for run_id in order if run_id not in new), *new]

    add_import_paths(runtime.import_paths)
    for task in plan.tasks:
        flops.count_model_size(task.recipe)
    price = cost.price(plan, statuses, runtime, site)
    missing = preflight.missing_data_of(pending, runtime)
    ids = set(order)
    unmeasured = sum(cell.run_id in ids for cell in plan.cells)
    disk = {task.id: flops.disk_bytes(task.recipe) for task in plan.tasks}
    record = {
        "study": plan.name,
        "trainings": len(plan.tasks),
        "models": len(plan.cells),
        "trainings_left": len(untrained),
        "models_left": unmeasured,
        "device_hours": price.seconds / 3600,
        "hours_by_stage": {stage: seconds / 3600 for stage, seconds in price.stages.items()},
        "hours_by_level": _by_level(plan, pending, price),
        "calibrated": all(run.basis not in BASES for run in price.runs.values()),
        "basis": dict(Counter(run.basis for run in price.runs.values())),
        "disk_gb": sum(size or 0 for size in disk.values()) / 1e9,
        "disk_left_gb": sum(disk[run_id] or 0 for run_id in untrained) / 1e9,
        "resume_writes_gb": sum(_writes(t, untrained, runtime) for t in pending) / 1e9,
        "memory_gb": _memory(pending, price),
        "missing_data": missing,
        "run_ids": order,
    }
    lines = [
        console.headline(plan, statuses),
        *console.damaged_lines(statuses),
        f"Left: {plural(len(untrained), 'training')}, "
        f"and the measures of {plural(unmeasured, 'model')}.",
        *_disk_lines(record, list(disk.values()).count(None), runtime),
    ]
    if pending:
        flop = sum(
            (flops.training_flop(t.recipe) or 0) * (1 - untrained[t.id] / t.recipe.epochs)
            for t in pending
            if t.id in untrained
        )
        lines += [*_compute_lines(record, flop), *_memory_lines(record, site)]
    lines += [*(missing or ["No data is missing."]), *scripts]
    return DryRun(record, [*lines, "This was a dry run: nothing was written."])


def _writes(task: Task, untrained: dict[str, int], runtime: Runtime) -> float:
    recipe = task.recipe
    epochs = range(untrained.get(task.id, recipe.epochs) + 1, recipe.epochs + 1)
    always = {*(recipe.keep_epochs or ()), recipe.epochs}
    count = sum(epoch % runtime.checkpoint_every == 0 or epoch in always for epoch in epochs)
    return count * (flops.state_bytes(recipe) or 0)


def _by_level(
    plan: Plan, pending: Sequence[Task], price: cost.Price
) -> dict[str, dict[str, float]]:
    """The factors whose levels differ most in cost come first."""
    hours: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for task in pending:
        for factor in (factor for factor in plan.factors if factor in task.labels):
            level = "none" if task.labels[factor] is None else str(task.labels[factor])
            hours[factor][level] += price.runs[task.id].seconds / 3600
    varied = [(factor, dict(levels)) for factor, levels in hours.items() if len(levels) > 1]
    return dict(sorted(varied, key=lambda item: min(item[1].values()) - max(item[1].values())))


def _memory(pending: Sequence[Task], price: cost.Price) -> dict[str, dict[str, float]]:
    """The most that a job or a worker needs, by model."""
    most: dict[str, dict[str, float]] = defaultdict(dict)
    for task in pending:
        for where, size in price.runs[task.id].memory.items():
            known = most[str(task.labels.get("model"))]
            known[where] = max(known.get(where, 0), size / 1e9)
    return dict(most)


def _disk_lines(record: dict[str, Any], unknown: int, runtime: Runtime) -> Iterator[str]:
    if not record["disk_gb"]:
        yield "Disk: unknown for these models."
        return
    whole, left = (format_bytes(record[key] * 1e9) for key in ("disk_gb", "disk_left_gb"))
    more = f" Unknown for {unknown:,} more trainings." if unknown else ""
    yield f"Disk: about {whole} of weights, {left} of it for the trainings left.{more}"
    if writes := record["resume_writes_gb"]:
        yield (
            f"  Resume state: {format_bytes(writes * 1e9)} written in the background, and not "
            f"kept. checkpoint_every={5 * runtime.checkpoint_every} writes about a fifth of that."
        )


def _compute_lines(record: dict[str, Any], flop: float) -> Iterator[str]:
    def listed(hours: dict[str, float]) -> str:
        return ", ".join(
            f"{name} {format_duration(3600 * part)}" for name, part in hours.items() if part
        )

    if set(record["basis"]) == {"unknown"}:
        yield "Compute: unknown for these models."
    else:
        counted = f" ({flop:.1e} FLOP of training)" if flop else ""
        total = format_duration(3600 * record["device_hours"])
        yield f"Compute: about {total}, summed over workers{counted}."
        yield f"  By stage: {listed(record['hours_by_stage'])}."
        for factor, levels in list(record["hours_by_level"].items())[:FACTORS_SHOWN]:
            parts = (
                f"{format_duration(3600 * hours)} for {level}" for level, hours in levels.items()
            )
            yield f"  By {factor}: {', '.join(parts)}."
        for basis, count in record["basis"].items():
            yield f"  {plural(count, 'training')}: {BASES.get(basis, basis)}."
    if not record["calibrated"]:
        yield "  For a measured price, give `robustgap calibrate` the same settings first."


def _memory_lines(record: dict[str, Any], site: Local | Slurm) -> Iterator[str]:
    if not record["memory_gb"]:
        return
    how = "" if record["calibrated"] else " (assumed)"
    for where in "host", "device":
        parts = [f"{m} {gb[where]:.1f} GB" for m, gb in record["memory_gb"].items() if where in gb]
        if parts:
            holder = "job" if isinstance(site, Slurm) else "worker"
            yield f"{where.capitalize()} memory of a {holder}{how}: {', '.join(parts)}."
    if isinstance(site, Slurm):
        unasked = [
            gb["host"]
            for model, gb in record["memory_gb"].items()
            if not any(flag.startswith("mem") for flag, _ in site.request("train", model).flags)
        ]
        if unasked:
            yield (
                "  The jobs ask for no memory, and sites often grant only 4 GB. "
                f"Give cluster.mem={math.ceil(1.25 * max(unasked))}G."
            )


def _scripts(
    plan: Plan, batches: Sequence[PlannedArray], out: Path, site: Slurm, analysis: AnalysisSettings
) -> Iterator[str]:
    if len(batches) == 1:
        yield "There is nothing to submit."
        return
    yield f"Jobs: {sum(len(batch.packs) for batch in batches):,}, in {len(batches):,} submissions."
    shown, code = set(), study_folder(out, plan.name) / "code/SNAPSHOT"
    for number, batch in enumerate(batches, 1):
        batch.id = f"ID{number}"
        yield f"\n{batch.id}: {plural(len(batch.packs), batch.stage + ' job')}"
        if (batch.stage, batch.request) in shown:
            yield f"As above, with the dependency {batch.dependency() or 'left out'}."
            continue
        shown.add((batch.stage, batch.request))
        array = array_record(batch, plan, analysis)
        yield sbatch_script(batch, array.name, array.folder(out), site, code)
