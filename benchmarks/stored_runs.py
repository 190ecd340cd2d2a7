"""Time `robustgap.runs` and `robustgap status` on many stored runs, and take their peak memory.

    python -m benchmarks.stored_runs            # 1,344 and 13,440 runs

The runs are copies of the run in tests/format1 with other seeds. Their files are hard links.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from robustgap.store.run import Run
from robustgap.store.studies import require_plan, save_plan

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = {
    "runs": ["-c", "import robustgap; assert set(robustgap.runs().state) == {'done'}"],
    "status": ["-m", "robustgap.status"],
}


def make_study(out: Path, size: int) -> None:
    stored = shutil.copytree(ROOT / "tests/format1", out.with_name("source"))
    plan = require_plan(stored, "demo")
    (task,) = plan.tasks
    tasks = [replace(task, recipe=replace(task.recipe, seed=seed)) for seed in range(size)]
    for one in tasks:
        source, copy = Run.at(stored, task.id), Run.at(out, one.id)
        shutil.copytree(source.folder, copy.folder, copy_function=os.link)
    cells = [replace(cell, run_id=one.id) for one in tasks for cell in plan.cells]
    save_plan(out, replace(plan, tasks=tuple(tasks), cells=tuple(cells)))


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """The seconds and the peak MiB of a new process."""
    start, env = time.perf_counter(), os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time runs and status on many stored runs.")
    parser.add_argument("sizes", nargs="*", type=int, default=[1344, 13440])
    first: dict[str, tuple[float, float]] = {}
    for size in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as scratch:
            with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
                pool.submit(make_study, Path(scratch, "outputs"), size).result()
            for name, arguments in COMMANDS.items():
                seconds, memory = measure(arguments, Path(scratch))
                base = first.setdefault(name, (seconds, memory))
                print(
                    f"{name:<6} {size:>6,} runs: {seconds:5.1f} s ({seconds / base[0]:.1f} times), "
                    f"{memory:.0f} MiB ({memory / base[1]:.1f} times)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
