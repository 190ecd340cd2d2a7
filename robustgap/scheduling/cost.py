"""The time and memory that a study's remaining work takes: from a profile, or else estimated."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from robustgap.config import Component, Local, Plan, Recipe, Runtime, Slurm, Task, fingerprint
from robustgap.data.datasets import dataset_sizes
from robustgap.scheduling import flops, local, pool
from robustgap.store import profiles, values
from robustgap.store.profiles import Curve, Profile, Timing, interpolate
from robustgap.store.run import Run, RunStatus

VALIDATION_PASSES = 22  # an image: PGD-10, and the clean and the attacked logits
FARTHEST = 20  # times the largest size that was timed
ROUGH = (
    ", but only roughly: part of the work was not timed, or only at a much smaller size "
    "(calibrate this study, with a larger minutes=)"
)


@dataclass(frozen=True)
class Cost:
    """Of what one run still needs."""

    stages: dict[str, float]  # seconds of the device, for training, validation and measures
    basis: str  # where the figures come from
    memory: dict[str, float]  # bytes of the host and the device, with the runs that share them

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())


@dataclass(frozen=True)
class Price:
    runs: dict[str, Cost]  # by id
    stages: dict[str, float]  # their sums, and what is paid once

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())


@dataclass(frozen=True)
class Place:
    """Where a run will be."""

    on_cpu: bool
    runs_per_gpu: int
    at_once: int  # the runs that slow one another down: on a CPU, those of all workers
    threads: int | None  # on a CPU


def price(
    plan: Plan, statuses: Sequence[RunStatus], runtime: Runtime, site: Local | Slurm
) -> Price:
    left, timed = [], []
    for task, status in zip(plan.tasks, statuses, strict=True):
        if status.stage:
            left.append((task, status.epoch or 0))
        if status.stage != "train" and status.state not in ("damaged", "diverged"):
            result = Run.at(runtime.out, task.id).result()
            timed += [(task.recipe, result.seconds)] if result else []
    torch = version("torch")
    known = [p for p in profiles.load_all(runtime.out) if p.hardware.torch == torch]
    places = [_place(task, runtime, site, len(left), known) for task, _ in left]
    whole = [(task.recipe, task.recipe.epochs) for task, _ in left]
    guesses = flops.time_left(whole, timed, any(place.on_cpu for place in places))
    runs, once = {}, {}
    for (task, epoch), place, (seconds, basis) in zip(left, places, guesses, strict=True):
        profile = _profile_for(task.recipe, known, place, isinstance(site, Slurm))
        if profile is None:
            runs[task.id] = _estimated(task, epoch, runtime, place, seconds, basis)
            continue
        runs[task.id] = _profiled(task, epoch, runtime, place, profile)
        if isinstance(site, Local):  # the command itself starts first, and then its workers
            starts = 1 + math.ceil(place.at_once / place.runs_per_gpu)
            once["start-up"] = starts * profile.overhead.get("start", 0)
            once["report"] = profile.overhead.get("report", 0)
    stages = {
        stage: sum(cost.stages[stage] for cost in runs.values())
        for stage in ("training", "validation", "measures")
    }
    return Price(runs, stages | once)


def measure_key(measure: Component) -> str:
    return f"{measure.target.rpartition('.')[2]}-{fingerprint(measure)}"


def training_seconds(recipe: Recipe, timing: Timing, mode: str) -> float:
    """Of one epoch's steps. A short last batch always runs eagerly."""
    steps, size = timing.modes["eager"].steps, recipe.batch_size
    full, rest = divmod(dataset_sizes(recipe.dataset).train, size)
    if recipe.extra_data:
        full, rest = full + bool(rest), 0
    usual = full * interpolate(steps, size) * profiles.share_of_eager(timing, mode, size)
    factor = timing.kinds.get(profiles.step_kind(recipe))
    factor = factor or flops.passes(recipe) / timing.reference_passes
    return factor * (usual + (interpolate(steps, rest) if rest else 0))


def _place(
    task: Task, runtime: Runtime, site: Local | Slurm, tasks: int, known: Sequence[Profile]
) -> Place:
    if isinstance(site, Slurm):
        request = site.request("train", task.labels.get("model"))
        on_cpu, count = runtime.device == "cpu", request.runs_per_gpu
        if runtime.device == "auto" and not request.has_gpu:  # a site may grant one unasked
            on_cpu = next((p.hardware.kind == "cpu" for p in known if p.on_slurm), False)
        threads = pool.worker_runtimes(runtime, ["cpu"] * count, request.cpus or 1)[0].threads
        return Place(on_cpu, count, count, threads if on_cpu else None)
    if not local.has_no_gpu(runtime):
        return Place(False, site.runs_per_gpu, min(site.runs_per_gpu, tasks), None)
    slots = local.slots(runtime, site, ["cpu"])
    return Place(True, site.runs_per_gpu, min(len(slots), tasks), slots[0].threads)


