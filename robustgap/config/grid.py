"""Expand a study's grid into a plan.

Composing each cell with Hydra would take minutes, so each group option is composed once and the
cells are merged from those.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from robustgap.config import Cell, Labels, MeasureConfig, Plan, Recipe, Task
from robustgap.config.compose import Config, compose, resolve
from robustgap.config.conf_files import read_conf, reads_path
from robustgap.config.induced_plan import add_induced_runs
from robustgap.config.overrides import SWITCH
from robustgap.config.parsing import parse_checkpoint, parse_measure_config, parse_recipe
from robustgap.config.schema import Settings, parse_fraction
from robustgap.errors import Refusal, suggest

GROUPS = ("dataset", "model", "method", "optimizer", "aug", "extra_data", "early_stop")
RECIPE_KEYS = (
    *GROUPS,
    *("batch_size", "eps", "norm", "steps", "step_size", "epochs", "lr", "milestones"),
    *("lr_decay", "seed", "precision", "select_on", "keep_epochs"),
)
PLAN_KEYS = (*RECIPE_KEYS, "grid", "measures", "probe", "induced")


def single_task(config: Config) -> Task:
    """The one run that a command's settings describe."""
    settings = config.settings
    recipe = parse_recipe(settings)
    _check_paths(settings, [recipe])
    return Task(
        recipe,
        _labels(config.choices, recipe),
        (parse_checkpoint(settings, recipe),),
        parse_measure_config(settings, recipe.selection.attack),
    )


def study_name(config: Config) -> str:
    name = config.raw["name"] or config.choices["study"]
    if name is None:
        raise Refusal("Name a study, such as study=demo. `--help` lists the studies.")
    return folder_name(name)


def folder_name(name: Any) -> str:
    if not re.fullmatch(r"\w[\w .+-]*", str(name)):
        raise Refusal(f"name={name} cannot name a folder. Use letters, digits, '-' and '_'.")
    return str(name)


def expand(config: Config) -> Plan:
    name, grid = study_name(config), _grid(config)
    factors = tuple(factor for factor in grid if factor != "seed")
    tasks: dict[str, Task] = {}
    cells: dict[tuple[str, str], Cell] = {}
    measurings: dict[str, MeasureConfig] = {}
    for levels, choices, settings in _combinations(config, grid):
        recipe = parse_recipe(settings)
        checkpoint = parse_checkpoint(settings, recipe)
        shown = {factor: parse_fraction(levels[factor]) for factor in factors}
        if recipe.attack is None:
            shown |= dict.fromkeys(shown.keys() & {"steps", "step_size"})
        if recipe.id not in tasks:
            key = repr((settings["probe"], settings.get("measures"), recipe.selection.attack))
            if key not in measurings:
                measurings[key] = parse_measure_config(settings, recipe.selection.attack)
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
            tasks[recipe.id] = replace(task, checkpoints=(*task.checkpoints, checkpoint))
    settings = config.settings
    _check_paths(settings, [task.recipe for task in tasks.values()])
    paper_grid = bool(settings["paper_grid"]) and not _differs_from_paper(config, grid)
    plan = Plan(name, factors, tuple(tasks.values()), tuple(cells.values()), paper_grid)
    return plan if settings["induced"] is None else add_induced_runs(plan, config)


def _differs_from_paper(config: Config, grid: dict[str, list[Any]]) -> bool:
    """Whether the command line changes the paper's grid, beyond narrowing it or adding seeds."""
    paper = read_conf("study", "kim2023")["grid"]
    harmless = {*map(_key, grid), "seed", "precision", "extra_data.path", "measures", "probe.seed"}
    changed = {o.key.lstrip("~") for o in config.overrides_of(PLAN_KEYS) if o.root != "grid"}
    if changed - harmless:
        return True
    return any(
        level not in paper.get(factor, ())
        for factor in grid.keys() - {"seed"}
        for level in grid[factor]
    )


def _check_paths(settings: Settings, recipes: list[Recipe]) -> None:
    """Refuse a path that no run reads, or the user would unknowingly train on other data."""
    if settings["extra_data"]["path"] and not any(recipe.extra_data for recipe in recipes):
        raise Refusal("extra_data.path is given, but no extra data is chosen. Add extra_data=npz.")
    if settings["dataset"]["path"] and not any(reads_path(r.dataset.name) for r in recipes):
        raise Refusal(
            f"dataset={recipes[0].dataset.name} does not read dataset.path. Give dataset=npz or "
            "dataset=folder for your own images, or data_dir for the folder of downloaded data."
        )


def _labels(choices: dict[str, Any], recipe: Recipe) -> Labels:
    if choices["aug"] == "none" and recipe.aug:
        raise Refusal("aug=none would augment with these settings. Leave it out of the grid.")
    labels: Labels = {group: choices[group] for group in GROUPS if group != "early_stop"}
    steps = recipe.attack.steps if recipe.attack else None
    return labels | {"steps": steps, "batch_size": recipe.batch_size, "seed": recipe.seed}


def _grid(config: Config) -> dict[str, list[Any]]:
    """Each factor's levels. An override such as `steps=1` fixes that factor at one level."""
    grid = dict(_flatten(config.settings["grid"] or {}))
    for factor, levels in grid.items():
        if factor.partition(".")[0] not in RECIPE_KEYS:
            raise Refusal(f"grid.{factor} is not a factor. {suggest(factor, RECIPE_KEYS)}")
        if not levels:
            raise Refusal(f"grid.{factor} has no levels. Give some, or grid.{factor}=null.")
        if config.given(_key(factor)):
            if config.given(f"grid.{factor}"):
                raise Refusal(f"Both {factor} and grid.{factor} are given. Keep one of them.")
            group = config.choices[factor] if factor in GROUPS else None
            grid[factor] = [group or _get(config.raw, _key(factor))]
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
    config: Config, grid: dict[str, list[Any]]
) -> Iterator[tuple[dict[str, Any], dict[str, Any], Settings]]:
    """Each cell's levels, group choices and resolved settings."""
    # A dataset brings defaults for the other groups, so it is composed first.
    for dataset in grid.get("dataset", [config.choices["dataset"]]):
        base = _with_option(config, "dataset", dataset)
        changes = {
            (group, option): _changes(base.raw, _with_option(base, group, option).raw)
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
                raw = _with_value(raw, _key(factor), levels[factor], factor)
            yield levels, base.choices | levels, resolve(raw)


def _with_option(config: Config, group: str, option: Any) -> Config:
    if option == config.choices[group]:
        return config
    overrides = [override for override in config.overrides if override.key != group]
    return compose(config.verb, [*overrides, f"{group}='{option}'"])


def _changes(base: Settings, other: Settings) -> Settings:
    return {key: value for key, value in other.items() if base.get(key) != value}


def _key(factor: str) -> str:
    return "batch_size.size" if factor == "batch_size" else factor


def _get(node: Any, key: str) -> Any:
    for part in key.split("."):
        node = node[part]
    return node


def _with_value(node: Any, key: str, value: Any, factor: str) -> Settings:
    """A copy of `node` with one dotted key replaced."""
    first, _, rest = key.partition(".")
    if not isinstance(node, dict) or first not in node:
        raise Refusal(f"grid.{factor} names a setting that not every run of the study has.")
    return node | {first: _with_value(node[first], rest, value, factor) if rest else value}
