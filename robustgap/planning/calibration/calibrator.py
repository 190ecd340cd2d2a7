"""Runs the trials of a calibration within a time limit, starting with the most useful ones."""

import dataclasses
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from robustgap.config import Plan, Runtime, Task
from robustgap.data.datasets import dataset_sizes
from robustgap.errors import Refusal
from robustgap.planning import cost, flops
from robustgap.planning.calibration import trials
from robustgap.store import profiles
from robustgap.store.profiles import Profile, Timing
from robustgap.store.run import Run

SPARE_SECONDS = 20  # reserved for this command's own start-up and exit
GPU_RUN_COUNTS, MAX_CPU_RUNS = (1, 2, 3, 4, 6, 8), 16  # the numbers of runs to try at once
MIN_GAIN = 1.1  # more runs at once are recommended only if they raise throughput by this factor

_say = partial(print, flush=True)


class Model:
    """The tasks of a study that have the same model, and therefore share one timing."""

    def __init__(self, key: str, tasks: list[Task]) -> None:
        self.key, self.tasks = key, tasks
        self.name = str(tasks[0].labels.get("model"))
        self.batch_sizes = sorted({task.recipe.batch_size for task in tasks})
        # The reference recipe has a built-in method if possible, and the longest attack.
        recipe = max(
            (task.recipe for task in tasks),
            key=lambda r: (r.has_known_step, r.attack.steps if r.attack else 0, -flops.passes(r)),
        )
        middle = self.batch_sizes[(len(self.batch_sizes) - 1) // 2]
        self.reference = dataclasses.replace(recipe, batch_size=middle, induced=None)


def calibrate(
    plan: Plan, runtime: Runtime, seconds: float, workers: int, cores: int, on_slurm: bool = False
) -> bool:
    """Calibrate with the runtime of one worker, and return whether every model was timed."""
    deadline = time.monotonic() + seconds - min(SPARE_SECONDS, seconds / 10)

    def left() -> float:
        return deadline - time.monotonic()

    check = trials.run("device_check:check_device", left(), runtime, plan.tasks[0].recipe)
    if check.failure:
        raise Refusal(f"The device check failed: {check.failure}")
    hardware, start = check.value, check.first_seconds
    _say(f"Check passed on {hardware}: kernels run, and gradients and measures are right.")
    profile, models = Profile(hardware, on_slurm, time.time(), {"start": start}), _models(plan)
    earlier = (profiles.load(runtime.out, hardware) or profile).models.copy()
    on_gpu, failed = hardware.kind == "cuda", False
    later = 1.0 if on_gpu else 0.5  # time for a model's later trials, relative to its first one
    with _scratch(runtime.out) as scratch:
        for index, model in enumerate(models):
            budget = left() / (len(models) - index + later * len(models))
            settings = model.tasks, model.reference, scratch, budget - start
            trial = trials.run("timing:time_eager", 1.4 * budget + start, runtime, *settings)
            if trial.failure:
                failed |= trial.value is None or trial.failure != trials.OUT_OF_TIME
                how = "was timed only in part" if trial.value else "could not be timed"
                _say(f"{model.name} {how}: {trial.failure}")
            if trial.value:
                profile.models[model.key] = timing = trial.value
                if model.key in earlier and earlier[model.key].precision == timing.precision:
                    profiles.inherit(timing, earlier[model.key])
                _say(f"{model.name}, in {timing.precision}: {_step_time(timing, 'eager')}")
                profiles.save(runtime.out, profile)

    timed = [(model, profile.models[model.key]) for model in models if model.key in profile.models]
    modes = [pair for pair in timed if runtime.compile and pair[0].reference.has_known_step]
    for model, timing in modes if on_gpu else ():
        _try_mode(model, timing, "graph", left() / (2 * len(modes)), runtime)
    for model, timing in timed:
        counts = _run_counts(timing, hardware, workers, cores)
        if len(counts) > 1:
            recipe = dataclasses.replace(model.reference, batch_size=timing.batch_size)
            mode = "graph" if _auto_mode(model, timing, on_gpu) == "graph" else "eager"
            limit = left() / (1 + len(timed))
            trial = trials.run("modes:try_sharing", limit, runtime, recipe, mode, counts)
            timing.slowdown = trial.value or timing.slowdown
            if not trial.value:
                _say(f"{model.name}: several runs at once were not timed, because {trial.failure}")
    profiles.save(runtime.out, profile)
    # Compiling can take minutes, so start with the models that no earlier calibration compiled.
    for model, timing in sorted(modes, key=lambda m: ("compiled" in m[1].modes, -_hours(*m))):
        if runtime.compile != "graph":
            _try_mode(model, timing, "compiled", left(), runtime)
    path = profiles.save(runtime.out, profile)
    for model, timing in timed:
        _say(f"{model.name}: {_advice(model, timing, on_gpu)}")
    _say(f"Profile: {path}")
    _say("For a cost estimate, run `robustgap study` with these settings and dry_run=true.")
    return not failed


def _models(plan: Plan) -> list[Model]:
    grouped = defaultdict(list)
    for task in plan.tasks:
        grouped[cost.model_key(task.recipe)].append(task)
    return [Model(key, tasks) for key, tasks in grouped.items()]


def _try_mode(model: Model, timing: Timing, mode: str, seconds: float, runtime: Runtime) -> None:
    # A graph gains most on small batches, so try all sizes. Compiling is slow, so try only one.
    others = model.batch_sizes if mode == "graph" else []
    batch_sizes = list(dict.fromkeys(max(2, size) for size in (timing.batch_size, *others)))
    settings = model.reference, timing, mode, batch_sizes
    trial = trials.run("modes:try_mode", seconds, runtime, *settings)
    # The largest batch may not fit in memory next to the eager step that it is compared with.
    unfinished = trial.failure == trials.OUT_OF_TIME or "OutOfMemory" in str(trial.failure)
    if trial.value and (unfinished or not trial.failure):
        timing.modes[mode] = trial.value
        _say(f"{model.name}: {_step_time(timing, mode)} Its gradients match eager mode.")
    elif unfinished and mode in timing.modes:
        _say(f"{model.name}: mode {mode} keeps its result from the last calibration.")
    else:
        timing.modes.pop(mode, None)
        timing.declined[mode] = str(trial.failure)
        _say(f"{model.name}: mode {mode} will not be used, because {trial.failure}")


def _run_counts(timing: Timing, hardware: profiles.Hardware, workers: int, cores: int) -> list[int]:
    """The numbers of runs to try at once. On a GPU each needs a core and enough memory."""
    if hardware.kind == "cpu":
        return sorted({1, min(workers, MAX_CPU_RUNS)})
    per_run = max(map(timing.device_bytes, timing.modes))
    room = 0.9 * hardware.memory / per_run
    return [count for count in GPU_RUN_COUNTS if count <= max(1, min(cores, room))]


def best_count(slowdown: profiles.Curve) -> int:
    """The number of runs with the best total throughput, if it clearly beats fewer runs."""
    best = 1
    for count in sorted(map(int, slowdown)):
        if count / slowdown[str(count)] > MIN_GAIN * best / slowdown[str(best)]:
            best = count
    return best


def _auto_mode(model: Model, timing: Timing, on_gpu: bool) -> str:
    images = dataset_sizes(model.reference.dataset).train
    return profiles.choose_mode("auto", on_gpu, timing, model.reference, images)


def _hours(model: Model, timing: Timing) -> float:
    recipes = (task.recipe for task in model.tasks)
    return sum(r.epochs * cost.training_seconds(r, timing, "eager") for r in recipes) / 3600


def _step_time(timing: Timing, mode: str) -> str:
    timed, size = timing.modes[mode], timing.batch_size
    setup = f", after {timed.setup_seconds:.0f} s to set it up" if mode != "eager" else ""
    return (
        f"in mode {mode}, a step ({timing.reference}, batch {size}) takes "
        f"{1000 * profiles.interpolate(timed.steps, size):,.1f} ms{setup}."
    )


def _advice(model: Model, timing: Timing, on_gpu: bool) -> str:
    text = f"compile=auto uses mode {_auto_mode(model, timing, on_gpu)}."
    if not timing.slowdown:
        return f"{text} Keep cluster.runs_per_gpu=1: several runs at once were not timed."
    gains = ", ".join(f"{int(n) / slower:.2f}x with {n}" for n, slower in timing.slowdown.items())
    if not on_gpu:
        return f"{text} Throughput by workers: {gains}. Keep cluster.runs_per_gpu=1."
    best = best_count(timing.slowdown)
    return f"{text} Throughput by runs at once: {gains}. Set cluster.runs_per_gpu={best}."


@contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """A temporary folder. It is under `out`, because writing to that disk is timed too."""
    for old in out.glob("profiles/.scratch-*/.lock"):  # left behind by killed calibrations
        if not Run(old.parent).busy():
            shutil.rmtree(old.parent, ignore_errors=True)
    folder = out / "profiles" / f".scratch-{uuid.uuid4().hex[:8]}"
    try:
        with Run(folder).locked():
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
