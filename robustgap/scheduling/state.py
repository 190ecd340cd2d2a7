"""How far a task has come, as its run folder alone tells it."""

from contextlib import suppress
from dataclasses import dataclass

from robustgap.config.plan import Task
from robustgap.errors import Refusal
from robustgap.store import values
from robustgap.store.run import Result, Run


@dataclass(frozen=True)
class State:
    result: Result | None  # None until the training has ended
    epoch: int
    unmeasured: int  # measures still to take, over all of the task's checkpoints

    @property
    def pending(self) -> bool:
        return self.result is None or self.unmeasured > 0


def run_state(run: Run, task: Task) -> State:
    """Refuses a run that is damaged or of a newer format."""
    result = run.result()
    if result is not None and result.status == "diverged":
        return State(result, result.epochs, 0)
    unmeasured = sum(
        len(values.missing(run.measures(checkpoint), task.measuring))
        for checkpoint in task.checkpoints
    )
    return State(result, result.epochs if result else len(run.history()), unmeasured)


def record_failure(run: Run, stage: str, cause: str, trace: str) -> None:
    """For what a run could not record itself, such as a missing GPU or a killed process."""
    with suppress(Refusal, OSError):
        run.record()  # a folder of a newer format is not to be touched
        if not run.busy():
            with run.locked():
                run.save_failure(stage, cause, trace)
