"""Writing the history as TensorBoard scalars, in the run's folder."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from robustgap.store.run import History, Run

RowLogger = Callable[[dict[str, float]], None]


@contextmanager
def scalar_logger(run: Run, history: History, enabled: bool) -> Iterator[RowLogger]:
    """Yield a function that logs a row. Old events are replaced by the stored history."""
    if not enabled:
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

        for row in history:
            log(row)
        yield log
