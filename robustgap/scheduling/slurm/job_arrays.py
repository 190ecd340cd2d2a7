"""Which runs share a job, which jobs form an array, and what each array waits for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from robustgap.config import Request, Slurm, Task
from robustgap.errors import Refusal
from robustgap.scheduling import flops
from robustgap.scheduling.slurm.job_queue import Queue, job_id, measure_digests
from robustgap.store.run import RunStatus

TINY_FLOP = 1e13  # below this, starting a job costs about as much as the run
TINY_RUNS_PER_JOB = 8

Packs = list[tuple[Task, ...]]


@dataclass(eq=False)
class PlannedArray:
    """An array that is yet to be sent."""

    stage: str
    request: Request
    packs: Packs
    after: tuple["Wait", ...] = ()
    paired: bool = False  # each job follows the job with its index in the one array waited for
    id: str = field(default="", init=False)

    def dependency(self) -> str | None:
        """Never `afterok`: a job whose input is missing ends at once, and blocks nothing."""
        ids = ":".join(wait if isinstance(wait, str) else _id(*wait) for wait in self.after)
        if self.paired and len(self.packs) > 1:
            # Alone, aftercorr would cancel the measures of every run that shares a job with a
            # failed one, and of any run whose job SLURM has forgotten once another has failed.
            return f"aftercorr:{ids}?afterany:{ids}"
        return f"afterany:{ids}" if ids else None


Wait = str | tuple[PlannedArray, int | None]
"""An id in the queue, or a batch with the index of one of its jobs (None: all of them)."""


def _id(batch: PlannedArray, index: int | None) -> str:
    return batch.id if index is None else job_id(batch.id, index, len(batch.packs))


def plan_arrays(
    tasks: Sequence[Task], statuses: Sequence[RunStatus], queue: Queue, site: Slurm, limit: int
) -> list[PlannedArray]:
    """The arrays that the queue lacks, each after those it waits for. The report is the last."""
    train: list[Task] = []
    measure: list[Task] = []
    awaited = set()
    for task, status in zip(tasks, statuses, strict=True):
        if status.state in ("done", "diverged", "damaged", "unknown"):
            continue
        measuring = queue.live(task.id, "measure")
        coming = queue.live(task.id, status.stage or "")
        awaited |= {job.array_id for job in (*coming, *measuring)}
        # One that is older than the training's job waits for an earlier attempt.
        since = max((job.array.time for job in queue.live(task.id, "train")), default=0)
        timely = (job for job in measuring if job.array.time >= since)
        given = {item for job in timely for item in job.array.gives[task.id]}
        if status.state in ("todo", "failed"):
            (train if status.stage == "train" else measure).append(task)
        elif coming and not given.issuperset(measure_digests(task)):
            measure.append(task)

    room = site.max_jobs - queue.own_total if site.max_jobs else None
    for least in range(1, len(tasks) + 2):
        batches = _training(train, queue, site, limit, least)
        batches += _measuring(measure, queue, site, limit, least)
        count = sum(len(batch.packs) for batch in batches) + 1
        if room is None or count <= room or not batches:
            waits: list[Wait] = [*sorted(awaited), *((batch, None) for batch in batches)]
            return [*batches, PlannedArray("report", site.request("report"), [()], tuple(waits))]
    raise Refusal(
        f"This study needs at least {count} jobs, and you have {queue.own_total} in the queue, "
        f"which makes more than cluster.max_jobs={site.max_jobs}. Wait, or narrow the grid."
    )


def _training(
    tasks: list[Task], queue: Queue, site: Slurm, limit: int, least: int
) -> list[PlannedArray]:
    batches: list[PlannedArray] = []
    placed: dict[str | None, Wait] = {}
    while tasks:  # one generation a turn
        unplaced = {task.id for task in tasks}
        groups = defaultdict(list)
        for task in tasks:
            if task.parent not in unplaced:
                queued = queue.live(task.parent, "train") if task.parent else []
                after: tuple[Wait, ...] = tuple(job.id for job in queued)
                after = (placed[task.parent],) if task.parent in placed else after
                requests = _request(site, "train", task), _request(site, "measure", task)
                groups[requests, after, _size(task, site, least)].append(task)
        for ((training, measuring), after, size), group in groups.items():
            for packs in _arrays(group, size, limit):
                first = PlannedArray("train", training, packs, after)
                batches += [
                    first,
                    PlannedArray("measure", measuring, packs, ((first, None),), True),
                ]
                placed |= {task.id: (first, i) for i, pack in enumerate(packs) for task in pack}
        tasks = [task for task in tasks if task.id not in placed]
    return batches


def _measuring(
    tasks: list[Task], queue: Queue, site: Slurm, limit: int, least: int
) -> list[PlannedArray]:
    """For runs that are trained, or that other jobs hold. To wait for those here costs no GPU."""
    groups = defaultdict(list)
    for task in tasks:
        jobs = *queue.live(task.id, "train"), *queue.live(task.id, "measure")
        after = tuple(sorted({job.array_id for job in jobs}))
        groups[_request(site, "measure", task), after, _size(task, site, least)].append(task)
    return [
        PlannedArray("measure", request, packs, after)
        for (request, after, size), group in groups.items()
        for packs in _arrays(group, size, limit)
    ]


def _request(site: Slurm, stage: str, task: Task) -> Request:
    return site.request(stage, task.labels.get("model"))


def _size(task: Task, site: Slurm, least: int) -> int:
    least = max(least, _request(site, "train", task).runs_per_gpu)
    if site.runs_per_job:
        return max(least, site.runs_per_job)
    flop = flops.training_flop(task.recipe)
    return max(least, TINY_RUNS_PER_JOB if flop and flop < TINY_FLOP else 1)


def _arrays(tasks: list[Task], size: int, limit: int) -> list[Packs]:
    # Dealt out like cards, since neighbours in a grid cost about the same.
    count = -(-len(tasks) // size)
    packs = [tuple(tasks[first::count]) for first in range(count)]
    return [packs[start : start + limit] for start in range(0, count, limit)]
