"""Expand a study's grid into a plan.

Composing each cell with Hydra would take minutes, so each group option is composed once and the
cells are merged from those.
"""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from robustgap.config import Cell, Labels, MeasureConfig, Plan, Recipe, Task
from robustgap.config.analysis import ANALYSIS_KEYS, ColumnNames
from robustgap.config.component import STEP_DECAY
from robustgap.config.compose import Config, compose, resolve
from robustgap.config.conf_files import read_conf, reads_path
from robustgap.config.factors import GROUPS, RECIPE_KEYS, Level, read_factors, setting_key
from robustgap.config.labels import option_labels
from robustgap.config.parsing import parse_checkpoint, parse_measure_config
from robustgap.config.plan import folder_name
from robustgap.config.recipe_parsing import applies, parse_recipe
from robustgap.config.runtime import RUNTIME_KEYS
from robustgap.config.schema import Settings, parse
from robustgap.errors import Refusal, warn_once
from robustgap.planning.added_measures import with_audited_targets
from robustgap.planning.induced_plan import add_induced_runs

# A run's labels leave these groups out while they are at their defaults.
OPTIONAL = {"schedule": "step", "averaging": "none", "regularizer": "none"}
TRAJECTORY_KEYS = "trajectories", "trajectory_measures"
RUN_KEYS = *RECIPE_KEYS, "grid", "induced", "budget"  # these decide which runs a study has
MEASURE_KEYS = "measures", "probe", "attack_check", *TRAJECTORY_KEYS
PLAN_KEYS = *RUN_KEYS, *MEASURE_KEYS


def single_task(config: Config) -> Task:
    """The one run that a command's settings describe."""
    settings = config.settings
    recipe = parse_recipe(settings)
    _check_used(config, [recipe])
    return Task(
        recipe,
        _labels(option_labels(config.choices, settings), recipe),
        (parse_checkpoint(settings, recipe),),
        parse_measure_config(settings, recipe.selection.attack),
    )


def study_name(config: Config) -> str:
    name = config.raw["name"] or config.choices["study"]
    if name is None:
        raise Refusal("Name a study, such as study=demo. `--help` lists the studies.")
    return folder_name(name)


def expand(config: Config) -> Plan:
    name, grid = study_name(config), read_factors(config)
    factors = tuple(factor for factor in grid if factor != "seed")
    # The analysis pools several eps only if eps is a factor.
    sets_eps = any("eps" in level.settings for key in grid.keys() - {"eps"} for level in grid[key])
    varied = {key for levels in grid.values() for level in levels for key in level.settings}
    tasks: dict[str, Task] = {}
    cells: dict[tuple[str, str], Cell] = {}
    measure_configs: dict[str, MeasureConfig] = {}
    for levels, choices, settings in _combinations(config, grid):
        recipe = parse_recipe(settings)
        checkpoint = parse_checkpoint(settings, recipe)
        choices = option_labels(choices, settings, varied)
        shown = {f: choices[f] if _is_option(f, grid) else levels[f] for f in factors}
        if sets_eps:
            shown["eps"] = recipe.selection.attack.eps
        if recipe.id not in tasks:
            key = repr((settings["probe"], settings.get("measures"), recipe.selection.attack))
            if key not in measure_configs:
                measure_configs[key] = parse_measure_config(settings, recipe.selection.attack)
            labels = _labels(choices, recipe, factors) | shown
            labels.pop("early_stop", None)
            tasks[recipe.id] = Task(recipe, labels, (), measure_configs[key])
        if twin := cells.get((recipe.id, checkpoint)):
            if factor := next((key for key in shown if shown[key] != twin.levels[key]), None):
                raise Refusal(
                    f"{factor}={twin.levels[factor]} and {factor}={shown[factor]} are the same "
                    "run with these settings. Keep one of the two levels."
                )
        else:
            cells[recipe.id, checkpoint] = Cell(recipe.id, checkpoint, shown)
            task = tasks[recipe.id]
            tasks[recipe.id] = replace(task, checkpoints=(*task.checkpoints, checkpoint))
    settings = config.settings
    _check_used(config, [task.recipe for task in tasks.values()])
    check_trajectories(config, list(tasks.values()))
    paper_grid = bool(settings["paper_grid"]) and not _differs_from_paper(config, grid)
    factors += ("eps",) * sets_eps
    plan = Plan(name, factors, tuple(tasks.values()), tuple(cells.values()), paper_grid)
    plan = replace(plan, command=study_command(config))
    if settings["induced"] is not None:
        plan = add_induced_runs(plan, config)
    return with_audited_targets(plan, settings)


def study_command(config: Config) -> str | None:
    """The command for a paper: as typed, but without the settings of the site and the report."""
    others = {*RUNTIME_KEYS, *ANALYSIS_KEYS, "cluster", "dry_run", "json", "outdated"}
    arguments = [one for one in config.typed if one.root not in others]
    return (
        shlex.join(["robustgap", "audit" if config.verb == "audit" else "study", *arguments])
        if arguments
        else None
    )


def _is_option(factor: str, grid: dict[str, list[Level]]) -> bool:
    """Whether the factor's levels are the options of the group of that name."""
    return factor in GROUPS and all(one.settings == {factor: one.name} for one in grid[factor])


