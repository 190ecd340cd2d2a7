"""The history as TensorBoard scalars, in the run's folder."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from robustgap.store.run import History, Run


@contextmanager
def scalar_logger(
    run: Run, so_far: History, wanted: bool
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that logs a row. Earlier events give way to the history as stored."""
    if not wanted:
        yield lambda row: None
        return
    from torch.utils.tensorboard import SummaryWriter

    folder = run.folder / "tensorboard"
    for events in folder.glob("events.out.tfevents.*"):
        events.unlink()
    with SummaryWriter(str(folder)) as writer:

        def log(row: dict[str, float]) -> None:
            for name, value in row.items():
                if name != "epoch" and not math.isnan(value):
                    writer.add_scalar(name, value, row["epoch"])
            writer.flush()

        for row in so_far:
            log(row)
        yield log
