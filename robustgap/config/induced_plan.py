"""A study of induced distributions (Tian and Mao), planned as ordinary runs.

Each run of the grid is a trajectory that keeps epochs. Each kept epoch gets a standard run on the
data as attacked there, and each trajectory gets a control: the same standard run on clean data.
"""

from dataclasses import dataclass, replace
from functools import cache

from robustgap.config.compose import Config
from robustgap.config.measure_config import MeasureConfig
from robustgap.config.parsing import built_in_measures, parse_component
from robustgap.config.plan import Cell, Plan, Task
from robustgap.config.recipe import Attack, Induced, Recipe, Selection, epoch_checkpoint
from robustgap.config.schema import Milestones, NonNegativeFloat, PositiveInt, Settings, parse_group
from robustgap.errors import Refusal

NO_ATTACK = Attack.of(0.0)


@dataclass(frozen=True)
class _InducedTraining:
    epochs: PositiveInt
    lr: NonNegativeFloat
    milestones: Milestones
    weight_decay: NonNegativeFloat


def add_induced_runs(grid: Plan, config: Config) -> Plan:
    """A cell's `role` level is trajectory, ide or control."""
    if "early_stop" in grid.factors:
        raise Refusal("early_stop is no factor here, since this study looks at kept epochs.")
    for key in filter(config.given, ("probe.eps", "probe.steps", "probe.step_size")):
        raise Refusal(f"{key} cannot apply: this study evaluates with each run's training attack.")
    settings = config.settings
    parents, others, cells = [], {}, []
    for task, cell in zip(grid.tasks, grid.cells, strict=True):
        epochs = task.recipe.keep_epochs
        if not epochs:
            raise Refusal("Induced data is made at kept epochs. Give some, as in keep_epochs=20.")
        # The gap is under the attack that induces the data.
        attack = task.recipe.attack or task.measuring.attack
        parent_measuring = replace(task.measuring, attack=attack)
        parents.append(
            replace(
                task, checkpoints=tuple(map(epoch_checkpoint, epochs)), measuring=parent_measuring
            )
        )
        control = _control(task.recipe, settings)
        for epoch in (None, *epochs):
            role = "control" if epoch is None else "ide"
            recipe = control if epoch is None else replace(control, induced=Induced(task.id, epoch))
            levels = cell.levels | {"epoch": epoch}
            if epoch is not None:
                cells.append(
                    Cell(task.id, epoch_checkpoint(epoch), levels | {"role": "trajectory"})
                )
            if recipe.id not in others:  # trajectories may share a control
                labels = {key: task.labels[key] for key in ("dataset", "model", "seed")}
                labels |= {"role": role, "parent": task.id if recipe.induced else None}
                others[recipe.id] = Task(
                    recipe, labels | {"epoch": epoch}, ("last",), clean_measures()
                )
                cells.append(Cell(recipe.id, "last", levels | {"role": role}))
    return replace(grid, tasks=(*parents, *others.values()), cells=tuple(cells))


@cache
def clean_measures() -> MeasureConfig:
    """Only clean errors: the data is attacked already."""
    return MeasureConfig(built_in_measures("clean_errors"), NO_ATTACK)


def _control(parent: Recipe, settings: Settings) -> Recipe:
    induced = parse_group(_InducedTraining, settings, "induced")
    return replace(
        parent,
        method=parse_component("method", {"_target_": "robustgap.training.standard"}),
        attack=None,
        aug=None,
        extra_data=None,
        optimizer=replace(parent.optimizer, weight_decay=induced.weight_decay, rho=None),
        lr=induced.lr,
        milestones=induced.milestones,
        epochs=induced.epochs,
        selection=Selection("val", NO_ATTACK),
        keep_epochs=None,
    )
