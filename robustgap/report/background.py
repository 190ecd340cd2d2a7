"""Do parts of a report on other cores, while this process goes on with the rest."""

import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")


def start(function: Callable[[Any], T], argument: object) -> Callable[[], T]:
    """Start `function(argument)`, and return a function that waits for its result."""
    # A figure holds a closure, so only a fork can pass it on. Forking is safe only on Linux.
    in_worker = multiprocessing.current_process().daemon  # it may have no children
    if sys.platform != "linux" or in_worker or len(os.sched_getaffinity(0)) == 1:
        return lambda: function(argument)

    def work(pipe: Connection) -> None:
        gc.disable()  # the process is short-lived, and collecting would copy all of its memory
        os.nice(5)  # the statistics take longest, so they go first
        with suppress(BaseException):  # `wait` tries again, and so raises the error itself
            pipe.send(function(argument))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(theirs,), daemon=True)
    # Python warns about BLAS's idle threads.
    with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()

    def wait() -> T:
        try:
            with ours:
                return ours.recv()
        except (EOFError, OSError):
            return function(argument)
        finally:
            process.join()

    return wait
