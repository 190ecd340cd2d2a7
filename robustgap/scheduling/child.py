"""A child process, and the pipe to it. Workers, the trial and calibration all run in one."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnContext
from typing import Any
from unittest.mock import patch

from robustgap.config.user_files import SOURCES, Sources, import_as_read
from robustgap.interrupts import exit_with_parent


def spawn_context() -> SpawnContext:
    """The context for starting processes. They are spawned, because CUDA fails after a fork."""
    # Children end by being killed, so silence the tracker's warnings as it cleans up after them.
    with patch.dict(os.environ, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()
    return multiprocessing.get_context("spawn")


class Child:
    """Runs `target(pipe, *arguments)`, with the user's files as this process has read them."""

    # These would end it, Ctrl-C with a traceback, before it has installed its handlers.
    blocked: tuple[int, ...] = (signal.SIGINT,)

    def __init__(self, target: Callable[..., None], *arguments: object) -> None:
        context = spawn_context()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(SOURCES, target, theirs, *arguments))
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.blocked)
        self.process.start()
        theirs.close()
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
        except KeyboardInterrupt:
            self.close()
            raise

    def receive(self, deadline: float = 0) -> Any:
        """Its next message. None if it has ended, or is silent until this `time.monotonic()`."""
        # A plug-in's forked child may keep the pipe open, so the process is watched too.
        while time.monotonic() < deadline and not self.pipe.poll(0.1) and self.process.is_alive():
            pass
        with suppress(EOFError, ConnectionError):
            return self.pipe.recv() if self.pipe.poll() else None

    def close(self) -> None:
        self.process.kill()  # safe at any moment, since every write is atomic
        self.process.join()
        self.pipe.close()


def _main(sources: Sources, target: Callable[..., None], *arguments: object) -> None:
    exit_with_parent()
    import_as_read(sources)
    target(*arguments)
