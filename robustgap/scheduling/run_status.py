"""The one place that decides a run's state, from its folder and from SLURM's queue."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from robustgap.config import Recipe, Task, epoch_checkpoint
from robustgap.config.recipe import Induced
from robustgap.errors import LaterVersion, Refusal
from robustgap.formatting import join_words, plural
from robustgap.scheduling.slurm.job_queue import Job, Queue, read_queue
from robustgap.store import values
from robustgap.store.external_results import load_result
from robustgap.store.run import Run, RunStatus, checkpoints_of, outdated_cause, weights_are_gone

NO_JOBS = Queue([])
# SLURM soon forgets how a job ended, but its messages stay in the job's log.
ENDINGS = {
    r"OUT_OF_MEMORY|oom[-_]kill": "Its job ran out of memory. Raise cluster.mem.",
    r"TIMEOUT|DUE TO TIME LIMIT": "Its job reached the time limit and was not requeued.",
    r"NODE_FAIL|DUE TO NODE FAILURE": "Its job's node failed.",
    r"PREEMPTED|DUE TO PREEMPTION": "Its job was pre-empted, and the site did not requeue it.",
}
CANCELLED = r"CANCELLED AT \S+ (\*\*\*|DUE to SIGNAL Terminated)"  # the latter since SLURM 25.05


def run_status(run: Run, task: Task | None, queue: Queue = NO_JOBS) -> RunStatus:
    """`task` is None if no study lists the run. It is then unknown which measures the run needs."""
    status = RunStatus(run.id, task.labels if task else {}, "todo")
    try:
        if task and task.external:
            status = _external(status, run, task, queue)
        else:
            recipe, labels = run.recipe() if run.record() else (None, {})
            if task:
                recipe, labels = task.recipe, task.labels
            status = replace(status, labels=labels, epochs=recipe.epochs if recipe else None)
            status = _progress(status, run, recipe, task, queue)
        if not (edits := run.edits()) or not (run.has_progress or status.state == "running"):
            return status
    except (Refusal, OSError) as error:
        state = "newer" if isinstance(error, LaterVersion) else "damaged"
        return RunStatus(status.id, status.labels, state, epochs=status.epochs, cause=str(error))
    if status.state in ("running", "queued"):  # it goes on with the code that it began with
        return replace(status, edits=edits)
    return replace(status, state="outdated", edits=edits, cause=outdated_cause(edits))


def outdated_lines(statuses: Sequence[RunStatus]) -> list[str]:
    """Which runs are outdated and why, and the two ways to go on."""
    by_edits = defaultdict(list)
    for status in (status for status in statuses if status.edits):
        by_edits[status.edits].append(status.id)
    lines = [
        f"{plural(len(ids), 'run')} {'is' if len(ids) == 1 else 'are'} outdated "
        f"({join_words(ids, 3)}), because the code of {edits} has changed."
        for edits, ids in by_edits.items()
    ]
    remedy = (
        "Add outdated=retrain to move the old results aside and train again, or outdated=keep to "
        "accept them for the new code."
    )
    return [*lines, remedy] if lines else []


def stale_lines(edits: Iterable[str]) -> list[str]:
    return [
        f"The code of {one} has changed, so the values that it gave must be computed again."
        for one in dict.fromkeys(edits)
    ]


def _progress(
    status: RunStatus, run: Run, recipe: Recipe | None, task: Task | None, queue: Queue
) -> RunStatus:
    result = run.result()
    history = run.checked_history(result)
    if result or history:
        run.started()  # refuses a run that has lost its run.json
    if result is None or recipe is None:
        status = replace(status, stage="train", epoch=len(history))
    else:
        status = replace(status, epoch=result.epochs, flags=result.flags)
        if result.status == "diverged":
            return replace(status, state="diverged", cause=result.divergence)
        stored = run.stored_weights()
        pruned = tuple(name for name in ("init", *checkpoints_of(recipe)) if name not in stored)
        status = _trained(replace(status, pruned=pruned), run, task, queue)
    if status.stage and task and (cause := _lost_source(run, task.recipe.induced)):
        unmeasured = sum(_count_unmeasured(run, task).values())
        return replace(status, state="pruned", stage=None, unmeasured=unmeasured, cause=cause)
    return _unfinished(status, run, queue) if status.stage else status


def _external(status: RunStatus, run: Run, task: Task, queue: Queue) -> RunStatus:
    result = load_result(run, task.measuring)
    left = len(task.measuring.measures) - len(result.by_measure)
    status = replace(status, unmeasured=left, flags=result.flags, stale=result.stale)
    if left:
        return _unfinished(replace(status, stage="measure"), run, queue)
    return replace(status, state="done")


def _trained(status: RunStatus, run: Run, task: Task | None, queue: Queue) -> RunStatus:
    unmeasured = _count_unmeasured(run, task)
    if unmeasured or task is None:
        status = replace(status, stale=tuple(dict.fromkeys(filter(None, _value_edits(run, task)))))
    status = replace(status, unmeasured=sum(unmeasured.values()))
    # Every measure loads the initial weights too.
    pending = "init" not in status.pruned and bool(unmeasured.keys() - set(status.pruned))
    if task is None:
        pending = bool(run.failure() or run.busy() or queue.live(run.id, "measure"))
    if pending:
        return replace(status, stage="measure")
    if unmeasured:
        gone = [name for name in status.pruned if name in ("init", *unmeasured)]
        cause = f"It lacks {plural(status.unmeasured, 'measure')}. "
        return replace(status, state="pruned", cause=cause + weights_are_gone(run.folder, gone))
    return replace(status, state="pruned" if status.pruned else "done")


def _lost_source(run: Run, source: Induced | None) -> str | None:
    """Why the run's induced data cannot be made, if the weights that it comes from are gone."""
    if source is None or (run.folder / "induced/test.npy").exists():
        return None
    parent, checkpoint = Run(run.folder.with_name(source.parent)), epoch_checkpoint(source.epoch)
    result = parent.result()
    if result and result.status == "done" and checkpoint not in parent.stored_weights():
        return (
            f"Its data comes from run {parent.id}. {weights_are_gone(parent.folder, [checkpoint])}"
        )
    return None


