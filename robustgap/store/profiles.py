"""The timings that `calibrate` measured. There is one file per device model and torch version."""

import logging
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from robustgap.config import Recipe, fingerprint
from robustgap.errors import Refusal, first_line
from robustgap.store.files import exclusive, write_json
from robustgap.store.run import FORMAT, read_versioned
from robustgap.store.serialization import from_record

MARGIN = 0.9  # timings are noisy, so a mode is used only below this fraction of the eager time
CUDA_CONTEXT_BYTES = 0.6e9  # torch's memory statistics do not include this

log = logging.getLogger(__name__)

Curve = dict[str, float]  # seconds for each size, such as a batch size. JSON keys must be text.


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
    """The timings of a compile mode whose gradients agreed with those of eager mode."""

    setup_seconds: float = 0.0
    steps: Curve = field(default_factory=dict)  # time of a `reference` step, by batch size
    device_bytes: float = 0.0


@dataclass
class Timing:
    """The timings of one model on one image shape. Parts are empty if calibration timed out."""

    precision: str
    reference: str  # the kind of step that is timed at every batch size
    reference_passes: int
    batch_size: int  # the batch size at which the other kinds of step are timed
    modes: dict[str, Mode] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)  # why each rejected mode is not used
    kinds: dict[str, float] = field(default_factory=dict)  # step time relative to the reference
    validation: Curve = field(default_factory=dict)  # by the number of images
    measures: dict[str, Curve] = field(default_factory=dict)  # by the number of passes
    overhead: dict[str, float] = field(default_factory=dict)  # seconds: run, epoch and probe
    memory: dict[str, float] = field(default_factory=dict)  # peak bytes: host and device
    slowdown: Curve = field(default_factory=dict)  # of a step, by the number of runs at once

    def device_bytes(self, mode: str) -> float:
        """A graph keeps its own memory, while a short last batch and validation run eagerly."""
        return self.memory["device"] + max(0, self.modes[mode].device_bytes - CUDA_CONTEXT_BYTES)


@dataclass
class Profile:
    hardware: Hardware
    on_slurm: bool
    time: float
    overhead: dict[str, float] = field(default_factory=dict)  # seconds: the start of a process
    models: dict[str, Timing] = field(default_factory=dict)  # by `model_key`

    def timing(
        self, recipe: Recipe, shape: tuple[int, ...], precision: str | None = None
    ) -> Timing | None:
        """The recipe's timing. If `precision` is given, the timing must have been made with it."""
        timing = self.models.get(model_key(recipe, shape))
        return timing if timing and precision in (None, timing.precision) else None


def model_key(recipe: Recipe, shape: tuple[int, ...]) -> str:
    name = recipe.model.target.rpartition(".")[2]
    return f"{name}-{fingerprint([recipe.model.identity(), shape, recipe.precision])}"


def interpolate(curve: Curve, size: float) -> float:
    """Interpolate linearly between the timed sizes, and extrapolate beyond the largest."""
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
    """A name for the settings that decide a step's cost, apart from the model and batch size."""
    steps = f"-{recipe.attack.steps}" if recipe.attack else ""
    extra = f"+{recipe.regularizer.identity()['function']}" if recipe.regularizer else ""
    awp = "+awp" if recipe.optimizer.rho else ""
    return f"{recipe.method.identity()['function']}{steps} {recipe.optimizer.algorithm}{awp}{extra}"


def share_of_eager(timing: Timing, mode: str, batch_size: int) -> float:
    """A mode's step time divided by the eager step time, at the nearest timed batch size."""
    if mode == "eager" or mode not in timing.modes:
        return 1.0
    steps = timing.modes[mode].steps
    size = min(steps, key=lambda size: abs(math.log(int(size) / batch_size)))
    return steps[size] / interpolate(timing.modes["eager"].steps, int(size))


def choose_mode(
    setting: bool | str, on_gpu: bool, timing: Timing | None, recipe: Recipe, images: int
) -> str:
    """The mode that `compile` selects for a run. `auto` picks the fastest, including setup time."""
    if setting is True:
        return "compiled"
    if setting == "graph" and on_gpu:
        return "graph"
    if setting != "auto" or timing is None or not recipe.has_known_step:
        return "eager"
    step = interpolate(timing.modes["eager"].steps, recipe.batch_size)
    step *= timing.kinds.get(step_kind(recipe), 1)
    eager = step * recipe.epochs * images / recipe.batch_size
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
    """All readable profiles, with the newest first."""
    profiles = filter(None, map(_read, out.glob("profiles/[!.]*.json")))
    return sorted(profiles, key=lambda profile: -profile.time)


def inherit(timing: Timing, old: Timing) -> None:
    """Fill the gaps in `timing` from an earlier calibration, until they are measured again."""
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
    """Write the profile, and keep the stored timings of other models."""
    path = path_of(out, profile.hardware)
    with exclusive(path.with_name(".lock"), "saving a profile"):
        merged = replace(profile, models=(_read(path) or profile).models | profile.models)
        write_json(path, {"format": FORMAT, "profile": merged})
    return path


def _read(path: Path) -> Profile | None:
    """A profile only saves time, so one that cannot be read must not stop a training."""
    try:
        record = read_versioned(path)
        return from_record(Profile, record["profile"]) if record else None
    except (Refusal, KeyError, TypeError, ValueError) as error:
        cause = first_line(error).partition(" It was left")[0]
        log.warning("The profile %s is ignored. Calibrate again to fix it. %s", path.name, cause)
        return None
