"""The task for `run=ID`: a stored run's recipe, with the command line's measures."""

import dataclasses

from robustgap.config import catalogue, grid, induced, reading
from robustgap.config.composing import Composed, compose
from robustgap.config.plan import Task
from robustgap.config.recipe import Labels, Recipe
from robustgap.errors import Refusal
from robustgap.store.run import Run

# They say where things are, or which checkpoint is meant, and leave the recipe as it is.
ALLOWED = ("early_stop=", "dataset.path=", "model=", "model._target_=")


def stored_task(composed: Composed) -> Task:
    settings = composed.settings
    for override in composed.touches(grid.RECIPE_KEYS):
        if not override.startswith(ALLOWED):
            raise Refusal(
                f"run=ID fixes the recipe, so {override} cannot apply. To evaluate at another "
                "eps, give probe.eps."
            )
    run = Run.at(reading.runtime(settings).out, grid.folder_name(settings["run"]))
    recipe, labels = run.recipe()
    if recipe.id != run.id:
        raise Refusal(f"{run.folder / 'run.json'} holds the recipe of run {recipe.id} instead.")
    _check_model(recipe, labels, composed)
    if settings["dataset"]["path"]:
        moved = dataclasses.replace(recipe.dataset, path=settings["dataset"]["path"])
        recipe = dataclasses.replace(recipe, dataset=moved)
    result = run.result()
    only_last = result and result.best_epoch is None and not composed.given("early_stop")
    if recipe.induced and not composed.given("measures"):
        return Task(recipe, labels, ("last",), induced.measuring())
    return Task(
        recipe,
        labels,
        ("last" if only_last else reading.checkpoint(settings, recipe),),
        catalogue.measuring(settings, recipe.selection.attack),
    )


def _check_model(recipe: Recipe, labels: Labels, composed: Composed) -> None:
    """A run folder is data: a function that it names runs only if the user's config names it."""
    target = recipe.model.target
    if target.rpartition(".")[0] == "robustgap.models" or target == _target(composed):
        return
    if not composed.touches(["model"]):
        try:
            if target == _target(compose(composed.config_name, [f"model='{labels['model']}'"])):
                return
        except OSError:  # Hydra's error for an option that it cannot find
            pass
    raise Refusal(
        f"This run's model comes from {target}, which your settings do not name. Give the "
        f"--config-dir that it was trained with, or model._target_={target} if you trust it."
    )


def _target(composed: Composed) -> str:
    return composed.raw["model"]["_target_"]
