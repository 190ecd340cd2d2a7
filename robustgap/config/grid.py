"""From a study's grid to its plan.

Composing each cell with Hydra would take minutes, so each group option is composed once and the
cells are merged from those.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

from robustgap.config import catalogue, checks, induced, location, reading
from robustgap.config.arguments import SWITCH, root
from robustgap.config.checks import Settings
from robustgap.config.composing import Composed, compose, resolve
from robustgap.config.measuring import Measuring
from robustgap.config.plan import Cell, Plan, Task
from robustgap.config.recipe import Labels, Recipe
from robustgap.errors import Refusal, suggest

GROUPS = ("dataset", "model", "method", "optimizer", "aug", "extra_data", "early_stop")
RECIPE_KEYS = (
    *GROUPS,
    *("batch_size", "eps", "norm", "steps", "step_size", "epochs", "lr", "milestones"),
    *("lr_decay", "seed", "precision", "select_on", "keep_epochs"),
)
PLAN_KEYS = (*RECIPE_KEYS, "grid", "measures", "probe", "induced")


def single_task(composed: Composed) -> Task:
    """The one run that a command's settings describe."""
    settings = composed.settings
    recipe = reading.recipe(settings)
    _check_paths(settings, [recipe])
    return Task(
        recipe,
        _labels(composed.choices, recipe),
        (reading.checkpoint(settings, recipe),),
        catalogue.measuring(settings, recipe.selection.attack),
    )


def study_name(composed: Composed) -> str:
    name = composed.raw["name"] or composed.choices["study"]
    if name is None:
        raise Refusal("Name a study, as in study=demo. `--help` lists them.")
    return folder_name(name)


def folder_name(name: Any) -> str:
    if not re.fullmatch(r"\w[\w .+-]*", str(name)):
        raise Refusal(f"name={name} cannot name a folder. Use letters, digits, '-' and '_'.")
    return str(name)


def expand(composed: Composed) -> Plan:
    name, grid = study_name(composed), _grid(composed)
    factors = tuple(factor for factor in grid if factor != "seed")
    tasks: dict[str, Task] = {}
    cells: dict[tuple[str, str], Cell] = {}
    measurings: dict[str, Measuring] = {}
    for levels, choices, settings in _combinations(composed, grid):
        recipe = reading.recipe(settings)
        checkpoint = reading.checkpoint(settings, recipe)
        shown = {factor: checks.parse_fraction(levels[factor]) for factor in factors}
        if recipe.attack is None:
            shown |= dict.fromkeys(shown.keys() & {"steps", "step_size"})
        if recipe.id not in tasks:
            key = repr((settings["probe"], settings.get("measures"), recipe.selection.attack))
            if key not in measurings:
                measurings[key] = catalogue.measuring(settings, recipe.selection.attack)
            labels = _labels(choices, recipe) | shown
            labels.pop("early_stop", None)
            tasks[recipe.id] = Task(recipe, labels, (), measurings[key])
        if twin := cells.get((recipe.id, checkpoint)):
            for factor in (factor for factor in shown if shown[factor] != twin.levels[factor]):
                raise Refusal(
                    f"{factor}={twin.levels[factor]} and {factor}={shown[factor]} are the same "
                    "run with these settings. Keep one of the two levels."
                )
        else:
            cells[recipe.id, checkpoint] = Cell(recipe.id, checkpoint, shown)
            task = tasks[recipe.id]
            tasks[recipe.id] = dataclasses.replace(
                task, checkpoints=(*task.checkpoints, checkpoint)
            )
    settings = composed.settings
    _check_paths(settings, [task.recipe for task in tasks.values()])
    paper_grid = bool(settings["paper_grid"]) and not _departs(composed, grid)
    plan = Plan(name, factors, tuple(tasks.values()), tuple(cells.values()), paper_grid)
    return plan if settings["induced"] is None else induced.with_experiments(plan, composed)


def _departs(composed: Composed, grid: dict[str, list[Any]]) -> bool:
    """Whether the command line does more to the paper's grid than narrow it or add seeds."""
    paper = location.built_in("study", "kim2023")["grid"]
    keys = {item.lstrip("+~").partition("=")[0] for item in composed.touches(PLAN_KEYS)}
    harmless = {*map(_key, grid), "seed", "precision", "extra_data.path", "measures", "probe.seed"}
    if any(key not in harmless and root(key) != "grid" for key in keys):
        return True
    return any(
        level not in paper.get(factor, ())
        for factor in grid.keys() - {"seed"}
        for level in grid[factor]
    )


