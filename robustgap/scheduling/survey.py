"""Where each run stands, from its folder and the queue."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustgap.config.plan import Task
from robustgap.config.recipe import Labels
from robustgap.errors import Refusal
from robustgap.scheduling.slurm.ledger import Job, Queue
from robustgap.scheduling.state import State, run_state
from robustgap.store.run import Run

STATES = ("done", "diverged", "running", "queued", "todo", "failed", "damaged", "unknown")
# SLURM soon forgets how a job ended, but its words stay in the log.
ENDINGS = {
    r"OUT_OF_MEMORY|oom[-_]kill": "Its job ran out of memory. Raise cluster.mem.",
    r"TIMEOUT|DUE TO TIME LIMIT": "Its job reached the time limit and was not requeued.",
    r"NODE_FAIL|DUE TO NODE FAILURE": "Its job's node failed.",
    r"PREEMPTED|DUE TO PREEMPTION": "Its job was pre-empted, and the site did not requeue it.",
}
CANCELLED = r"CANCELLED AT \S+ (\*\*\*|DUE to SIGNAL Terminated)"  # the second from SLURM 25.05


@dataclass(frozen=True)
class Standing:
    id: str
    labels: Labels
    state: str  # one of STATES
    stage: str | None = None  # train or measure: what the run needs next
    epoch: int | None = None
    epochs: int | None = None
    cause: str | None = None  # of a failure, or of a wait
    job: str | None = None
    log: str | None = None


def survey(tasks: Sequence[Task], out: Path, queue: Queue) -> list[Standing]:
    standings = []
    for task in tasks:
        run = Run.at(out, task.id)
        try:
            found = _progress(run, run_state(run, task), out, queue)
        except (Refusal, OSError) as error:
            found = {"state": "damaged", "cause": str(error)}
        standings.append(Standing(task.id, task.labels, epochs=task.recipe.epochs, **found))
    return standings


def survey_folders(out: Path, queue: Queue, skip: set[str]) -> list[Standing]:
    """The runs that no study lists. Nothing says which measures they should have."""
    standings = []
    for folder in sorted(out.glob("runs/[!.]*")):
        if folder.name in skip or not folder.is_dir():
            continue
        run, epochs = Run(folder), None
        labels: Labels = {}
        try:
            if run.record():
                recipe, labels = run.recipe()
                epochs = recipe.epochs
            result = run.result()
            awaited = run.failure() or run.busy() or queue.live(run.id, "measure")
            unmeasured = bool(awaited) and result is not None and result.status == "done"
            state = State(result, result.epochs if result else len(run.history()), int(unmeasured))
            found = _progress(run, state, out, queue)
        except (Refusal, OSError) as error:
            found = {"state": "damaged", "cause": str(error)}
        standings.append(Standing(run.id, labels, epochs=epochs, **found))
    return standings


def _progress(run: Run, state: State, out: Path, queue: Queue) -> dict[str, Any]:
    if state.result and not state.pending:
        return {"state": state.result.status, "epoch": state.epoch}
    stage = "measure" if state.result else "train"
    jobs = queue.live(run.id, stage) or queue.of_run(run.id, stage)
    job = jobs[-1] if jobs else None
    found: dict[str, Any] = {"stage": stage, "epoch": state.epoch}
    if job:
        found |= {"job": job.id, "log": str(job.log(out))}
    if run.busy():
        return found | {"state": "running"}
    if job and queue.error and not job.array.cancelled:
        return found | {"state": "unknown"}
    if failure := _failure(run, since=job.array.time if job else 0):
        return found | {"state": "failed", "cause": failure.get("cause"), "log": failure.get("log")}
    if job is None:
        return found | {"state": "todo"}
    if job.entry and job.entry.live:
        if job.entry.state != "RUNNING":
            reason = None if job.entry.reason == "None" else job.entry.reason
            return found | {"state": "queued", "cause": reason}
        alone = len(job.array.packs[job.index]) == 1
        return found | ({"state": "running"} if alone else {"state": "queued", "cause": "InJob"})
    cause = ending(job, out)
    return found | {"state": "failed" if cause else "todo", "cause": cause}


def _failure(run: Run, since: float) -> dict[str, Any] | None:
    """The recorded failure, unless the run was submitted again after it."""
    try:
        return run.failure() if (run.folder / "failure.json").stat().st_mtime >= since else None
    except FileNotFoundError:
        return None


def ending(job: Job, out: Path) -> str | None:
    """Why a job ended without finishing or recording a cause. None if it did not fail."""
    state = job.entry.state if job.entry else ""
    if job.array.cancelled or state in ("CANCELLED", "COMPLETED"):
        return None
    said = _last_allocation(job.log(out))
    for pattern, cause in ENDINGS.items():
        if re.search(pattern, f"{state}\n{said}"):
            return cause
    if said is None:
        # Once SLURM has forgotten a job, nothing else tells the two causes apart.
        other = "" if state else " It may also have been cancelled with scancel before it started."
        return f"Its job wrote no log. Can the nodes write to `out`?{other}"
    if not state and re.search(f"{CANCELLED}|Job completed successfully", said):
        return None
    if "task 0: Killed" in said:
        return "Its job was killed, perhaps for memory."
    return "Its job ended early. The log may say why."


def _last_allocation(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
            return file.read().decode(errors="replace").rpartition("Starting with JobEnv")[2]
    except OSError:
        return None
