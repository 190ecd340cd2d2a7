"""Train or resume a run, and print its errors and its robust generalization gap.

robustgap train dataset=digits                          offline, in seconds
robustgap train                                         ResNet-18 with AT on CIFAR-10
robustgap train -m method=at,trades,mart dataset=digits three runs
robustgap train dataset=npz dataset.path=my.npz model=tiny_cnn eps=4/255 epochs=20
"""

import dataclasses

from robustgap import cli
from robustgap.config import grid, reading
from robustgap.config.composing import Composed
from robustgap.config.measuring import ERRORS
from robustgap.config.plan import Task, describe
from robustgap.scheduling import display, preflight
from robustgap.scheduling.state import run_state
from robustgap.store.run import Run


def checked_task(composed: Composed) -> Task:
    task = grid.single_task(composed)
    only_errors = dataclasses.replace(
        task.measuring, measures={ERRORS: task.measuring.measures[ERRORS]}
    )
    task = dataclasses.replace(task, measuring=only_errors)
    runtime = reading.runtime(composed.settings)
    if run_state(Run.at(runtime.out, task.id), task).pending:
        preflight.check([task], runtime)
    return task


def train(composed: Composed) -> None:
    task, runtime = checked_task(composed), reading.runtime(composed.settings)
    run = Run.at(runtime.out, task.id)
    state = run_state(run, task)
    print(f"run {task.id}: {describe(task.labels)}\nfolder {run.folder}", flush=True)
    trained = False
    if state.pending:
        from robustgap.scheduling import work  # imports torch

        with display.epochs(task.recipe.epochs, state.epoch) as on_epoch:
            trained = work.train_task(task, runtime, on_epoch)
        work.measure_task(task, runtime)
    if not trained:
        print("Already trained: nothing to train.")
    print(display.outcome(run, task), flush=True)


def main() -> None:
    cli.run("train", train, __doc__, check=checked_task)


if __name__ == "__main__":
    main()
