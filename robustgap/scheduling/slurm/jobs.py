"""What runs on the nodes."""

import dataclasses
import os
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import submitit

from robustgap.config.analysis import AnalysisSettings
from robustgap.config.plan import Plan, Task, describe
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal, one_line
from robustgap.scheduling.display import epoch_line
from robustgap.scheduling.slurm import commands
from robustgap.scheduling.state import run_state
from robustgap.store.files import read_json, write_json
from robustgap.store.run import Run


class OutOfTime(BaseException):
    """Not an Exception, so that no run records it as its failure."""


class Clock:
    """After SLURM's warning, stops the work at the next safe point, or in time anyway.

    SIGTERM stays ignored: a job that ended itself on it would not be requeued after pre-emption.
    """

    def __init__(self, warning_seconds: int) -> None:
        self.warned = False
        self.grace = warning_seconds * 2 / 3

    def check(self, *_: object) -> None:
        if self.warned:
            raise OutOfTime

    @contextmanager
    def listening(self) -> Iterator[None]:
        signal.signal(signal.SIGALRM, self.check)
        signal.signal(signal.SIGUSR2, self._warn)
        try:
            yield
        finally:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _warn(self, *_: object) -> None:
        if not self.warned:
            self.warned = True
            signal.setitimer(signal.ITIMER_REAL, self.grace)


@dataclass(frozen=True)
class Work:
    """One stage of some runs. A run that fails does not stop the others, but fails the job."""

    stage: str
    tasks: tuple[Task, ...]
    runtime: Runtime
    warning_seconds: int
    max_stalls: int

    def __call__(self) -> None:
        clock, before, failures = Clock(self.warning_seconds), self._progress(), 0
        try:
            with clock.listening():
                for task in sorted(self.tasks, key=lambda task: self._run(task).busy()):
                    failures += not self._attempt(task, clock)
        except OutOfTime:
            self._requeue(progressed=self._progress() != before)
        if failures:
            raise SystemExit(f"{failures} of this job's {len(self.tasks)} runs failed.")

    def _attempt(self, task: Task, clock: Clock) -> bool:
        try:
            if self._due(task):
                clock.check()
                print(f"{self.stage} {task.id}: {describe(task.labels)}", flush=True)
                self._do(task, clock)
        except Exception as error:
            trace = traceback.format_exc()
            print(f"{task.id}: {error if isinstance(error, Refusal) else trace}", flush=True)
            self._record(task, one_line(error), trace)
            return False
        return True

    def _due(self, task: Task) -> bool:
        state = run_state(self._run(task), task)
        if self.stage == "train":
            return state.result is None
        if state.result is None:
            print(f"{task.id} is not trained, so there is nothing to measure.", flush=True)
        return state.result is not None and state.pending

    def _do(self, task: Task, clock: Clock) -> None:
        parent = task.parent and Run.at(self.runtime.out, task.parent)
        if parent and parent.result() is None:
            raise Refusal(f"It needs run {parent.id}, whose training did not end.")
        from robustgap.scheduling import work  # imports torch

        def on_epoch(row: dict[str, float]) -> None:
            print(epoch_line(row, task.recipe.epochs), flush=True)
            if row["epoch"] < task.recipe.epochs:
                clock.check()

        runtime = dataclasses.replace(self.runtime, threads=self.runtime.threads or _cpus())
        if self.stage == "train":
            work.train_task(task, runtime, on_epoch)
        else:
            work.measure_task(task, runtime)

    def _requeue(self, progressed: bool) -> None:
        job = submitit.JobEnvironment()
        path = job.paths.folder / f"{job.job_id}_stalls.json"
        stalls = 0 if progressed else (read_json(path) or {"stalls": 0})["stalls"] + 1
        write_json(path, {"stalls": stalls})
        if stalls >= self.max_stalls:
            unit = "an epoch" if self.stage == "train" else "a measure"
            cause = f"{stalls} allocations in a row were too short for {unit}. Raise cluster.time."
            for task in self.tasks:
                with suppress(Refusal, OSError):
                    if self._due(task):
                        self._record(task, cause, cause)
            raise SystemExit(cause)
        raise SystemExit(_back_to_queue(job.job_id))

    def _progress(self) -> list[tuple[int, int]]:
        found = []
        for task in self.tasks:
            with suppress(Refusal, OSError):
                state = run_state(self._run(task), task)
                found.append((state.epoch, state.unmeasured))
        return found

    def _record(self, task: Task, cause: str, trace: str) -> None:
        """Also what failed before the run was opened, such as a missing GPU."""
        run = self._run(task)
        with suppress(Refusal, OSError):
            run.record()  # a folder of a newer format is not to be touched
            if not run.busy():
                with run.locked():
                    run.save_failure(self.stage, cause, trace)

    def _run(self, task: Task) -> Run:
        return Run.at(self.runtime.out, task.id)


@dataclass(frozen=True)
class Report:
    plan: Plan
    out: Path
    settings: AnalysisSettings

    def __call__(self) -> None:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # it has no part to save and go on from
        from robustgap.scheduling.reporting import report_study  # imports pandas

        try:
            print(report_study(self.plan, self.out, self.settings))
        except Refusal as error:
            raise SystemExit(f"error: {error}") from None


def _back_to_queue(job_id: str) -> str:
    for _ in range(5):  # a busy scheduler may not answer at once
        try:
            # `scontrol requeue` would also bring back a job that was cancelled since the warning.
            state = commands.call("squeue", "--noheader", "--format=%T", f"--jobs={job_id}").strip()
            if state != "RUNNING":
                return f"Not requeued, since the job is {state or 'gone'}."
            print("Time is nearly up: requeueing.", flush=True)
            commands.call("scontrol", "requeue", job_id)
            return "Requeued."
        except commands.Unreachable as error:
            print(f"Cannot requeue: {error}", flush=True)
            time.sleep(5)
    return "Not requeued. The study's command takes these runs up again."


def _cpus() -> int:
    """Left alone, torch would start a thread for every core of the node."""
    return int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1)
