"""Estimates the time and memory of a study's remaining work, from a profile if there is one."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from robustgap.config import Component, Local, Plan, Recipe, Runtime, Slurm, Task, fingerprint
from robustgap.config.measure_config import (
    AUDIT_MEASURE,
    CURVE_MEASURE,
    ERRORS_MEASURE,
    MeasureConfig,
)
from robustgap.data.datasets import dataset_sizes
from robustgap.planning import flops
from robustgap.scheduling import local, pool
from robustgap.store import profiles, values
from robustgap.store.external_results import load_result
from robustgap.store.profiles import Curve, Mode, Profile, Timing, interpolate
from robustgap.store.run import Run, RunStatus

STAGES = "training", "validation", "measures"
ASSUMED_ROBUST = 0.5  # the share of images that survive an attack, until it is measured
REPORT_STARTS = 2  # a report takes about this many times as long as the start of a worker
MAX_EXTRAPOLATION = 20  # an estimate is rough beyond this multiple of the largest timed size
ROUGH = (
    ", but only roughly: part of the work was not timed, or only at a much smaller size "
    "(calibrate this study, with a larger minutes=)"
)


@dataclass(frozen=True)
class RunCost:
    stages: dict[str, float]  # the remaining device seconds of training, validation and measures
    basis: str  # the source of the estimate
    memory: dict[str, float]  # host and device bytes, including the runs that share the device
    sharing: int  # how many runs share the device, so the wall time is that much longer

    @property
    def is_calibrated(self) -> bool:
        return self.basis.startswith("calibrated")


@dataclass(frozen=True)
class StudyCost:
    runs: dict[str, RunCost]  # by run id
    stages: dict[str, float]  # seconds summed over the runs, plus the start-up and the report

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())


@dataclass(frozen=True)
class Placement:
    """The kind of device that a run will use, and how many runs will share it."""

    on_cpu: bool
    runs_per_gpu: int
    at_once: int  # the runs that slow one another down; on a CPU, the runs of all workers
    threads: int | None  # None on a GPU


def estimate(
    plan: Plan, statuses: Sequence[RunStatus] | None, runtime: Runtime, site: Local | Slurm
) -> StudyCost:
    """Without `statuses`, this prices the whole study, as if none of it had run."""
    saved = [p for p in profiles.load_all(runtime.out) if p.hardware.torch == version("torch")]
    if statuses is None:
        statuses = [RunStatus(task.id, task.labels, "todo", "train") for task in plan.tasks]
        runtime = replace(runtime, out=Path(os.devnull))  # so that no stored measure is found
    pairs = list(zip(plan.tasks, statuses, strict=True))
    pending = [(t, t.recipe.epochs if t.external else s.epoch or 0) for t, s in pairs if s.stage]
    speeds = _speeds([t.recipe for t, s in pairs if s.is_trained and not t.external], runtime)
    runs, once = {}, {}
    for task, epoch in pending:
        place = _placement(task, runtime, site, len(pending), saved)
        profile = _profile_for(task.recipe, saved, place, isinstance(site, Slurm))
        if profile:
            timing = profile.models[model_key(task.recipe)]
            basis = f"calibrated on {profile.hardware}"
        else:
            timing, basis = _guess(task.recipe, runtime, place, speeds)
        runs[task.id] = _price(task, epoch, runtime, place, timing, basis)
        if profile and isinstance(site, Local):  # the command starts first, and then its workers
            starts = 1 + math.ceil(place.at_once / place.runs_per_gpu)
            once["start-up"] = starts * profile.overhead.get("start", 0)
            once["report"] = REPORT_STARTS * profile.overhead.get("start", 0)
    stages = {stage: sum(cost.stages[stage] for cost in runs.values()) for stage in STAGES}
    return StudyCost(runs, stages | once)


def model_key(recipe: Recipe) -> str:
    return profiles.model_key(recipe, dataset_sizes(recipe.dataset).shape)


def measure_key(measure: Component) -> str:
    return f"{measure.target.rpartition('.')[2]}-{fingerprint(measure)}"


def timed_as(name: str, measuring: MeasureConfig) -> Component:
    """The measure whose time for a pass prices this one.

    An audit skips most of its attacks on synthetic images, so its own timing would be too low.
    """
    is_audit = measuring.audits and name in (AUDIT_MEASURE, CURVE_MEASURE)
    return measuring.measures[ERRORS_MEASURE if is_audit and not measuring.only_audits else name]


def training_seconds(recipe: Recipe, timing: Timing, mode: str) -> float:
    """The time of one epoch's training steps. A smaller last batch always runs in eager mode."""
    steps, size = timing.modes["eager"].steps, recipe.batch_size
    full, rest = divmod(dataset_sizes(recipe.dataset).train, size)
    if recipe.extra_data:
        full, rest = full + bool(rest), 0
    full_batches = full * interpolate(steps, size) * profiles.share_of_eager(timing, mode, size)
    factor = timing.kinds.get(profiles.step_kind(recipe))
    factor = factor or flops.passes(recipe) / timing.reference_passes
    return factor * (full_batches + (interpolate(steps, rest) if rest else 0))


