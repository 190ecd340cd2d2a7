"""A bounded pool of long-lived workers on this machine.

The standard pools end altogether when one worker is killed, as for memory. Here that costs one
run, which is recorded as failed, and the worker is replaced.
"""

import dataclasses
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from rich.progress import Progress, TaskID

from robustgap.config.plan import Task, describe
from robustgap.config.runtime import Runtime
from robustgap.errors import one_line
from robustgap.scheduling import display
from robustgap.store.run import Run
from robustgap.wording import many


def slots(runtime: Runtime, workers: int | None) -> list[Runtime]:
    """One runtime a worker, each with its own GPU or its share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores, gpus = cores or 1, _gpus(runtime)
    count = workers or len(gpus) or max(1, cores // (runtime.threads or 1))
    threads = runtime.threads or max(1, cores // count)
    return [
        dataclasses.replace(runtime, threads=threads, device=gpus[i % len(gpus)] if gpus else "cpu")
        for i in range(count)
    ]


def has_no_gpu(runtime: Runtime) -> bool:
    """As far as can be known without the seconds that importing torch takes."""
    drivers = shutil.which("nvidia-smi") or shutil.which("rocm-smi")
    return runtime.device == "cpu" or (runtime.device == "auto" and not drivers)


def _gpus(runtime: Runtime) -> list[str]:
    if has_no_gpu(runtime):
        return []
    import torch

    from robustgap.devices import activate

    if activate(runtime).index is not None:
        return [runtime.device]
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


@dataclass
class _Worker:
    runtime: Runtime
    process: BaseProcess
    pipe: Connection
    bar: TaskID
    task: Task | None = None


def run_all(tasks: Sequence[Task], runtimes: Sequence[Runtime]) -> int:
    """Train and measure each task, a child only after its parent. Returns how many failed."""
    if not tasks:
        return 0
    # Long tasks first, so that no worker is left alone with one at the end.
    waiting = sorted(tasks, key=lambda t: -(t.recipe.attack.steps if t.recipe.attack else 0))
    untrained = {task.id for task in tasks}
    workers: list[_Worker] = []
    ended, failures, busy, began = 0, 0, 0.0, time.perf_counter()
    with display.bars() as progress:
        overall = progress.add_task("runs", total=len(tasks), note="")
        try:
            for runtime in runtimes[: len(tasks)]:
                workers.append(_start(runtime, progress.add_task("starting", note="")))
            while ended < len(tasks):
                _assign(workers, waiting, untrained, progress)
                ready = wait([worker.pipe for worker in workers if worker.task])
                for index, worker in enumerate(workers):
                    if worker.task is None or worker.pipe not in ready:
                        continue
                    task, (kind, content) = worker.task, _receive(worker)
                    if kind == "epoch":
                        note = display.epoch_note(content)
                        progress.update(worker.bar, completed=content["epoch"], note=note)
                        continue
                    untrained.discard(task.id)
                    if kind == "trained":
                        progress.update(worker.bar, note="measuring")
                        continue
                    worker.task, ended = None, ended + 1
                    failures += kind == "failed"
                    busy += content if kind == "done" else 0
                    progress.update(overall, completed=ended)
                    progress.update(worker.bar, visible=False)
                    if kind == "failed" or progress.disable:
                        how = f"failed: {content}" if kind == "failed" else f"{content:.1f} s"
                        label = f"{task.id} {describe(task.labels)}"
                        print(f"[{ended}/{len(tasks)}] {label}: {how}", flush=True)
                    if kind == "failed" and worker.runtime.device != "cpu":
                        worker.process.kill()  # some CUDA errors stay with their process
                        worker.process.join()
                    if not worker.process.is_alive():
                        workers[index] = _start(worker.runtime, worker.bar)
        finally:
            for worker in workers:
                worker.process.kill()  # safe at any moment, since every write is atomic
            for worker in workers:
                worker.process.join()
    seconds = time.perf_counter() - began
    print(
        f"{many(ended - failures, 'run')} in {seconds:.0f} s, on {many(len(workers), 'worker')}. "
        f"Training and measuring took {busy / seconds / len(workers):.0%} of their time."
    )
    return failures


def _assign(
    workers: list[_Worker], waiting: list[Task], untrained: set[str], progress: Progress
) -> None:
    for worker in workers:
        if worker.task is None:
            worker.task = next((task for task in waiting if task.parent not in untrained), None)
            if worker.task:
                waiting[:] = [task for task in waiting if task is not worker.task]
                epochs = worker.task.recipe.epochs
                progress.reset(
                    worker.bar, total=epochs, description=worker.task.id, visible=True, note=""
                )
                with suppress(BrokenPipeError):  # a dead worker shows at the next read
                    worker.pipe.send(worker.task)


def _receive(worker: _Worker) -> tuple[str, Any]:
    try:
        return worker.pipe.recv()
    except (EOFError, ConnectionResetError):
        worker.process.join()
        assert worker.task is not None
        cause = f"Its worker died with exit code {worker.process.exitcode}, perhaps for memory."
        run = Run.at(worker.runtime.out, worker.task.id)
        run.save_failure("measure" if run.result() else "train", cause, cause)
        return "failed", cause


def _start(runtime: Runtime, bar: TaskID) -> _Worker:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, runtime))
    process.start()
    theirs.close()
    return _Worker(runtime, process, ours, bar)


def _serve(pipe: Connection, runtime: Runtime) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    # The report gathers the flags behind these warnings.
    logging.getLogger("robustgap.measures").setLevel(logging.ERROR)
    from robustgap.scheduling import work

    def tell(kind: str, content: object = None) -> None:
        try:
            pipe.send((kind, content))
        except OSError:
            sys.exit()  # the parent is gone

    with suppress(EOFError, ConnectionResetError):
        while task := pipe.recv():
            began = time.perf_counter()
            try:
                work.train_task(task, runtime, partial(tell, "epoch"))
                tell("trained")
                work.measure_task(task, runtime)
                tell("done", time.perf_counter() - began)
            except Exception as error:
                tell("failed", one_line(error))
