"""Ctrl-C without a traceback, from the moment that a command starts."""

import os
import signal
import sys
from traceback import walk_stack
from types import FrameType

MESSAGE = "Stopped. Run the same command again to resume."


def exit_quietly() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # and not ignored
        signal.signal(signal.SIGINT, _interrupt)


def _interrupt(_number: int, frame: FrameType | None) -> None:
    """An import may swallow KeyboardInterrupt or turn it into another error, so exit at once."""
    files = [one.f_code.co_filename for one, _ in walk_stack(frame)]
    is_running = os.path.join(os.path.dirname(__file__), "cli.py") in files
    if is_running and not any(file.startswith("<frozen importlib") for file in files):
        raise KeyboardInterrupt
    os.write(sys.stderr.fileno(), f"{MESSAGE}\n".encode())
    os._exit(130)  # as safe as a kill, because every write is atomic
