"""What a study knows about itself beyond its table. The report quotes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pandas import DataFrame


@dataclass(frozen=True)
class Problem:
    run_id: str
    label: str
    kind: str  # missing, failed, damaged, unmeasured, diverged, collapsed or chance
    detail: str


@dataclass(frozen=True)
class Study:
    factors: tuple[str, ...] = ()
    expected_models: int = 0
    dataset: str = ""
    paper_grid: bool = False  # whether this is Kim et al.'s own experiment
    attack: str = ""
    checkpoint_rule: str = ""
    histories: Mapping[str, DataFrame] = field(default_factory=dict)  # by run id
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    samples: Mapping[str, str] = field(default_factory=dict)  # by measure
    caveats: Mapping[str, str] = field(default_factory=dict)  # by measure
