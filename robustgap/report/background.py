"""A second process, which draws the figures while this one computes the statistics."""

import gc
import multiprocessing
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from robustgap.interrupts import exit_with_parent
from robustgap.report import fonts

# A spawned process would run the caller's script again, and forking is safe only on Linux.
CAN_FORK = sys.platform == "linux"
MIN_VALUES = 300  # with a smaller table, the fork costs about as much time as it saves

Task = Callable[[], Any]
Start = Callable[[Task], Task]  # starts a task, and gives a function that waits for its result


def later(task: Task) -> Task:
    """A `Start` that does the task in this process, when its result is needed."""
    return task


@contextmanager
def second_process(values: int) -> Iterator[Start]:
    # A daemon may have no children.
    if not CAN_FORK or values < MIN_VALUES or multiprocessing.current_process().daemon:
        yield later
        return
    fonts.families()  # before the fork, so that this process removes the font's file
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _prepare)

    def start(task: Task) -> Task:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # idle threads
            return pool.submit(_run, cloudpickle.dumps(task)).result

    try:
        with threadpool_limits(1):  # idle BLAS threads spin, and would take the other core
            yield start
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare() -> None:
    exit_with_parent()
    gc.freeze()  # collecting the objects that it inherits would copy all of the parent's memory


def _run(task: bytes) -> Any:
    return pickle.loads(task)()
