"""What a person sees of running work: bars on a terminal, lines in a log."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from robustgap.config.plan import Task
from robustgap.store import values
from robustgap.store.run import Run
from robustgap.wording import many


def bars() -> Progress:
    """Progress bars that show nothing unless the output is a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        disable=not sys.stdout.isatty(),
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=3600,
    )


@contextmanager
def epochs(total: int, done: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that shows each epoch's row of the history."""
    if 0 < done < total:
        print(f"Resuming after epoch {done}.", flush=True)
    if not sys.stdout.isatty():
        yield lambda row: print(epoch_line(row, total), flush=True)
        return
    with bars() as progress:
        bar = progress.add_task("epoch", total=total, completed=done, note="")
        yield lambda row: progress.update(bar, completed=row["epoch"], note=epoch_note(row))


def epoch_line(row: dict[str, float], total: int) -> str:
    return f"epoch {row['epoch']}/{total}  {epoch_note(row)}  {row['seconds']:.1f} s"


def epoch_note(row: dict[str, float]) -> str:
    note = f"loss {row['train_loss']:.3f}"
    if math.isnan(row["val_error"]):
        return note
    return f"{note}  val error {row['val_error']:.1f}%, robust {row['val_robust_error']:.1f}%"


def outcome(run: Run, task: Task) -> str:
    """How the training ended, and the stored values of each checkpoint."""
    result = run.result()
    assert result is not None
    if result.status == "diverged":
        return f"Diverged: {result.divergence}. Try a lower lr."
    lines = [f"Flagged: {', '.join(result.flags)}."] if result.flags else []
    for checkpoint in task.checkpoints:
        lines.append(
            f"Checkpoint {checkpoint} (epoch {result.epoch_of(checkpoint)}); "
            f"errors and gap in percent; {task.measuring.attack}:"
        )
        lines.append(value_lines(values.load_all(run.measures(checkpoint), task.measuring)))
    return "\n".join(lines)


def computed_line(count: int) -> str:
    return f"Computed {many(count, 'measure')}." if count else "Nothing to compute."


def value_lines(found: values.Values) -> str:
    width = max(map(len, found), default=0)
    lines = []
    for name, value in found.items():
        spread = "" if value.stderr is None else f"± {value.stderr:.2g}"
        notes = [f"n={value.n}" if value.n else "", *value.flags, value.reason or ""]
        line = f"  {name:<{width}} {value.value:>10.5g} {spread:<10} "
        lines.append((line + ", ".join(filter(None, notes))).rstrip())
    return "\n".join(lines)
