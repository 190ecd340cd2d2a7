"""A worker process, which trains and measures the runs that the pool sends to it."""

import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnContext
from unittest.mock import patch

from robustgap.config import Runtime, Task
from robustgap.errors import DISK_FULL, Refusal, one_line
from robustgap.store.run import Run

# The signals that warn of the time limit. Jobs ask for USR2; SUBMITIT_PREEMPT_SIGNAL may pick USR1.
WARNINGS = signal.SIGUSR1, signal.SIGUSR2


class OutOfTime(BaseException):
    """Stops a worker. It is not an Exception, so that it is not recorded as the run's failure."""


class Clock:
    """After SLURM's warning, stops the work when the epoch ends or the grace period runs out."""

    def __init__(self, warning_seconds: int | None) -> None:
        self.warned, self.grace = False, (warning_seconds or 0) * 2 / 3
        if warning_seconds:
            signal.signal(signal.SIGALRM, self.check)
            for number in WARNINGS:
                signal.signal(number, self._warn)
            # A job that ended itself on SIGTERM would not be requeued after pre-emption.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def check(self, *_: object) -> None:
        if self.warned:
            signal.setitimer(signal.ITIMER_REAL, 0)  # no alarm may interrupt the last checkpoint
            raise OutOfTime

    def _warn(self, *_: object) -> None:
        if not self.warned:
            self.warned = True
            signal.setitimer(signal.ITIMER_REAL, self.grace)


def spawn_context() -> SpawnContext:
    """The context for starting processes. They are spawned, because CUDA fails after a fork."""
    # Workers end by being killed, so silence the tracker's warnings as it cleans up after them.
    with patch.dict(os.environ, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()
    return multiprocessing.get_context("spawn")


def exit_with_parent() -> None:
    """Make this process exit when its parent ends for any reason. The parent handles Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # works immediately, even while a library holds the GIL
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def serve(
    pipe: Connection, runtime: Runtime, stages: Sequence[str], warning_seconds: int | None
) -> None:
    exit_with_parent()
    clock = Clock(warning_seconds)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the pool blocked signals until now
    if not warning_seconds:  # the report lists the flags that cause these warnings
        logging.getLogger("robustgap.measures").setLevel(logging.ERROR)

    def send(kind: str, content: object = None) -> None:
        pipe.send((kind, content))

    with suppress(EOFError, ConnectionError):  # the pool is gone
        try:
            from robustgap import devices

            devices.activate(runtime)
            send("ready")
            while task := pipe.recv():
                clock.check()
                send(*_attempt(task, runtime, stages, clock, send))
        except Refusal as error:
            send("refused", str(error))
        except OutOfTime:
            send("stopped")


def _attempt(
    task: Task, runtime: Runtime, stages: Sequence[str], clock: Clock, send: Callable[..., None]
) -> tuple[str, object]:
    from robustgap.scheduling.stages import measure_task, train_task

    def on_epoch(row: dict[str, float]) -> None:
        send("epoch", row)
        if row["epoch"] < task.recipe.epochs:
            clock.check()

    began, stage = time.perf_counter(), stages[0]
    try:
        if stage == "train":
            if task.parent and Run.at(runtime.out, task.parent).result() is None:
                raise Refusal(f"It needs run {task.parent}, whose training did not end.")
            train_task(task, runtime, on_epoch)
            send("trained")
        if (stage := stages[-1]) == "measure":
            measure_task(task, runtime)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return "full", f"{error.filename or runtime.out}: {error.strerror}"
        # Some errors come before the run's lock is taken, and so have not been saved yet.
        run = Run.at(runtime.out, task.id)
        run.save_failure_from_outside(stage, one_line(error), traceback.format_exc())
        return "failed", one_line(error)
    return "done", time.perf_counter() - began