def run_statuses(tasks: Sequence[Task], out: Path, queue: Queue | None = None) -> list[RunStatus]:
    """Without a `queue`, this calls squeue, but only if a job was ever submitted from `out`."""
    queue = queue or read_queue(out, seconds=10)
    return [run_status(Run.of(out, task), task, queue) for task in tasks]


def undamaged_status(run: Run, task: Task) -> RunStatus:
    """The status of a run that is about to be trained or measured, if that is possible."""
    status = run_status(run, task)
    if status.edits:
        raise Refusal("\n".join(outdated_lines([status])))
    if status.is_blocked:
        raise Refusal(status.cause)
    return status


def _count_unmeasured(run: Run, task: Task | None) -> dict[str, int]:
    """The missing measures by checkpoint. The others are read, which refuses a damaged file."""
    counts = {}
    for checkpoint, measuring in run.to_measure(task).items() if task else ():
        folder = run.measures(checkpoint)
        if missing := values.missing(folder, measuring):
            counts[checkpoint] = len(missing)
        for name in (name for name in measuring.measures if name not in missing):
            values.load(folder, measuring, name)
    return counts


def _value_edits(run: Run, task: Task | None) -> Iterator[str]:
    """Without a task, this reads every stored value, which refuses a damaged file."""
    if task is None:
        for folder in run.folder.glob("measures/*/"):
            yield from (one.edits for one in values.load_any(folder))
        return
    for checkpoint, measuring in task.to_measure.items():
        plugins = (name for name, measure in measuring.measures.items() if not measure.built_in)
        yield from (values.edits(run.measures(checkpoint), measuring, name) for name in plugins)


def _unfinished(status: RunStatus, run: Run, queue: Queue) -> RunStatus:
    assert status.stage is not None
    jobs = queue.live(run.id, status.stage) or queue.of_run(run.id, status.stage)
    job, out = jobs[-1] if jobs else None, run.folder.parents[1]
    if job:
        status = replace(status, job=job.id, log=str(job.log(out)))
    if run.busy():
        return replace(status, state="running")
    failure = run.failure(since=job.array.time if job else 0) or {}
    if job and queue.error and not job.array.cancelled:
        return replace(status, state="unknown", cause=failure.get("cause"))
    if failure:
        return replace(status, state="failed", cause=failure.get("cause"), log=failure.get("log"))
    if job is None:
        return status
    if job.entry and job.entry.live:
        if job.entry.state != "RUNNING":
            reason = None if job.entry.reason == "None" else job.entry.reason
            return replace(status, state="queued", cause=reason)
        if len(job.run_ids) == 1:
            return replace(status, state="running")
        return replace(status, state="queued", cause="InJob")
    cause = job_failure(job, out)
    return replace(status, state="failed" if cause else "todo", cause=cause)


def job_failure(job: Job, out: Path) -> str | None:
    """Why a job ended without finishing or recording a cause. None if it did not fail."""
    state = job.entry.state if job.entry else ""
    if job.array.cancelled or state in ("CANCELLED", "COMPLETED"):
        return None
    output = _last_allocation(job.log(out))
    for pattern, cause in ENDINGS.items():
        if re.search(pattern, f"{state}\n{output}"):
            return cause
    if output is None:
        # Once SLURM has forgotten a job, these two causes look the same.
        other = "" if state else " It may also have been cancelled with scancel before it started."
        return f"Its job wrote no log. Can the nodes write to `out`?{other}"
    if not state and re.search(f"{CANCELLED}|Job completed successfully", output):
        return None
    if "task 0: Killed" in output:
        return "Its job was killed, perhaps because it ran out of memory."
    return "Its job ended early. The log may say why."


def _last_allocation(log: Path) -> str | None:
    """The end of the log, from the job's last start onwards. None if there is no log."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
            return file.read().decode(errors="replace").rpartition("Starting with JobEnv")[2]
    except OSError:
        return None
