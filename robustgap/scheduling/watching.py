"""`watch=true`: a text that stays up to date on a terminal, and is printed anew in a pipe."""

import select
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

PAUSE, SLURM_PAUSE = 2, 10  # the least seconds between two views. Sites dislike frequent squeue.
PATIENCE = 60  # the seconds to wait for work to start while nothing is running or queued


class View(NamedTuple):
    text: str
    is_active: bool  # something is running or queued
    is_finished: bool  # there are runs, and none has work left
    asks_slurm: bool


def watch(look: Callable[[], View]) -> None:
    """Look again and again, until the work has ended or stopped."""
    active = began = time.monotonic()
    terminal, shown = Console(), None
    in_place = sys.stdout.isatty() and terminal.is_interactive
    with Live(console=terminal, auto_refresh=False) if in_place else nullcontext() as live:
        while True:
            view = look()
            if live:
                live.update(Text(view.text), refresh=True)
            elif view.text != shown:
                print(view.text, flush=True)
            shown = view.text
            now = time.monotonic()
            active = now if view.is_active else active
            if not view.is_active and (view.is_finished or now - active > PATIENCE):
                return
            # A large study takes long to read, and others use the same disk.
            _sleep(max(SLURM_PAUSE if view.asks_slurm else PAUSE, min(now - began, 60)))
            began = time.monotonic()


def _sleep(seconds: float) -> None:
    """End at once if the reader of our pipe is gone, as after `| head`."""
    poller = select.poll()
    poller.register(sys.stdout, 0)
    if any(event & (select.POLLERR | select.POLLHUP) for _, event in poller.poll(1000 * seconds)):
        raise BrokenPipeError
