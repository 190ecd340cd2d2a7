"""The built-in measures by name, and the `measures` and `probe` settings checked against them."""

import re
from dataclasses import fields
from typing import Any

from robustgap.config import checks
from robustgap.config.checks import Settings
from robustgap.config.component import Component
from robustgap.config.location import built_in
from robustgap.config.measuring import Measuring, Sampling
from robustgap.config.reading import attack, component
from robustgap.config.recipe import Attack
from robustgap.errors import Refusal

BUILT_IN = ("errors", "kim2023", "dispersion", "autoattack")
PROBE_KEYS = (*(field.name for field in fields(Sampling)), "eps", "steps", "step_size")


def measuring(settings: Settings, of: Attack) -> Measuring:
    """The measures to take of a model that was trained at the eps and norm of `of`."""
    node = checks.group("probe", settings.get("probe"), PROBE_KEYS)
    listed = built_in("measures", "errors") | (settings.get("measures") or {})
    for name in listed:
        if not re.fullmatch(r"\w[^/\\\0]{0,100}", str(name)):
            raise Refusal(f"A measure cannot be named '{name}': its name must suit a file.")
    eps = of.eps if node["eps"] is None else node["eps"]
    return Measuring(
        {name: _measure(f"measures.{name}", item) for name, item in listed.items() if item},
        attack(node | {"eps": eps, "norm": of.norm}, "probe."),
        Sampling(
            checks.whole("probe.examples", node["examples"]),
            checks.whole("probe.few_examples", node["few_examples"]),
            checks.whole("probe.seed", node["seed"], least=0),
        ),
    )


def named(*options: str) -> dict[str, Component]:
    """The measures of these files in conf/measures/, by name."""
    listed = (built_in("measures", option).items() for option in options)
    return {name: component(name, node) for entries in listed for name, node in entries}


def _measure(key: str, node: Any) -> Component:
    """A built-in's settings are held against its YAML entries, so a slip shows before training."""
    measure = component(key, node)
    if measure.built_in:
        usual: Settings = {}
        for known in named(*BUILT_IN).values():
            usual |= known.params if known.target == measure.target else {}
        for name, value in checks.group(key, measure.params, usual).items():
            if name in ("draws", "steps", "points", "batch_size"):
                checks.whole(f"{key}.{name}", value)
            elif name == "examples":
                checks.optional_whole(f"{key}.{name}", value)
            elif isinstance(usual[name], bool):
                checks.flag(f"{key}.{name}", value)
            elif isinstance(usual[name], int | float):
                checks.number(f"{key}.{name}", value)
    return measure
