"""What `calibrate` found on a device: one file for each device model and version of torch."""

import logging
import math
import platform
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from robustgap.config import Recipe, fingerprint
from robustgap.errors import Refusal, first_line
from robustgap.store.files import exclusive, write_json
from robustgap.store.run import FORMAT, read_versioned
from robustgap.store.serialization import from_record, to_record

MARGIN = 0.9  # another mode must take less than this share of eager's time, to beat the noise

log = logging.getLogger(__name__)

Curve = dict[str, float]
"""Seconds by a size, such as the batch's. JSON makes the sizes text."""


@dataclass(frozen=True)
class Hardware:
    kind: str  # cpu or cuda
    name: str
    torch: str
    threads: int | None = None  # of a CPU
    memory: int = 0  # of a GPU, in bytes

    def __str__(self) -> str:
        threads = f", threads={self.threads}" if self.threads else ""
        return f"{self.name}{threads}, torch {self.torch}"


@dataclass
class Mode:
    """A mode whose gradients agreed with eager's."""

    setup_seconds: float = 0.0
    steps: Curve = field(default_factory=dict)  # of the `reference` kind, by batch size
    device_bytes: float = 0.0


@dataclass
class Timing:
    """Of one model, on images of one shape. A trial that ran out of time leaves parts empty."""

    precision: str
    reference: str  # the kind of step that is timed at every batch size
    reference_passes: int
    batch_size: int  # at which the other kinds are timed
    modes: dict[str, Mode] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)  # why a mode does not count
    kinds: dict[str, float] = field(default_factory=dict)  # time, over that of the reference
    validation: Curve = field(default_factory=dict)  # by the number of images
    measures: dict[str, Curve] = field(default_factory=dict)  # by the count of passes
    overhead: dict[str, float] = field(default_factory=dict)  # seconds: run, epoch and probe
    memory: dict[str, float] = field(default_factory=dict)  # peak bytes: host and device
    slowdown: Curve = field(default_factory=dict)  # of a step, by the number of runs at once


@dataclass
class Profile:
    hardware: Hardware
    on_slurm: bool
    time: float
    overhead: dict[str, float] = field(default_factory=dict)  # seconds: start and report
    models: dict[str, Timing] = field(default_factory=dict)  # by `model_key`

    def timing(
        self, recipe: Recipe, shape: tuple[int, ...], precision: str | None = None
    ) -> Timing | None:
        """`precision` is the one in use, if that is known."""
        found = self.models.get(model_key(recipe, shape))
        return found if found and precision in (None, found.precision) else None


def model_key(recipe: Recipe, shape: tuple[int, ...]) -> str:
    name = recipe.model.target.rpartition(".")[2]
    return f"{name}-{fingerprint([recipe.model.identity(), shape, recipe.precision])}"


def interpolate(curve: Curve, size: float) -> float:
    """Linear between the sizes that were timed, and beyond the largest."""
    points = sorted((float(x), y) for x, y in curve.items())
    for (x0, y0), (x1, y1) in zip(points, points[1:], strict=False):
        if x0 <= size <= x1:
            return y0 + (y1 - y0) * (size - x0) / (x1 - x0)
    (x0, y0), (x, y) = [(0.0, 0.0), *points][-2:]
    if size <= x:
        return points[0][1]
    # Noise in the last two points must not make a much larger size look free.
    return y + (size - x) * min(max((y - y0) / (x - x0), y / x / 4), y / x)


def step_kind(recipe: Recipe) -> str:
    """All that decides what a step costs, apart from the model and the batch."""
    steps = f"-{recipe.attack.steps}" if recipe.attack else ""
    awp = "+awp" if recipe.optimizer.rho else ""
    return f"{recipe.method.identity()['function']}{steps} {recipe.optimizer.algorithm}{awp}"


def share_of_eager(timing: Timing, mode: str, batch_size: int) -> float:
    """A mode's time for a step over eager's, at the nearest batch size at which it was timed."""
    if mode == "eager" or mode not in timing.modes:
        return 1.0
    steps = timing.modes[mode].steps
    size = min(steps, key=lambda size: abs(math.log(int(size) / batch_size)))
    return steps[size] / interpolate(timing.modes["eager"].steps, int(size))


def choose_mode(
    setting: bool | str, on_gpu: bool, timing: Timing | None, recipe: Recipe, images: int
) -> str:
    """What the `compile` setting means for a run. With `auto`, the time to set a mode up counts."""
    if setting is True:
        return "compiled"
    if setting == "graph" and on_gpu:
        return "graph"
    if setting != "auto" or timing is None or not recipe.method.built_in:
        return "eager"
    step = interpolate(timing.modes["eager"].steps, recipe.batch_size)
    eager = (
        step * timing.kinds.get(step_kind(recipe), 1) * recipe.epochs * images / recipe.batch_size
    )
    seconds = {
        name: mode.setup_seconds + eager * share_of_eager(timing, name, recipe.batch_size)
        for name, mode in timing.modes.items()
    }
    seconds["eager"] = MARGIN * eager
    return min(seconds, key=seconds.__getitem__)


def path_of(out: Path, hardware: Hardware) -> Path:
    return out / "profiles" / (re.sub(r"[^\w.+]+", "-", str(hardware)) + ".json")


def load(out: Path, hardware: Hardware) -> Profile | None:
    return _read(path_of(out, hardware))


def load_all(out: Path) -> list[Profile]:
    """The newest first."""
    found = filter(None, map(_read, out.glob("profiles/[!.]*.json")))
    return sorted(found, key=lambda profile: -profile.time)


def inherit(timing: Timing, old: Timing) -> None:
    """Keep what an earlier calibration found, until this one finds it again."""
    for name, curve in old.measures.items():
        timing.measures[name] = curve | timing.measures.get(name, {})
    if (old.reference, old.batch_size) == (timing.reference, timing.batch_size):
        timing.kinds = old.kinds | timing.kinds
    for name, mode in old.modes.items():
        eager = timing.modes["eager"].steps
        steps = {
            n: share_of_eager(old, name, int(n)) * interpolate(eager, int(n)) for n in mode.steps
        }
        timing.modes.setdefault(name, replace(mode, steps=steps))
    timing.slowdown = old.slowdown


def save(out: Path, profile: Profile) -> Path:
    """What the file holds of other models is kept."""
    path = path_of(out, profile.hardware)
    with exclusive(path.with_name(".lock"), "saving a profile"):
        whole = replace(profile, models=(_read(path) or profile).models | profile.models)
        write_json(path, {"format": FORMAT, "profile": to_record(whole)})
    return path


def _read(path: Path) -> Profile | None:
    """A profile only saves time, so one that cannot be read must not stop a training."""
    try:
        record = read_versioned(path)
        return from_record(Profile, record["profile"]) if record else None
    except (Refusal, KeyError, TypeError, ValueError) as error:
        cause = first_line(error).partition(" It was left")[0]
        log.warning(
            "The profile %s is ignored; calibrate again to replace it. %s", path.name, cause
        )
        return None


@cache
def processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1].strip()
    return platform.processor() or platform.machine()
