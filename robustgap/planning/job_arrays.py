"""Which runs share a job, which jobs form an array, and what each array waits for."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from robustgap.config import Request, Slurm, Task
from robustgap.errors import Refusal
from robustgap.planning import flops
from robustgap.scheduling.slurm.commands import DEFAULT_ARRAY_LIMIT
from robustgap.scheduling.slurm.job_queue import Queue, measure_digests
from robustgap.scheduling.slurm.sbatch import Arrays, Packs, PlannedArray, Wait
from robustgap.store.run import RunStatus

TINY_FLOP = 1e13  # below this, starting a job takes about as long as the run itself
TINY_RUNS_PER_JOB = 8
WAVES, MIN_WAVE = 16, 42  # at most this many waves, of at least this many tasks


def plan_arrays(
    tasks: Sequence[Task], statuses: Sequence[RunStatus], queue: Queue, site: Slurm
) -> Arrays:
    """The arrays that are not queued yet, in dependency order. The last one is the report."""
    train: list[Task] = []
    measure: list[Task] = []
    awaited_ids = set()
    status_of = {status.id: status for status in statuses}
    for task in tasks:
        status = status_of[task.id]
        if status.stage is None or status.state == "unknown":
            continue
        measuring = queue.live(task.id, "measure")
        current = queue.live(task.id, status.stage or "")
        awaited_ids |= {job.array_id for job in (*current, *measuring)}
        # A measure job that is older than the training job belongs to an earlier attempt.
        since = max((job.array.time for job in queue.live(task.id, "train")), default=0)
        recent = (job for job in measuring if job.array.time >= since)
        covered = {item for job in recent for item in job.array.gives[task.id]}
        if status.state in ("todo", "failed"):
            (train if status.stage == "train" else measure).append(task)
        elif current and not covered.issuperset(measure_digests(task)):
            measure.append(task)

    room = site.max_jobs - queue.own_total if site.max_jobs else None
    for min_size in range(1, len(tasks) + 2):
        arrays = _training(train, queue, site, min_size)
        arrays += _measuring(measure, queue, site, min_size)
        count = sum(len(array.packs) for array in arrays) + 1
        if room is None or count <= room or not arrays:
            waits: list[Wait] = [*sorted(awaited_ids), *((array, None) for array in arrays)]
            return [*arrays, PlannedArray("report", site.request("report"), [()], tuple(waits))]
    raise Refusal(
        f"This study needs at least {count} jobs, and you have {queue.own_total} in the queue. "
        f"Together they exceed cluster.max_jobs={site.max_jobs}. Wait, or narrow the grid."
    )


def _training(tasks: list[Task], queue: Queue, site: Slurm, min_size: int) -> Arrays:
    """The training arrays, each followed by its measure array."""
    arrays: Arrays = []
    placed: dict[str | None, Wait] = {}
    while tasks:  # each round places the tasks whose parents are already placed
        unplaced = {task.id for task in tasks}
        groups = defaultdict(list)
        for task, wave in zip(tasks, _waves(tasks, site, min_size), strict=True):
            if task.parent not in unplaced:
                queued = queue.live(task.parent, "train") if task.parent else []
                after: tuple[Wait, ...] = tuple(job.id for job in queued)
                after = (placed[task.parent],) if task.parent in placed else after
                groups[_kind(task, site, min_size), after, wave].append(task)
        for ((training, measuring, size), after, _), group in groups.items():
            for packs in _split(group, size, site):
                train = PlannedArray("train", training, packs, after)
                measure = PlannedArray("measure", measuring, packs, ((train, None),), paired=True)
                arrays += [train, measure]
                placed |= {task.id: (train, i) for i, pack in enumerate(packs) for task in pack}
        tasks = [task for task in tasks if task.id not in placed]
    return arrays


def _waves(tasks: list[Task], site: Slurm, min_size: int) -> list[int]:
    """Each task's wave. SLURM starts arrays one after another, so different kinds must alternate.

    `cluster.parallel` limits each array, so with it, more arrays would run more jobs at once.
    """
    size = max(MIN_WAVE * min_size, -(-len(tasks) // WAVES))
    alternate = len({_kind(task, site, min_size) for task in tasks}) > 1 and not site.parallel
    return [at // size * alternate for at in range(len(tasks))]


def _measuring(tasks: list[Task], queue: Queue, site: Slurm, min_size: int) -> Arrays:
    """The arrays for runs that are trained or already have jobs. Waiting for those uses no GPU."""
    groups = defaultdict(list)
    for task in tasks:
        after = tuple(sorted({job.array_id for job in queue.all_live(task)}))
        _, request, size = _kind(task, site, min_size)
        groups[request, after, size].append(task)
    return [
        PlannedArray("measure", request, packs, after)
        for (request, after, size), group in groups.items()
        for packs in _split(group, size, site)
    ]


def _kind(task: Task, site: Slurm, min_size: int) -> tuple[Request, Request, int]:
    """What the task's training job and measure job request, and how many runs each one takes."""
    train, measure = (site.request(one, task.labels.get("model")) for one in ("train", "measure"))
    is_tiny = 0 < flops.training_flop(task.recipe) < TINY_FLOP
    wanted = site.runs_per_job or (TINY_RUNS_PER_JOB if is_tiny else 1)
    return train, measure, max(wanted, min_size, train.runs_per_gpu)


def _split(tasks: list[Task], size: int, site: Slurm) -> list[Packs]:
    """Split the tasks into jobs of at most `size` tasks, and the jobs into arrays."""
    count, limit = -(-len(tasks) // size), site.max_array or DEFAULT_ARRAY_LIMIT
    edges = [-(-len(tasks) * job // count) for job in range(count + 1)]
    packs = [tuple(tasks[start:end]) for start, end in itertools.pairwise(edges)]
    return [packs[start : start + limit] for start in range(0, count, limit)]
