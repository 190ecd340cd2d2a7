"""The recipe: all that decides a run's weights, and nothing else. Its hash is the run's id.

A field added later must default to None, meaning the earlier behaviour, so that ids survive.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from robustgap.config.component import Component
from robustgap.config.identity import UNHASHED, fingerprint

# Raise this when training changes by more than rounding.
REVISION = 1
TEST_SELECTION_SIZE = 1024  # the test images that select_on=test looks at


@dataclass(frozen=True)
class Attack:
    """The budget of a PGD attack."""

    eps: float
    steps: int
    step_size: float
    norm: str = "linf"

    @classmethod
    def of(
        cls, eps: float, steps: int = 10, step_size: float | None = None, norm: str = "linf"
    ) -> "Attack":
        """The evaluation attack by default: steps of eps/4, or of eps if there is only one."""
        if step_size is None:
            step_size = eps if steps == 1 else eps / 4
        return cls(eps, steps, step_size, norm)

    def __str__(self) -> str:
        levels = round(self.eps * 255)
        eps = f"{levels}/255" if 0 < levels < 255 and self.eps == levels / 255 else f"{self.eps:g}"
        usual = self == Attack.of(self.eps, self.steps, norm=self.norm)
        step = "" if usual else f", step {self.step_size:.3g}"
        return f"PGD-{self.steps}, {'L-inf' if self.norm == 'linf' else 'L2'} eps {eps}{step}"


@dataclass(frozen=True)
class Dataset:
    """Named data enters the id by name. A user's own enters by `digest`, never by `path`."""

    name: str
    path: str | None = field(default=None, metadata=UNHASHED)
    digest: str | None = None
    train_size: int | None = None  # None: all that validation leaves
    val_size: int | None = None  # None: a tenth of the training images, at most 1,024
    test_size: int | None = None  # None: all
    limit: int | None = None  # the most that a train_size or test_size of None comes to
    split_seed: int = 0
    mean: tuple[float, ...] | None = None  # None: that of the training split
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class ExtraData:
    name: str
    path: str | None = field(default=None, metadata=UNHASHED)
    digest: str | None = None
    size: int | None = None  # None: all


@dataclass(frozen=True)
class Augmentation:
    padding: int
    flip: bool


@dataclass(frozen=True)
class Optimizer:
    algorithm: str  # sgd or adam
    momentum: float | None
    weight_decay: float
    rho: float | None = None  # AWP's radius; None without AWP


@dataclass(frozen=True)
class Selection:
    """How the `best` checkpoint is chosen."""

    split: str  # val or test
    attack: Attack


@dataclass(frozen=True)
class Induced:
    """The data of an induced-distribution experiment: as attacked at one epoch of another run."""

    parent: str
    epoch: int


@dataclass(frozen=True)
class Recipe:
    dataset: Dataset
    extra_data: ExtraData | None
    aug: Augmentation | None
    model: Component
    method: Component
    attack: Attack | None  # None for a method that does not attack
    optimizer: Optimizer
    lr: float
    milestones: tuple[float, ...]  # fractions of `epochs`
    lr_decay: float
    epochs: int
    batch_size: int
    selection: Selection
    precision: str
    seed: int
    keep_epochs: tuple[int, ...] | None = None
    induced: Induced | None = None
    revision: int = REVISION

    @cached_property
    def id(self) -> str:
        return fingerprint(self)

    def lr_at(self, epoch: int) -> float:
        """The rate during an epoch, counted from 1."""
        # The margin keeps 0.6 * 100 from landing a hair above 60.
        passed = sum(epoch - 1 >= share * self.epochs - 1e-9 for share in self.milestones)
        return self.lr * self.lr_decay**passed


def kept(epoch: int) -> str:
    """The checkpoint name of a kept epoch."""
    return f"epoch{epoch:04d}"


Labels = dict[str, Any]
"""The names under which a run's settings were chosen, such as `{"model": "resnet18"}`."""
