"""Chooses what to try, and tries it in another process. Built-in parts need none, and no torch.

That process keeps a plug-in's global variables and random draws away from the real run.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from robustgap.config import Component, Dataset, ExtraData, Runtime, Task
from robustgap.config.parsing import rough_weights
from robustgap.data.load import missing_data, needs_converting
from robustgap.data.warning_signs import BINARY, recipe_warnings
from robustgap.errors import Refusal, one_line, warn_once
from robustgap.formatting import join_words
from robustgap.scheduling.child import Child
from robustgap.store.run import RunStatus

PATIENCE = 120  # seconds for the plug-ins of one task
SKIP = "Nothing was started. To start without these checks, add trial=false."

_passed: set[str] = set()  # `train -m` checks each of its runs twice


class Case(NamedTuple):
    """A task, and those of its plug-ins that no earlier case has tried, by their group."""

    task: Task
    plugins: dict[str, Component]

    def __str__(self) -> str:
        return join_words(dict.fromkeys(plugin.target for plugin in self.plugins.values()))


def run_trial(
    tasks: Sequence[Task],
    statuses: Sequence[RunStatus],
    runtime: Runtime,
    here: bool,
    dry: bool = False,
) -> None:
    """Refuse what breaks a rule, and warn of what may. `here` is false if other machines train."""
    stages = {s.id: s.stage for s in statuses if s.state not in ("queued", "running")}
    waiting = [t for t in tasks if runtime.trial and stages.get(t.id) and not t.external]
    untrained = {task.id for task in waiting if stages[task.id] == "train"}
    # Measuring a trained run needs a trial only for a plug-in measure.
    waiting = [task for task in waiting if task.id in untrained or _plugins(task, trains=False)]
    at_hand = cache(partial(_check_data, runtime.data_dir, dry))

    def has_data(task: Task) -> bool:
        recipe, trains = task.recipe, task.id in untrained
        attacks = bool(recipe.attack and recipe.attack.eps >= 0.5 / 255)
        return at_hand(recipe.dataset, recipe.extra_data if trains else None, trains, attacks)

    if cases := choose_cases(list(filter(has_data, waiting)), untrained):
        problems = dict.fromkeys(_try_elsewhere(cases, runtime, here))
        if problems:
            raise Refusal("\n".join([*problems, SKIP]))
        _passed.update(_key(c.task, *item) for c in cases for item in c.plugins.items())


def _check_data(
    folder: Path, dry: bool, dataset: Dataset, extra: ExtraData | None, trains: bool, attacks: bool
) -> bool:
    """Warn of signs of a mistake in the data, and return whether it is at hand."""
    if missing_data(dataset, extra, folder):
        return False
    if dry and any(needs_converting(data, folder) for data in (dataset, extra)):
        warn_once("A dry run checks large data and its plug-ins only after `robustgap prepare`.")
        return False
    try:
        messages = recipe_warnings(dataset, extra, folder) if trains else {}
    except OSError as error:  # only the nodes may be able to write to data_dir
        warn_once(f"The data cannot be checked here ({one_line(error)}).")
        return False
    except Exception:
        if dataset.function:  # its trial tells a fault from what only the nodes have
            return True
        raise
    for message in messages:
        if attacks and message == BINARY.format("training"):
            raise Refusal(f"{message}\n{SKIP}")
        warn_once(message)
    return True


def choose_cases(tasks: Sequence[Task], untrained: set[str]) -> list[Case]:
    """Each plug-in once, with the smallest model. Of a swept number, its two ends are tried."""
    tasks = sorted(tasks, key=lambda task: _size(task.recipe.model))
    keys = [
        {_key(task, *item): item for item in _plugins(task, task.id in untrained).items()}
        for task in tasks
    ]
    sweeps: dict[str, dict[str, list[float]]] = {}
    for task, own in zip(tasks, keys, strict=True):
        for key, (group, plugin) in own.items():
            numbers = {k: v for k, v in plugin.params.items() if type(v) in (int, float)}
            others = {k: v for k, v in plugin.params.items() if k not in numbers}
            family = _key(task, group, Component(plugin.target, others))
            sweeps.setdefault(family, {})[key] = list(numbers.values())
    wanted = {end(sweep, key=sweep.__getitem__) for sweep in sweeps.values() for end in (min, max)}
    wanted -= _passed
    cases = []
    for task, own in zip(tasks, keys, strict=True):
        if plugins := dict(item for key, item in own.items() if key in wanted):
            cases.append(Case(task, plugins))
            wanted -= own.keys()
    return cases


def _plugins(task: Task, trains: bool) -> dict[str, Component]:
    named = task.recipe.functions() if trains else {}
    named |= {f"measures.{name}": measure for name, measure in task.measuring.measures.items()}
    return {group: plugin for group, plugin in named.items() if not plugin.built_in}


def _key(task: Task, group: str, plugin: Component) -> str:
    """A plug-in with its settings, and what else decides which rules it must keep."""
    optimizer, dataset = task.recipe.optimizer, task.recipe.dataset
    calls_loss = bool(optimizer.rho), optimizer.function and optimizer.function.target
    context = {
        "method": calls_loss,
        "regularizer": calls_loss,
        "model": (dataset.name, dataset.path),
    }
    return repr((group, task.labels.get(group), plugin.identity(), context.get(group)))


def _size(model: Component) -> float:
    return rough_weights(model) if model.is_own_architecture else float("inf")


def _try_elsewhere(cases: list[Case], runtime: Runtime, here: bool) -> Iterator[str]:
    """Print each warning, and yield each broken rule."""
    with closing(Child(_serve, cases, runtime, here)) as child:
        for case in cases:
            deadline = time.monotonic() + PATIENCE
            if (answer := child.receive(deadline)) is None:
                is_slow = time.monotonic() >= deadline
                why = f"took over {PATIENCE} seconds" if is_slow else "ended its process"
                warn_once(f"The trial stops early, because {case} {why}.")
                return
            notes, problems = answer
            for note in notes:
                warn_once(note)
            yield from problems


def _serve(pipe: Connection, cases: list[Case], runtime: Runtime, here: bool) -> None:
    os.environ["PYTHONBREAKPOINT"] = "0"
    for stream in 1, 2:  # the real run prints the same
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    from robustgap.planning.trial.attempts import try_plugins  # imports torch

    for task, plugins in cases:
        pipe.send(try_plugins(task, plugins, runtime, here))
