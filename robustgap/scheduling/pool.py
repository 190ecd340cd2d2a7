"""A fixed number of long-lived worker processes, on this machine or inside a job.

Python's own pools break when one worker is killed, for example because it ran out of memory.
This pool records that worker's run as failed, and replaces the worker.
"""

import dataclasses
import logging
import os
import signal
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from robustgap.config import Runtime, Task
from robustgap.errors import Refusal
from robustgap.interrupts import STOPS, WARNINGS, HeldSignals
from robustgap.scheduling.child import Child
from robustgap.scheduling.worker import serve
from robustgap.store.run import Run

SAVING_SECONDS = 120  # how long workers get to save, unless SLURM's warning sets the time

log = logging.getLogger(__name__)


class Event(NamedTuple):
    # started, epoch (its row), trained, progress (a text), done (seconds) or failed (the cause)
    kind: str
    slot: int
    task: Task
    content: Any = None


def worker_runtimes(runtime: Runtime, devices: Sequence[str], cores: int) -> list[Runtime]:
    """One runtime for each of `devices`, with its share of the cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    max_threads = int(limit) if limit.isdecimal() and int(limit) else cores
    threads = runtime.threads or max(1, min(max_threads, cores // len(devices)))
    return [dataclasses.replace(runtime, threads=threads, device=device) for device in devices]


class _Worker(Child):
    blocked = STOPS
    ready = False
    task: Task | None = None


class Pool:
    """With `warning_seconds`, the pool stops when SLURM warns that the time limit is that close.

    Otherwise, a signal that would end this process first lets the workers save their runs.
    """

    def __init__(
        self, slots: Sequence[Runtime], stages: Sequence[str], warning_seconds: int | None = None
    ) -> None:
        self.slots, self.stages, self.warning_seconds = slots, stages, warning_seconds
        self.workers: dict[int, _Worker] = {}  # by slot
        self.deadline: float | None = None
        self.out_of_time = False  # whether the warning stopped the pool with tasks left
        self.signals = HeldSignals(() if warning_seconds else STOPS)
        if warning_seconds:
            for number in WARNINGS:
                signal.signal(number, self._stop)

    def run(self, tasks: Sequence[Task]) -> Generator[Event, None, None]:
        """Run the tasks in order, each after its parent. Closing the generator ends the workers."""
        waiting, untrained, left = list(tasks), {task.id for task in tasks}, len(tasks)
        with self.signals, closing(self):
            for slot in range(min(len(tasks), len(self.slots))):
                self._start(slot)
            while left and not self._stopped():
                yield from self._assign(waiting, untrained)
                wait([worker.pipe for worker in self.workers.values()], timeout=0.5)
                for slot, worker in list(self.workers.items()):
                    # A plug-in's forked child may keep a dead worker's pipe open.
                    if worker.process.is_alive() and not worker.pipe.poll():
                        continue
                    if event := self._receive(slot, tasks_waiting=bool(waiting)):
                        if event.kind != "epoch":
                            untrained.discard(event.task.id)
                        left -= event.kind in ("done", "failed")
                        yield event
            self.out_of_time = left > 0

    def close(self) -> None:
        for worker in self.workers.values():  # so that none works on while another one ends
            worker.process.kill()
        while self.workers:
            self.workers.popitem()[1].close()

    def _stopped(self) -> bool:
        if self.signals.waiting:
            self._stop()
        if self.deadline is None:
            return False
        return time.monotonic() > self.deadline or not any(w.task for w in self.workers.values())

    def _stop(self, *_: object) -> None:
        """Tell the workers to save and end."""
        if self.deadline is None:
            self.deadline = time.monotonic() + 0.9 * (self.warning_seconds or SAVING_SECONDS)
            for worker in list(self.workers.values()):
                with suppress(ProcessLookupError):
                    os.kill(worker.process.pid or 0, WARNINGS[-1])

    def _start(self, slot: int) -> None:
        in_job = bool(self.warning_seconds)
        self.workers[slot] = _Worker(serve, self.slots[slot], self.stages, in_job)

    def _assign(self, waiting: list[Task], untrained: set[str]) -> Iterator[Event]:
        for slot, worker in self.workers.items():
            if worker.ready and worker.task is None and self.deadline is None:
                startable = (i for i, task in enumerate(waiting) if task.parent not in untrained)
                if (index := next(startable, None)) is not None:
                    worker.task = waiting.pop(index)
                    with suppress(ConnectionError):  # the next read notices a dead worker
                        worker.pipe.send(worker.task)
                    yield Event("started", slot, worker.task)

    def _receive(self, slot: int, tasks_waiting: bool) -> Event | None:
        worker, runtime = self.workers[slot], self.slots[slot]
        task = worker.task
        kind, content = worker.receive() or ("", "")
        if not kind:
            if self.deadline is None:
                time.sleep(1)  # a signal for the entire job reaches the pool during this wait
            if self.deadline is not None or self.signals.waiting:
                self.workers.pop(slot).close()
                return None
            kind, code = "died" if worker.ready else "refused", worker.process.exitcode
            content = f"Its worker died with exit code {code}, perhaps killed for lack of memory."
        if kind == "full":  # every other run would fail in the same way
            raise Refusal(
                f"{content}. The disk is full, so all runs were stopped, and everything stored "
                "earlier is intact. Free some space, and run the same command again."
            )
        if kind == "ready":
            worker.ready = True
        elif kind in ("done", "failed"):
            worker.task = None
        # After some CUDA errors, a process cannot use its GPU again.
        replaced = kind == "died" or (kind == "failed" and runtime.device != "cpu")
        if replaced or kind == "refused":
            self.workers.pop(slot).close()
        if replaced and tasks_waiting and self.deadline is None:
            self._start(slot)
        elif kind == "refused":
            if not self.workers:
                raise Refusal(content)
            log.warning("A worker on %s did not start. %s", runtime.device, content)
        if task is None:
            return None
        if kind == "died":
            run = Run.of(runtime.out, task)
            stage = "measure" if (run.folder / "result.json").exists() else "train"
            run.save_failure_from_outside(stage, content, content)
        return Event("failed" if kind == "died" else kind, slot, task, content)
