"""A bounded pool of long-lived workers, on this machine or inside a job.

The standard pools end altogether when one worker is killed, as for memory. Here that costs one
run, which is recorded as failed, and the worker is replaced.
"""

import dataclasses
import logging
import os
import signal
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from robustgap.config import Runtime, Task
from robustgap.errors import Refusal
from robustgap.scheduling.worker import WARNINGS, serve, spawn_context
from robustgap.store.run import Run

log = logging.getLogger(__name__)


class Event(NamedTuple):
    kind: str  # started, epoch (with its row), trained, done (with seconds) or failed (with cause)
    slot: int
    task: Task
    content: Any = None


def worker_runtimes(runtime: Runtime, devices: Sequence[str], cores: int) -> list[Runtime]:
    """One runtime for each of `devices`, with its share of the cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    most = int(limit) if limit.isdecimal() and int(limit) else cores
    threads = runtime.threads or max(1, min(most, cores // len(devices)))
    return [dataclasses.replace(runtime, threads=threads, device=device) for device in devices]


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    ready: bool = False
    task: Task | None = None


class Pool:
    """With `warning_seconds`, it stops when SLURM warns that so little time is left."""

    def __init__(
        self, slots: Sequence[Runtime], stages: Sequence[str], warning_seconds: int | None = None
    ) -> None:
        self.slots, self.stages, self.warning_seconds = slots, stages, warning_seconds
        self.workers: dict[int, _Worker] = {}  # by slot
        self.deadline: float | None = None
        self.out_of_time = False  # whether the warning left work undone
        if warning_seconds:
            for number in WARNINGS:
                signal.signal(number, self._warn)

    def run(self, tasks: Sequence[Task]) -> Generator[Event, None, None]:
        """Start the tasks in order, a child only after its parent. Close it to end the workers."""
        waiting, untrained, left = list(tasks), {task.id for task in tasks}, len(tasks)
        try:
            for slot in range(min(len(tasks), len(self.slots))):
                self._start(slot)
            while left and not self._stopped():
                yield from self._assign(waiting, untrained)
                wait([worker.pipe for worker in self.workers.values()], timeout=0.5)
                for slot, worker in list(self.workers.items()):
                    # A plug-in's forked child may keep a dead worker's pipe open.
                    if worker.process.is_alive() and not worker.pipe.poll():
                        continue
                    if event := self._receive(slot, more=bool(waiting)):
                        if event.kind != "epoch":
                            untrained.discard(event.task.id)
                        left -= event.kind in ("done", "failed")
                        yield event
            self.out_of_time = left > 0
        finally:
            for worker in self.workers.values():
                worker.process.kill()  # safe at any moment, since every write is atomic
            for slot in list(self.workers):
                self._retire(slot)

    def _stopped(self) -> bool:
        if self.deadline is None:
            return False
        return time.monotonic() > self.deadline or not any(w.task for w in self.workers.values())

    def _warn(self, *_: object) -> None:
        if self.deadline is None and self.warning_seconds:
            # The workers stop by themselves after two thirds, and then write their checkpoints.
            self.deadline = time.monotonic() + self.warning_seconds * 0.9
            for worker in list(self.workers.values()):
                with suppress(ProcessLookupError):
                    os.kill(worker.process.pid or 0, WARNINGS[-1])

    def _start(self, slot: int) -> None:
        context = spawn_context()
        ours, theirs = context.Pipe()
        settings = self.slots[slot], self.stages, self.warning_seconds
        process = context.Process(target=serve, args=(theirs, *settings))
        # These would end a worker that has not yet set its handlers.
        before = signal.pthread_sigmask(
            signal.SIG_BLOCK, (*WARNINGS, signal.SIGTERM, signal.SIGINT)
        )
        try:
            process.start()
            self.workers[slot] = _Worker(process, ours)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()

    def _retire(self, slot: int) -> None:
        worker = self.workers.pop(slot)
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()

    def _assign(self, waiting: list[Task], untrained: set[str]) -> Iterator[Event]:
        for slot, worker in self.workers.items():
            if worker.ready and worker.task is None and self.deadline is None:
                free = (i for i, task in enumerate(waiting) if task.parent not in untrained)
                if (index := next(free, None)) is not None:
                    worker.task = waiting.pop(index)
                    with suppress(ConnectionError):  # a dead worker shows at the next read
                        worker.pipe.send(worker.task)
                    yield Event("started", slot, worker.task)

    def _receive(self, slot: int, more: bool) -> Event | None:
        worker, runtime = self.workers[slot], self.slots[slot]
        task = worker.task
        kind, content = "", ""
        with suppress(EOFError, ConnectionError):
            if worker.pipe.poll():
                kind, content = worker.pipe.recv()
        if not kind:
            # When a whole job or terminal is killed, the workers may go first. No run is to blame.
            time.sleep(1)
            kind = "died" if worker.ready else "refused"
            content = (
                f"Its worker died with exit code {worker.process.exitcode}, "
                "perhaps killed for memory."
            )
        if kind == "ready":
            worker.ready = True
        elif kind in ("done", "failed"):
            worker.task = None
        # Some CUDA errors stay with their process.
        replaced = kind == "died" or (kind == "failed" and runtime.device != "cpu")
        if replaced or kind in ("refused", "stopped"):
            self._retire(slot)
        if replaced and more and self.deadline is None:
            self._start(slot)
        elif kind == "stopped":
            self._warn()
        elif kind == "refused":
            if not self.workers:
                raise Refusal(content)
            log.warning("A worker on %s did not start. %s", runtime.device, content)
        if task is None or kind == "stopped":
            return None
        if kind == "died":
            run = Run.at(runtime.out, task.id)
            stage = "measure" if (run.folder / "result.json").exists() else "train"
            run.save_failure_from_outside(stage, content, content)
        return Event("failed" if kind == "died" else kind, slot, task, content)