def _placement(
    task: Task, runtime: Runtime, site: Local | Slurm, tasks: int, saved: Sequence[Profile]
) -> Placement:
    if isinstance(site, Slurm):
        request = site.request("train", task.labels.get("model"))
        on_cpu, count = runtime.device == "cpu", request.runs_per_gpu
        if runtime.device == "auto" and not request.has_gpu:  # a site may still give it a GPU
            on_cpu = next((p.hardware.kind == "cpu" for p in saved if p.on_slurm), False)
        threads = pool.worker_runtimes(runtime, ["cpu"] * count, request.cpus or 1)[0].threads
        return Placement(on_cpu, count, count, threads if on_cpu else None)
    if not local.has_no_gpu(runtime):
        return Placement(False, site.runs_per_gpu, min(site.runs_per_gpu, tasks), None)
    slots = local.slots(runtime, site, ["cpu"])
    return Placement(True, site.runs_per_gpu, min(len(slots), tasks), slots[0].threads)


def _profile_for(
    recipe: Recipe, saved: Sequence[Profile], place: Placement, on_slurm: bool
) -> Profile | None:
    """The newest profile from where the study will run, or else from that kind of device."""
    same_kind = [p for p in saved if (p.hardware.kind == "cpu") == place.on_cpu]
    usable = [p for p in same_kind if model_key(recipe) in p.models]
    usable.sort(key=lambda p: (p.on_slurm != on_slurm, p.hardware.threads != place.threads))
    return usable[0] if usable else None


def _evaluations(recipe: Recipe, epoch: int, runtime: Runtime) -> Counter[int]:
    """How many times the training attacks a set of each size after `epoch`."""
    sizes, epochs = dataset_sizes(recipe.dataset), range(epoch + 1, recipe.epochs + 1)
    counts = Counter({flops.validation_images(recipe): len(epochs)})
    logged = sum(later % runtime.history_every == 0 or later == recipe.epochs for later in epochs)
    for images in sizes.train, sizes.test:
        counts[min(images, runtime.history_size)] += logged
        counts[images] += bool(recipe.induced and epoch == 0)  # to create the induced data
    del counts[0]
    return counts


def _missing_measures(task: Task, runtime: Runtime) -> Iterator[tuple[Component, float]]:
    """For each missing measure of each checkpoint: what it is timed as, and its forward passes."""
    run, sizes = Run.of(runtime.out, task), dataset_sizes(task.recipe.dataset)
    for checkpoint, measuring in task.to_measure.items():
        folder = run.measures(checkpoint)
        done = load_result(run, measuring).by_measure if task.external else {}
        missing = [name for name in values.missing(folder, measuring) if name not in done]
        robust = _robust_shares(folder, measuring) if missing else {}
        for name in missing:
            measure = measuring.measures[name]
            passes = flops.measure_passes(measure, measuring, task.recipe, sizes, robust)
            yield timed_as(name, measuring), passes


def _robust_shares(folder: Path, measuring: MeasureConfig) -> dict[str, float]:
    """The share of each split that PGD left. The strong attacks spend their time on those."""
    has_errors = ERRORS_MEASURE in measuring.measures.keys() - values.missing(folder, measuring)
    errors = values.load(folder, measuring, ERRORS_MEASURE) if has_errors else {}
    found = {split: errors.get(f"{split}_robust_error") for split in ("train", "test")}
    return {
        split: 1 - error.value / 100 if error and not error.reason else ASSUMED_ROBUST
        for split, error in found.items()
    }


