"""Take the measures that a run, or a model trained elsewhere, lacks, and print them all.

robustgap measure dataset=digits method=trades          the run with these settings
robustgap measure run=1f0c2a9b7e44 early_stop=off       a run by its id; its last checkpoint
robustgap measure -m method=at,mart dataset=digits measures=basic
robustgap measure checkpoint=m.pt model=wrn34_10 dataset=cifar10     a file, or a folder of them
robustgap measure robustbench=Rice2020Overfitting dataset=cifar10
"""

from robustgap import cli
from robustgap.config import grid, reading
from robustgap.config.composing import Composed
from robustgap.config.plan import describe
from robustgap.errors import Refusal
from robustgap.scheduling import display, preflight
from robustgap.scheduling.state import run_state
from robustgap.scheduling.stored import stored_task
from robustgap.store.run import Run


def measure(composed: Composed) -> None:
    given = [key for key in ("run", "checkpoint", "robustbench") if composed.raw[key]]
    if len(given) > 1:
        raise Refusal(f"{' and '.join(given)} each name what to measure. Give one of them.")
    if composed.raw["init"] and given != ["checkpoint"]:
        raise Refusal("init=FILE goes with checkpoint=FILE only. A run keeps its initial weights.")
    if given and given != ["run"]:
        from robustgap.scheduling.outside import measure_outside  # imports torch

        measure_outside(composed)
    else:
        measure_run(composed)


def measure_run(composed: Composed) -> None:
    runtime = reading.runtime(composed.settings)
    task = stored_task(composed) if composed.raw["run"] else grid.single_task(composed)
    run = Run.at(runtime.out, task.id)
    if run.result() is None:
        raise Refusal(
            f"Run {task.id} ({describe(task.labels)}) is not trained under {runtime.out}. "
            "Give `robustgap train` the same settings first."
        )
    print(f"run {task.id}: {describe(task.labels)}", flush=True)
    computed = 0
    if run_state(run, task).pending:
        preflight.check([task], runtime)
        from robustgap.scheduling import work  # imports torch

        computed = work.measure_task(task, runtime)
    print(display.computed_line(computed))
    print(display.outcome(run, task), flush=True)


def main() -> None:
    cli.run("measure", measure, __doc__)


if __name__ == "__main__":
    main()