def _profile_for(
    recipe: Recipe, known: Sequence[Profile], place: Place, on_slurm: bool
) -> Profile | None:
    """The newest that was made where the study will run, or else on a device of that kind."""
    found = [
        profile
        for profile in known
        if (profile.hardware.kind == "cpu") == place.on_cpu
        and profile.timing(recipe, dataset_sizes(recipe.dataset).shape)
    ]
    return min(
        found,
        key=lambda p: (p.on_slurm != on_slurm, p.hardware.threads != place.threads),
        default=None,
    )


def _evaluations(recipe: Recipe, epoch: int, runtime: Runtime) -> Counter[int]:
    """How often a set of each size is attacked after `epoch`, apart from the measures."""
    known, epochs = dataset_sizes(recipe.dataset), range(epoch + 1, recipe.epochs + 1)
    found = Counter({flops.validation_images(recipe): len(epochs)})
    due = sum(later % runtime.history_every == 0 or later == recipe.epochs for later in epochs)
    for images in known.train, known.test:
        found[min(images, runtime.history_size)] += due
        found[images] += bool(recipe.induced and epoch == 0)  # making the induced data
    del found[0]
    return found


def _measures(task: Task, runtime: Runtime) -> list[tuple[Component, float]]:
    """Each missing measure of each checkpoint, with its count of passes."""
    run, measuring, known = (
        Run.at(runtime.out, task.id),
        task.measuring,
        dataset_sizes(task.recipe.dataset),
    )
    missing = (
        measuring.measures[name]
        for checkpoint in task.checkpoints
        for name in values.missing(run.measures(checkpoint), measuring)
    )
    return [(m, flops.measure_passes(m, measuring, task.recipe, known)) for m in missing]


def _profiled(task: Task, epoch: int, runtime: Runtime, place: Place, profile: Profile) -> Cost:
    recipe, known = task.recipe, dataset_sizes(task.recipe.dataset)
    timing, epochs = profile.timing(recipe, known.shape), recipe.epochs - epoch
    assert timing is not None
    mode = profiles.choose_mode(runtime.compile, not place.on_cpu, timing, recipe, known.train)
    training = epochs * (training_seconds(recipe, timing, mode) + timing.overhead.get("epoch", 0))
    if epochs:
        training += timing.overhead.get("run", 0)
        training += timing.modes[mode].setup_seconds if mode in timing.modes else 0
    # For what the calibration had no time for.
    batch = runtime.eval_batch_size
    a_pass = interpolate(timing.modes["eager"].steps, batch) / batch / timing.reference_passes
    reaches = [recipe.batch_size / max(map(int, timing.modes["eager"].steps))]

    def seconds(curve: Curve | None, size: float, passes: float) -> float:
        reaches.append(size / max(map(float, curve)) if curve else math.inf)
        return interpolate(curve, size) if curve else a_pass * passes

    validation = sum(
        times * seconds(timing.validation, size, VALIDATION_PASSES * size)
        for size, times in _evaluations(recipe, epoch, runtime).items()
        if times
    )
    measures = sum(
        seconds(timing.measures.get(measure_key(measure)), passes, passes)
        for measure, passes in _measures(task, runtime)
    )
    rough = max(reaches) > FARTHEST or profiles.step_kind(recipe) not in timing.kinds
    measures += len(task.checkpoints) * timing.overhead.get("probe", 0)

    share = _slowdown(timing, place) / min(place.runs_per_gpu, place.at_once)
    stages = {"training": training, "validation": validation, "measures": measures}
    memory = dict(timing.memory)
    if "device" in memory and mode in timing.modes:
        memory["device"] = max(memory["device"], timing.modes[mode].device_bytes)
    return Cost(
        {stage: share * seconds for stage, seconds in stages.items()},
        f"calibrated on {profile.hardware}, in mode {mode}" + ROUGH * rough,
        {where: place.runs_per_gpu * size for where, size in memory.items()},
    )


def _slowdown(timing: Timing, place: Place) -> float:
    """Beyond the most runs that were timed at once, they are taken to share what there is."""
    curve = timing.slowdown or {"1": 1.0}
    most = max(map(int, curve))
    room = max(most, local.cores() // place.threads) if place.threads else most
    return interpolate(curve, min(place.at_once, most)) * max(1, place.at_once / room)


def _estimated(
    task: Task, epoch: int, runtime: Runtime, place: Place, seconds: float, basis: str
) -> Cost:
    """`seconds` are those of the whole training. All but the assumed ones include validation."""
    recipe = task.recipe

    def validation(after: int) -> float:
        found = _evaluations(recipe, after, runtime).items()
        return VALIDATION_PASSES * sum(size * times for size, times in found)

    an_epoch = flops.passes(recipe) * dataset_sizes(recipe.dataset).train
    a_pass = seconds / (an_epoch * recipe.epochs + (basis != "assumed") * validation(0))
    if basis in ("same model", "other models"):  # those runs shared their device too
        a_pass /= place.runs_per_gpu
    passes = {
        "training": an_epoch * (recipe.epochs - epoch),
        "validation": validation(epoch),
        "measures": sum(passes for _, passes in _measures(task, runtime)),
    }
    host = flops.host_bytes(recipe, runtime.eval_batch_size, place.on_cpu)
    memory = {"host": place.runs_per_gpu * host} if host else {}
    return Cost({stage: a_pass * count for stage, count in passes.items()}, basis, memory)
