"""Runs each trial in its own process, because a failed graph capture can break a CUDA context."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from robustgap.config import Runtime
from robustgap.errors import one_line
from robustgap.scheduling.child import Child

OUT_OF_TIME = "it ran out of time (raise minutes= to give it more)"


@dataclass
class Outcome:
    value: Any = None  # the last value that the trial yielded
    failure: str | None = None
    first_seconds: float = 0.0  # the time until the first value arrived


def run(name: str, seconds: float, runtime: Runtime, *arguments: object) -> Outcome:
    """Run this package's generator `name` as `f(runtime, device, *arguments)`, up to `seconds`."""
    outcome, began = Outcome(), time.monotonic()
    if seconds <= 0:
        return Outcome(failure=OUT_OF_TIME)
    with closing(Child(_serve, name, runtime, arguments)) as child:
        while message := child.receive(began + seconds):
            kind, content = message
            if kind == "end":
                outcome.failure = content
                return outcome
            outcome.value = content
            outcome.first_seconds = outcome.first_seconds or time.monotonic() - began
        child.process.join(max(0, began + seconds - time.monotonic()))
        code = child.process.exitcode
    died = f"it died with exit code {code}, perhaps for lack of memory"
    outcome.failure = OUT_OF_TIME if code is None else died
    return outcome


def _serve(pipe: Connection, name: str, runtime: Runtime, arguments: tuple[object, ...]) -> None:
    logging.getLogger("robustgap").setLevel(logging.ERROR)  # no warnings about synthetic images
    try:
        from robustgap import devices

        trial = resolve_name(f"robustgap.planning.calibration.{name}")
        for result in trial(runtime, devices.activate(runtime), *arguments):
            pipe.send(("value", result))
        pipe.send(("end", None))
    except Exception as error:
        pipe.send(("end", one_line(error)))
