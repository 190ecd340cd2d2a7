"""A run's folder: what it holds, and who may write to it."""

import csv
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robustgap.config import Labels, Recipe
from robustgap.errors import Refusal
from robustgap.store import files
from robustgap.store.files import parsing, read_json, write_json, write_text
from robustgap.store.serialization import from_record, to_record

FORMAT = 1
STATE = "state"  # the checkpoint that an unfinished run resumes from
STATES = ("done", "diverged", "running", "queued", "todo", "failed", "damaged", "unknown")

History = list[dict[str, float]]


@dataclass(frozen=True)
class Result:
    """How a training ended. It is written last, so if it exists, the training is complete."""

    status: str  # done or diverged
    epochs: int  # the number of completed epochs
    best_epoch: int | None  # None if there were no images to select the best epoch on
    flags: tuple[str, ...] = ()
    train_seconds: float = 0.0
    seconds: float = 0.0  # including the evaluations between epochs

    @property
    def divergence(self) -> str:
        if "parent_diverged" in self.flags:
            return "the run that should have produced its data diverged"
        return f"the loss was not finite in epoch {self.epochs + 1}"

    def epoch_of(self, checkpoint: str) -> int | None:
        named = {"init": 0, "best": self.best_epoch, "last": self.epochs}
        return named[checkpoint] if checkpoint in named else int(checkpoint.removeprefix("epoch"))


@dataclass(frozen=True)
class RunStatus:
    """A run's progress. `scheduling.run_status` decides it, for every command and the report."""

    id: str
    labels: Labels
    state: str  # one of STATES
    stage: str | None = None  # what the run needs next: train, measure, or nothing
    epoch: int | None = None  # the number of completed epochs
    epochs: int | None = None
    cause: str | None = None  # why the run failed, diverged, is damaged or is waiting
    job: str | None = None
    log: str | None = None
    unmeasured: int = 0  # the missing measures of a trained run, summed over its checkpoints
    flags: tuple[str, ...] = ()

    @property
    def is_trained(self) -> bool:
        return self.state not in ("damaged", "diverged") and self.stage != "train"


def read_versioned(path: Path) -> dict[str, Any] | None:
    """Read a JSON file with a format number. A file from a newer release is refused."""
    record = read_json(path)
    if record is not None:
        if not isinstance(record.get("format"), int):
            raise files.damaged(path, "it has no format number")
        if record["format"] > FORMAT:
            raise Refusal(
                f"{path} has format {record['format']}, and this robustgap reads up to format "
                f"{FORMAT}. Upgrade robustgap to open it."
            )
    return record


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def at(cls, out: Path, run_id: str) -> "Run":
        return cls(out / "runs" / run_id)

    @property
    def id(self) -> str:
        return self.folder.name

    def weights(self, checkpoint: str) -> Path:
        return self.folder / "weights" / f"{checkpoint}.safetensors"

    def measures(self, checkpoint: str) -> Path:
        return self.folder / "measures" / checkpoint

    def record(self) -> dict[str, Any] | None:
        """The content of run.json, or None if the run has not started."""
        return read_versioned(self.folder / "run.json")

    def save_record(self, record: dict[str, Any]) -> None:
        write_json(self.folder / "run.json", to_record({"format": FORMAT, **record}))

    def started(self) -> dict[str, Any]:
        """The content of run.json. A run without that file is refused."""
        record = self.record()
        if record is None:
            raise Refusal(f"{self.folder} has no run.json. `robustgap status` lists the runs.")
        return record

    def recipe(self) -> tuple[Recipe, Labels]:
        record = self.started()
        with parsing(self.folder / "run.json"):
            return from_record(Recipe, record["recipe"]), record["labels"]

    def result(self) -> Result | None:
        """The result, or None if the training has not ended."""
        self.record()  # refuses a newer format
        path = self.folder / "result.json"
        with parsing(path):
            return from_record(Result, read_json(path))

    def save_result(self, result: Result) -> None:
        write_json(self.folder / "result.json", to_record(result))

    def history(self) -> History:
        path = self.folder / "history.csv"
        if not path.exists():
            return []
        with parsing(path):
            rows = csv.DictReader(path.read_text().splitlines())
            return [
                {key: math.nan if cell == "" else float(cell) for key, cell in row.items()}
                for row in rows
            ]

    def save_history(self, history: History) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows(row.keys() for row in history[:1])
        for row in history:
            writer.writerow("" if math.isnan(cell) else f"{cell:.8g}" for cell in row.values())
        write_text(self.folder / "history.csv", text.getvalue())

    def failure(self, since: float = 0) -> dict[str, Any] | None:
        """The stage, cause and log of the last attempt, if it failed after the time `since`."""
        path = self.folder / "failure.json"
        with suppress(FileNotFoundError):
            return read_json(path) if path.stat().st_mtime >= since else None
        return None

    def save_failure(self, stage: str, cause: str, trace: str) -> None:
        path = self.folder / "failure.log"
        write_text(path, trace)
        write_json(self.folder / "failure.json", {"stage": stage, "cause": cause, "log": str(path)})

    def save_failure_from_outside(self, stage: str, cause: str, trace: str) -> None:
        """Save a failure that the run's own process could not, for example because it died."""
        with suppress(Refusal, OSError):
            self.record()  # refuses a newer format, which must not be written to
            if not self.busy():
                with self.locked():
                    self.save_failure(stage, cause, trace)

    def clear_failure(self) -> None:
        (self.folder / "failure.json").unlink(missing_ok=True)
        (self.folder / "failure.log").unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder, so that no other process writes to it."""
        with files.exclusive(self.folder / ".lock", f"working on {self.folder}"):
            for leftover in self.folder.rglob(files.TEMPORARY):
                leftover.unlink()
            yield

    def busy(self) -> bool:
        """Whether some process holds the lock now."""
        path = self.folder / ".lock"
        if not path.exists():
            return False
        try:
            with FileLock(path, timeout=0):
                return False
        except Timeout:
            return True
        except PermissionError:  # someone else's folder
            return False