def _price(
    task: Task, epoch: int, runtime: Runtime, place: Placement, timing: Timing, basis: str
) -> RunCost:
    recipe, sizes = task.recipe, dataset_sizes(task.recipe.dataset)
    epochs = recipe.epochs - epoch
    mode = profiles.choose_mode(runtime.compile, not place.on_cpu, timing, recipe, sizes.train)
    training = epochs * (training_seconds(recipe, timing, mode) + timing.overhead.get("epoch", 0))
    if epochs:
        training += timing.overhead.get("run", 0)
        training += timing.modes[mode].setup_seconds if mode in timing.modes else 0
    # Work that was not timed is estimated from the time of one forward pass.
    batch = runtime.eval_batch_size
    per_pass = interpolate(timing.modes["eager"].steps, batch) / batch / timing.reference_passes
    ratios = [recipe.batch_size / max(map(int, timing.modes["eager"].steps))]  # needed / timed

    def seconds(curve: Curve | None, size: float, passes: float) -> float:
        ratios.append(size / max(map(float, curve)) if curve else math.inf)
        return interpolate(curve, size) if curve else per_pass * passes

    validation = sum(
        times * seconds(timing.validation, size, flops.VALIDATION_PASSES * size)
        for size, times in _evaluations(recipe, epoch, runtime).items()
        if times
    )
    measures = sum(
        seconds(timing.measures.get(measure_key(measure)), passes, passes)
        for measure, passes in _missing_measures(task, runtime)
    )
    measures += len(task.to_measure) * timing.overhead.get("probe", 0)
    if basis.startswith("calibrated"):
        rough = max(ratios) > MAX_EXTRAPOLATION or profiles.step_kind(recipe) not in timing.kinds
        basis += f", in mode {mode}" + ROUGH * rough

    sharing = min(place.runs_per_gpu, place.at_once)
    share = _slowdown(timing.slowdown, place) / sharing
    stages = {"training": training, "validation": validation, "measures": measures}
    memory = dict(timing.memory)
    if "device" in memory and mode in timing.modes:
        memory["device"] = timing.device_bytes(mode)
    return RunCost(
        {stage: share * seconds for stage, seconds in stages.items()},
        basis,
        {where: place.runs_per_gpu * size for where, size in memory.items()},
        sharing,
    )


def _slowdown(timed: Curve, place: Placement) -> float:
    """The slowdown from sharing a device. Once it is full, more runs add no throughput."""
    curve = timed or {"1": 1.0}
    max_timed = max(map(int, curve))
    capacity = max(max_timed, local.cores() // place.threads) if place.threads else max_timed
    return interpolate(curve, min(place.at_once, max_timed)) * max(1, place.at_once / capacity)


def _all_passes(recipe: Recipe, runtime: Runtime) -> float:
    """The forward passes of a whole training, with its validation."""
    validated = sum(size * times for size, times in _evaluations(recipe, 0, runtime).items())
    trained = dataset_sizes(recipe.dataset).train * recipe.epochs
    return flops.passes(recipe) * trained + flops.VALIDATION_PASSES * validated


def _speeds(finished: Sequence[Recipe], runtime: Runtime) -> dict[str, float]:
    """The seconds that finished runs took for a pass of each model, and for a FLOP of any model."""
    spent, work = defaultdict[str, float](float), defaultdict[str, float](float)
    for recipe in finished:
        result, size = Run.at(runtime.out, recipe.id).result(), flops.model_size(recipe)
        for key, unit in (model_key(recipe), 1), ("flop", size.flop):
            if result and unit:
                spent[key] += result.seconds
                work[key] += unit * _all_passes(recipe, runtime)
    return {key: spent[key] / work[key] for key in work}


def _guess(
    recipe: Recipe, runtime: Runtime, place: Placement, speeds: dict[str, float]
) -> tuple[Timing, str]:
    """A timing in which all work takes the same time for each forward pass, and its source."""
    size, slowdown = flops.model_size(recipe), _slowdown({}, place)  # finished runs had it too
    if model_key(recipe) in speeds:
        per_pass, basis = speeds[model_key(recipe)] / slowdown, "same model"
    elif size is flops.UNKNOWN:
        per_pass, basis = 0, "unknown"
    elif "flop" in speeds:
        per_pass, basis = size.flop * speeds["flop"] / slowdown, "other models"
    elif place.on_cpu:
        per_pass, basis = flops.core_seconds(recipe) / _all_passes(recipe, runtime), "measured"
    else:
        per_pass, basis = size.flop / flops.GPU_FLOP_PER_SECOND, "assumed"
    host = flops.host_bytes(recipe, runtime.eval_batch_size, place.on_cpu)
    modes, memory = {"eager": Mode(steps={"1": per_pass})}, {"host": host} if host else {}
    return Timing(recipe.precision, "one pass", 1, 1, modes, memory=memory), basis