def _differs_from_paper(config: Config, grid: dict[str, list[Level]]) -> bool:
    """Whether the command line changes the paper's grid, beyond narrowing it or adding seeds."""
    paper = read_conf("study", "kim2023")["grid"]
    harmless = {
        *map(setting_key, grid),
        "seed",
        "precision",
        "extra_data.path",
        "measures",
        "probe.seed",
        "attack_check",
        "keep_epochs",
        *TRAJECTORY_KEYS,
    }
    changed = {
        o.key.lstrip("~")
        for o in config.overrides_of(PLAN_KEYS)
        if o.root not in ("grid", "budget")
    }
    if changed - harmless:
        return True
    return any(
        level.name not in paper.get(factor, ())
        for factor in grid.keys() - {"seed"}
        for level in grid[factor]
    )


def _check_used(config: Config, recipes: list[Recipe]) -> None:
    """Refuse a setting that no run uses, or the user would unknowingly train something else."""
    settings = config.settings
    for key in filter(config.given, ("milestones", "lr_decay")):
        if all(recipe.schedule and recipe.schedule.target != STEP_DECAY for recipe in recipes):
            raise Refusal(f"{key} is a setting of schedule=step only. Remove it.")
    for key in filter(config.given, ("steps", "step_size")):
        if not any(recipe.attack for recipe in recipes):
            warn_once(f"{key}= is ignored, because this method trains without an attack.")
    if config.given("extra_data.share") and not any(recipe.extra_data for recipe in recipes):
        raise Refusal("extra_data.share is given, but no extra data is chosen. Add extra_data=.")
    if settings["extra_data"]["path"] and not any(recipe.extra_data for recipe in recipes):
        raise Refusal("extra_data.path is given, but no extra data is chosen. Add extra_data=npz.")
    readers = [r for r in recipes if r.dataset.function or reads_path(r.dataset.name)]
    if settings["dataset"]["path"] and not readers:
        raise Refusal(
            f"dataset={recipes[0].dataset.name} does not read dataset.path. Give dataset=npz or "
            "dataset=folder for your own images, or data_dir for the folder of downloaded data."
        )


def check_trajectories(config: Config, tasks: Sequence[Task]) -> None:
    measuring = tasks[0].measuring
    given = config.settings["trajectory_measures"] if config.given("trajectory_measures") else None
    if measuring.trajectory is None:
        if given is not None:
            raise Refusal("trajectory_measures needs trajectories=true.")
        return
    if all(len(task.trajectory) < 2 for task in tasks):
        every = max(1, tasks[0].recipe.epochs // 10)
        raise Refusal(
            "trajectories=true measures the kept epochs, and this study keeps none before the "
            f"last. Add keep_epochs={every}, for example. That changes the run ids, so runs "
            "without it are trained again."
        )
    listed = parse(ColumnNames | None, given, "trajectory_measures")
    if absent := sorted(set(listed or ()).difference(measuring.measures)):
        raise Refusal(f"trajectory_measures names {absent[0]}, so add its group to measures= too.")


def _labels(choices: dict[str, Any], recipe: Recipe, factors: tuple[str, ...] = ()) -> Labels:
    if str(choices["aug"]).partition("(")[0] == "none" and recipe.aug:
        raise Refusal("aug=none would augment with these settings. Leave it out of the grid.")
    labels: Labels = {
        group: choices[group]
        for group in GROUPS
        if group != "early_stop" and (group in factors or choices[group] != OPTIONAL.get(group))
    }
    steps = recipe.attack.steps if recipe.attack else None
    return labels | {"steps": steps, "batch_size": recipe.batch_size, "seed": recipe.seed}


def _combinations(
    config: Config, grid: dict[str, list[Level]]
) -> Iterator[tuple[dict[str, Any], dict[str, Any], Settings]]:
    """Each cell's level names, group choices and resolved settings.

    A level is None in a cell that its factor does not apply to.
    """
    # A dataset brings defaults for the other groups, so it is composed first.
    base_of = cache(partial(_with_option, config, "dataset"))

    @cache
    def changes(dataset: str, group: str, option: str) -> Settings:
        base = base_of(dataset)
        other = _with_option(base, group, option).raw
        return {key: value for key, value in other.items() if base.raw.get(key) != value}

    order = sorted(grid, key=lambda factor: factor != "dataset")
    used = set()
    for combination in itertools.product(*(grid[factor] for factor in order)):
        given = {key: value for level in combination for key, value in level.settings.items()}
        dataset = given.get("dataset", config.choices["dataset"])
        raw = dict(base_of(dataset).raw)
        for group in (group for group in GROUPS[1:] if group in given):
            raw |= changes(dataset, group, given[group])
        applied = {key for key in given if key in GROUPS or applies(setting_key(key), raw)}
        for key in sorted(applied.difference(GROUPS)):
            raw = with_value(raw, setting_key(key), given[key])
        names = {}
        for factor, level in zip(order, combination, strict=True):
            is_idle = factor in level.settings and not applied & level.settings.keys()
            names[factor] = None if is_idle else level.name
            used |= {(factor, str(level.name), key) for key in applied & level.settings.keys()}
        yield names, base_of(dataset).choices | given, resolve(raw)
    for factor, levels in grid.items():
        for name, key in ((level.name, key) for level in levels for key in level.settings):
            # A study's own `steps` may be left over when its methods are narrowed to `standard`.
            if (factor, str(name), key) not in used and key not in ("steps", "step_size"):
                raise Refusal(
                    f"grid.{factor} sets {key}, which none of its runs has. Check the key."
                )


def _with_option(config: Config, group: str, option: Any) -> Config:
    if option == config.choices[group]:
        return config
    overrides = [override for override in config.overrides if override.key != group]
    return compose(config.verb, [*overrides, f"{group}='{option}'"])


def with_value(node: Any, key: str, value: Any) -> Settings:
    """A copy of `node` with one dotted key replaced."""
    first, _, rest = key.partition(".")
    return node | {first: with_value(node[first], rest, value) if rest else value}