def _check_paths(settings: Settings, recipes: list[Recipe]) -> None:
    """A path that no run reads would leave the user training on other data than they think."""
    if settings["extra_data"]["path"] and not any(recipe.extra_data for recipe in recipes):
        raise Refusal("extra_data.path is given, but no extra data is chosen. Add extra_data=npz.")
    readers = ("npz", "folder", "reduced_imagenet")
    if settings["dataset"]["path"] and not any(r.dataset.name in readers for r in recipes):
        raise Refusal(
            f"dataset={recipes[0].dataset.name} does not read dataset.path. Give dataset=npz or "
            "dataset=folder for your own images, or data_dir for where named data is kept."
        )


def _labels(choices: dict[str, Any], recipe: Recipe) -> Labels:
    if choices["aug"] == "none" and recipe.aug:
        raise Refusal("aug=none would augment with these settings. Leave it out of the grid.")
    labels: Labels = {group: choices[group] for group in GROUPS if group != "early_stop"}
    steps = recipe.attack.steps if recipe.attack else None
    return labels | {"steps": steps, "batch_size": recipe.batch_size, "seed": recipe.seed}


def _grid(composed: Composed) -> dict[str, list[Any]]:
    """Each factor's levels. A factor that the command line sets outright has that one level."""
    grid = dict(_flatten(composed.settings["grid"] or {}))
    for factor, levels in grid.items():
        if root(factor) not in RECIPE_KEYS:
            raise Refusal(f"grid.{factor} is not a factor. {suggest(factor, RECIPE_KEYS)}")
        if not levels:
            raise Refusal(f"grid.{factor} has no levels. Give some, or grid.{factor}=null.")
        if composed.given(_key(factor)):
            if composed.given(f"grid.{factor}"):
                raise Refusal(f"Both {factor} and grid.{factor} are given. Keep one of them.")
            group = composed.choices[factor] if factor in GROUPS else None
            grid[factor] = [group or _get(composed.raw, _key(factor))]
        elif factor == "early_stop":  # YAML reads a bare `on` as true
            grid[factor] = [SWITCH.get(str(level).lower(), level) for level in levels]
    return grid


def _flatten(node: Settings, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, list) else [value]


def _combinations(
    composed: Composed, grid: dict[str, list[Any]]
) -> Iterator[tuple[dict[str, Any], dict[str, Any], Settings]]:
    """Each cell's levels, group choices and resolved settings."""
    # A dataset brings defaults for the other groups, so it is composed first.
    for dataset in grid.get("dataset", [composed.choices["dataset"]]):
        base = _choosing(composed, "dataset", dataset)
        changes = {
            (group, option): _changes(base.raw, _choosing(base, group, option).raw)
            for group in grid.keys() & GROUPS
            if group != "dataset"
            for option in grid[group]
        }
        rest = {factor: levels for factor, levels in grid.items() if factor != "dataset"}
        for combination in itertools.product(*rest.values()):
            levels = {"dataset": dataset, **dict(zip(rest, combination, strict=True))}
            raw = dict(base.raw)
            for group in GROUPS:
                raw |= changes.get((group, levels.get(group)), {})
            for factor in sorted(levels.keys() - GROUPS):
                raw = _with(raw, _key(factor), levels[factor], factor)
            yield levels, base.choices | levels, resolve(raw)


def _choosing(composed: Composed, group: str, option: Any) -> Composed:
    if option == composed.choices[group]:
        return composed
    overrides = [item for item in composed.overrides if not item.startswith(f"{group}=")]
    return compose(composed.config_name, [*overrides, f"{group}='{option}'"])


def _changes(base: Settings, other: Settings) -> Settings:
    return {key: value for key, value in other.items() if base.get(key) != value}


def _key(factor: str) -> str:
    return "batch_size.size" if factor == "batch_size" else factor


def _get(node: Any, key: str) -> Any:
    for part in key.split("."):
        node = node[part]
    return node


def _with(node: Any, key: str, value: Any, factor: str) -> Settings:
    """A copy of `node` with one dotted key replaced."""
    first, _, rest = key.partition(".")
    if not isinstance(node, dict) or first not in node:
        raise Refusal(f"grid.{factor} names a setting that not every run of the study has.")
    return node | {first: _with(node[first], rest, value, factor) if rest else value}
