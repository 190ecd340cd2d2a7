"""A trial runs in a process of its own, since a failed capture can spoil a CUDA context."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from robustgap.config import Runtime
from robustgap.errors import one_line
from robustgap.scheduling.worker import exit_with_parent, spawn_context

OUT_OF_TIME = "it ran out of time; a larger minutes= gives it more"


@dataclass
class Outcome:
    value: Any = None  # the last that the trial yielded
    failure: str | None = None
    first_seconds: float = 0.0  # until the first value


def run(name: str, seconds: float, runtime: Runtime, *arguments: object) -> Outcome:
    """Call the generator `name` of this package as `f(runtime, device, *arguments)`."""
    outcome, began = Outcome(), time.monotonic()
    if seconds <= 0:
        return Outcome(failure=OUT_OF_TIME)
    context = spawn_context()
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(theirs, name, runtime, arguments))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, began + seconds - time.monotonic())):
            kind, content = ours.recv()
            if kind == "end":
                outcome.failure = content
                return outcome
            outcome.value = content
            outcome.first_seconds = outcome.first_seconds or time.monotonic() - began
        outcome.failure = OUT_OF_TIME
    except EOFError:
        process.join()
        outcome.failure = f"its process died with exit code {process.exitcode}, perhaps for memory"
    finally:
        process.kill()
        process.join()
    return outcome


def _serve(pipe: Connection, name: str, runtime: Runtime, arguments: tuple[object, ...]) -> None:
    exit_with_parent()
    logging.getLogger("robustgap").setLevel(logging.ERROR)  # the images are made up
    try:
        from robustgap import devices

        module, function = name.split(".")
        trial = getattr(import_module(f"robustgap.calibration.{module}"), function)
        results: Iterator[object] = trial(runtime, devices.activate(runtime), *arguments)
        for result in results:
            pipe.send(("value", result))
        pipe.send(("end", None))
    except Exception as error:
        pipe.send(("end", one_line(error)))
