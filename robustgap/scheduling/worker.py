"""A worker process, which trains and measures the runs that the pool sends to it."""

import logging
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from robustgap import progress
from robustgap.config import Runtime, Task
from robustgap.errors import DISK_FULL, Refusal, one_line
from robustgap.interrupts import WARNINGS
from robustgap.store.run import Run


def serve(pipe: Connection, runtime: Runtime, stages: Sequence[str], in_job: bool) -> None:
    """A warning ends the worker. The trainer holds signals back until it has saved its state."""
    for number in WARNINGS:
        signal.signal(number, signal.SIG_DFL)
    if in_job:  # a job that ended itself on SIGTERM would not be requeued after pre-emption
        signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the pool blocked signals until now
    if not in_job:  # the report lists the flags that cause these warnings
        logging.getLogger("robustgap.measures").setLevel(logging.ERROR)

    def send(kind: str, content: object = None) -> None:
        pipe.send((kind, content))

    progress.sink = partial(send, "progress")
    with suppress(EOFError, ConnectionError):  # the pool is gone
        try:
            from robustgap import devices

            devices.activate(runtime)
            send("ready")
            while task := pipe.recv():
                send(*_attempt(task, runtime, stages, send))
        except Refusal as error:
            send("refused", str(error))


def _attempt(
    task: Task, runtime: Runtime, stages: Sequence[str], send: Callable[..., None]
) -> tuple[str, object]:
    from robustgap.scheduling.stages import measure_task, train_task

    began, stage = time.perf_counter(), stages[0]
    try:
        if stage == "train":
            train_task(task, runtime, lambda row: send("epoch", row))
            send("trained")
        if (stage := stages[-1]) == "measure":
            measure_task(task, runtime)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return "full", f"{error.filename or runtime.out}: {error.strerror}"
        # Some errors come before the run's lock is taken, and so have not been saved yet.
        run = Run.of(runtime.out, task)
        run.save_failure_from_outside(stage, one_line(error), traceback.format_exc())
        return "failed", one_line(error)
    return "done", time.perf_counter() - began
