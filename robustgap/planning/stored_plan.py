"""`study name=NAME` and `measure run=ID`: stored recipes, with the measures of the command line."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from robustgap.config import Attack, Component, Labels, MeasureConfig, Plan, Recipe, Task, parsing
from robustgap.config.compose import Config
from robustgap.config.identity import content_digest
from robustgap.config.measure_config import CHECK_MEASURE, CURVE_MEASURE, ERRORS_MEASURE
from robustgap.config.overrides import Override
from robustgap.config.schema import absolute_path
from robustgap.config.trust import check_trusted
from robustgap.errors import Refusal
from robustgap.planning import grid
from robustgap.planning.added_measures import with_measuring
from robustgap.planning.budget import plan_study
from robustgap.store.run import Run
from robustgap.store.studies import load_plan

PATHS = ("dataset.path", "extra_data.path")
# These say where things are, or which checkpoint is meant. They do not change a stored recipe.
ALLOWED_WITH_RUN = ("early_stop", "dataset.path", "model", "model._target_")


def given_source(config: Config) -> str | None:
    """The setting that names the models: run, checkpoint, manifest or robustbench."""
    given = [key for key in ("run", "checkpoint", "manifest", "robustbench") if config.raw[key]]
    if len(given) > 1:
        raise Refusal(f"{' and '.join(given)} each name what to {config.verb}. Give one of them.")
    for key in "init", "entry", "init_entry":
        if config.raw[key] and given not in (["checkpoint"], ["manifest"]):
            raise Refusal(f"{key}= goes with checkpoint=FILE or manifest=FILE only. Remove it.")
    return given[0] if given else None


def chosen_task(config: Config, run_id: str | None) -> Task:
    """The stored run with this id, or else the run that the settings of `train` describe."""
    if not run_id:
        return grid.single_task(config)
    run, recipe, labels = named_run(config, run_id)
    has_best = (result := run.result()) is None or result.best_epoch is not None
    return stored_task(config, recipe, labels, has_best)


def named_run(config: Config, run_id: str) -> tuple[Run, Recipe, Labels]:
    """The run may have been moved aside as outdated, and not yet started again."""
    run = Run.at(parsing.parse_runtime(config.settings).out, grid.folder_name(run_id))
    source = run if run.record() else max(run.moved_aside(), key=str, default=run)
    recipe, labels = source.recipe()
    if recipe.id != run.id:
        raise Refusal(f"{source.folder / 'run.json'} holds the recipe of run {recipe.id} instead.")
    return source, recipe, labels


def stored_task(config: Config, recipe: Recipe, labels: Labels, has_best: bool) -> Task:
    settings = config.settings
    for override in config.overrides_of(grid.RECIPE_KEYS):
        if override.key not in ALLOWED_WITH_RUN or override.startswith("+"):
            raise Refusal(
                f"run=ID fixes the recipe, so {override} cannot apply. To evaluate at another "
                "eps, give probe.eps."
            )
    check_trusted(recipe.functions(trains=False).values(), config)
    if settings["dataset"]["path"]:
        recipe = replace(recipe, dataset=replace(recipe.dataset, path=settings["dataset"]["path"]))
    if recipe.induced and not config.given("measures"):
        return Task(recipe, labels, ("last",), parsing.clean_measures())
    only_last = not has_best and not config.given("early_stop")
    checkpoint = "last" if only_last else parsing.parse_checkpoint(settings, recipe)
    measuring = parsing.parse_measure_config(settings, recipe.selection.attack)
    return Task(recipe, labels, (checkpoint,), measuring)


def study_to_run(config: Config, out: Path, prefer_stored: bool = False) -> Plan:
    """A name alone, without study= or a grid, means the stored study if there is one."""
    name = grid.study_name(config)
    is_described = config.choices["study"] or config.overrides_of(["grid"])
    if prefer_stored and not config.overrides_of(grid.RUN_KEYS):
        is_described = False
    stored = None if is_described else load_plan(out, name)
    if stored and (stored.external or stored.only_audits):
        what = "models that were trained elsewhere" if stored.external else "runs to audit"
        raise Refusal(f"{name} lists {what}. Repeat its command.")
    changes = changes_to_runs(stored, config) if stored else []
    if stored and not changes:
        return updated_plan(stored, config)
    if stored and len(stored.tasks) > 1:
        raise Refusal(
            f"name={name} without study= or a grid means the stored study, so {changes[0]} cannot "
            "apply. Remove it, or repeat the study's full command with it."
        )
    return plan_study(config)


def changes_to_runs(plan: Plan, config: Config) -> list[Override]:
    """The overrides that would change which runs the study has. Naming its plug-ins does not."""
    overrides = config.overrides_of(grid.RUN_KEYS)
    stored = (part for task in plan.tasks for part in task.components)
    return [one for one in changes_to_recipes(overrides, stored) if one.key not in PATHS]


def changes_to_recipes(overrides: list[Override], stored: Iterable[Component]) -> list[Override]:
    """The overrides, without those that only name a stored plug-in, so that it is trusted."""
    targets = {part.target for part in stored}
    named = [one for one in overrides if one.key.endswith("._target_") and one.value in targets]
    same = {*named, *(f"{one.root}=custom" for one in named)}
    return [one for one in overrides if one not in same]


def updated_plan(plan: Plan, config: Config) -> Plan:
    tasks = tuple(replace(task, recipe=_with_paths(task.recipe, config)) for task in plan.tasks)
    updated = replace(plan, tasks=tasks)
    if changes := config.overrides_of(grid.MEASURE_KEYS):
        if plan.induced:
            raise Refusal(f"For a study of induced distributions, {changes[0]} needs study= too.")
        updated = with_measuring(updated, lambda stored: _measuring(stored, config))
        grid.check_trajectories(config, updated.tasks)
        if plan.command and updated != plan:
            updated = replace(updated, command=f"{plan.command} && {grid.study_command(config)}")
    updated = with_measuring(updated, _with_check)
    check_trusted((part for task in updated.tasks for part in task.components), config)
    same_attack = not config.overrides_of(["probe"])
    return replace(updated, paper_grid=plan.paper_grid and same_attack)


def _with_check(stored: MeasureConfig) -> MeasureConfig:
    """The plan of an earlier release has no attack check."""
    if stored.unchecked or ERRORS_MEASURE not in stored.measures:
        return stored
    return replace(stored, measures=stored.measures | {CHECK_MEASURE: parsing.ATTACK_CHECK})


def _measuring(stored: MeasureConfig, config: Config) -> MeasureConfig:
    """Each setting is the stored one, unless the command line gives it."""
    settings, attack = config.settings, stored.attack
    usual_step = attack.step_size == Attack.of(attack.eps, attack.steps).step_size
    probe = asdict(stored.sampling) | {"eps": attack.eps, "steps": attack.steps}
    probe |= {"step_size": None if usual_step else attack.step_size}
    probe |= {"restarts": attack.restarts or 1}
    errors = stored.measures[ERRORS_MEASURE].params
    probe |= {"attack": errors.get("attack", "pgd"), "error_examples": errors.get("examples")}
    given = {o.key.partition(".")[2] for o in config.overrides_of(["probe"])}
    probe |= {key: value for key, value in settings["probe"].items() if key in given}

    nodes = {
        name: one.as_settings()
        for name, one in stored.measures.items()
        if name not in (ERRORS_MEASURE, CHECK_MEASURE, CURVE_MEASURE)
    }
    listed = settings["measures"] or {}
    if config.given("measures"):
        nodes = {name: nodes.get(name, node) for name, node in listed.items()}
    for override in config.overrides_of(["measures"]):
        _, name, key, *_ = *override.key.lstrip("~").split("."), "", ""
        if name and listed.get(name):
            is_setting = key in listed[name] and name in nodes
            nodes[name] = nodes[name] | {key: listed[name][key]} if is_setting else listed[name]
        elif name:
            nodes.pop(name, None)
    along: dict[str, Any] = {"trajectories": stored.trajectory is not None}
    along["trajectory_measures"] = None
    along["attack_check"] = not stored.unchecked
    tracked = stored.measures.keys() - {CHECK_MEASURE, CURVE_MEASURE}
    if stored.trajectory is not None and set(stored.trajectory) != tracked:
        along["trajectory_measures"] = [name for name in stored.trajectory if name in nodes]
    along |= {key: settings[key] for key in along if config.given(key)}
    return parsing.parse_measure_config({"probe": probe, "measures": nodes, **along}, attack)


def _with_paths(recipe: Recipe, config: Config) -> Recipe:
    """A path is no part of a run's id, so the same data may now be somewhere else."""
    for key in filter(config.given, PATHS):
        group = key.partition(".")[0]
        data, path = getattr(recipe, group), absolute_path(config.raw[group]["path"])
        if data and data.digest and not (path.exists() and content_digest(path) == data.digest):
            raise Refusal(f"{key}={path} is not the data that this study was trained on.")
        if data and data.path:
            recipe = replace(recipe, **{group: replace(data, path=str(path))})
    return recipe
