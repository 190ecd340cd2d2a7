"""Turn composed settings into the checked dataclasses that the rest of the package uses."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from robustgap.config import Attack, Component, Dataset, ExtraData, Recipe, Runtime, schema
from robustgap.config.analysis import ANALYSIS_KEYS, AnalysisSettings
from robustgap.config.conf_files import group_options, read_conf
from robustgap.config.identity import content_digest
from robustgap.config.measure_config import ERRORS, GapAttack, MeasureConfig, Sampling
from robustgap.config.recipe import USER_FILES, AugmentationConfig, OptimizerConfig, Selection
from robustgap.config.schema import ANY_CASE, Flag, PositiveInt, Settings, check_group, parse
from robustgap.errors import Refusal

MEASURE_FILES = ("errors", "kim2023", "dispersion", "autoattack")
METHODS = group_options("method")
PROBE_KEYS = (*schema.field_names(Sampling), "eps", "steps", "step_size", "restarts", "attack")
VARIANTS = {"raw_shortcut": False, "final_bn": True}  # of built-in models, with their defaults
COUNTS = ("draws", "steps", "points", "batch_size")  # the measures' settings that are integers

Norm = Annotated[Literal["linf", "l2"], ANY_CASE]
Split = Annotated[Literal["val", "test"], ANY_CASE]
Checkpoint = Annotated[Literal["best", "last"], ANY_CASE]
LossWeight = Annotated[schema.FiniteFloat, Field(ge=0)]


def parse_recipe(settings: Settings) -> Recipe:
    method = dict(settings["method"])
    method_attacks = parse(Flag, method.pop("attacks", True), "method.attacks")
    attack, aug = parse_attack(settings), schema.parse_group(AugmentationConfig, settings, "aug")
    batch_size = check_group("batch_size", settings.get("batch_size"), ["size"])["size"]
    epochs = parse(PositiveInt, settings["epochs"], "epochs")
    recipe = schema.parse_fields(
        Recipe,
        settings | {"batch_size": batch_size},
        dataset=parse_dataset(settings),
        extra_data=parse_extra_data(settings),
        aug=aug if aug.padding or aug.flip else None,
        model=parse_model(settings),
        method=_parse_method(method),
        attack=attack if method_attacks else None,
        optimizer=schema.parse_group(OptimizerConfig, settings, "optimizer"),
        selection=Selection(
            parse(Split, settings["select_on"], "select_on"),
            Attack.of(attack.eps, norm=attack.norm),
        ),
        keep_epochs=_parse_keep_epochs(settings["keep_epochs"], epochs),
        induced=None,
        revision=Recipe.revision,
    )
    if recipe.extra_data and recipe.batch_size == 1:
        raise Refusal("Extra data fills half of each batch, so it needs batch_size=2 or more.")
    if recipe.optimizer.algorithm == "adam" and recipe.optimizer.momentum is not None:
        raise Refusal("Adam has no optimizer.momentum. Remove it, or give optimizer=sgd.")
    return recipe


def parse_checkpoint(settings: Settings, recipe: Recipe) -> str:
    """The checkpoint that `early_stop` chooses."""
    node = check_group("early_stop", settings.get("early_stop"), ["checkpoint"])
    name = parse(Checkpoint, node["checkpoint"], "early_stop.checkpoint")
    if name == "best" and recipe.dataset.val_size == 0 and recipe.selection.split == "val":
        raise Refusal("Early stopping needs dataset.val_size above 0. Or give early_stop=off.")
    return name


def parse_attack(node: Settings, prefix: str = "") -> Attack:
    norm = parse(Norm, node["norm"], "norm")
    eps = parse(schema.NonNegativeFloat, node["eps"], f"{prefix}eps")
    step_size = parse(schema.PositiveFloat | None, node["step_size"], f"{prefix}step_size")
    for key, size in ("eps", eps), ("step_size", step_size or 0):
        if norm == "linf" and size >= 1:
            raise Refusal(
                f"{prefix}{key}={size:g} covers the full range of a pixel, because images are in "
                f"[0, 1]. Did you mean {prefix}{key}={size:g}/255?"
            )
    attack = Attack.of(eps, parse(PositiveInt, node["steps"], f"{prefix}steps"), step_size, norm)
    restarts = parse(PositiveInt, node.get("restarts", 1), f"{prefix}restarts")
    return replace(attack, restarts=restarts if restarts > 1 else None)


def with_gap_attack(measures: dict[str, Component], name: Any, key: str) -> dict[str, Component]:
    """The choice is a setting of the errors alone, so that it recomputes no other measure."""
    if parse(GapAttack, name, key) == "pgd":
        return measures
    return measures | {ERRORS: replace(measures[ERRORS], params={"attack": "apgd"})}


def parse_component(key: str, node: Any) -> Component:
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        raise Refusal(f"{key} needs a _target_: the dotted path of a function.")
    params = {name: schema.parse_fraction(value) for name, value in node.items()}
    target = params.pop("_target_")
    revision = parse(PositiveInt | None, params.pop("revision", None), f"{key}.revision")
    for name, value in params.items():
        if isinstance(value, float) and math.isnan(value):
            raise Refusal(f"{key}.{name}=nan cannot be used. The value should be a number.")
    return Component(target, params, revision)


def parse_model(settings: Settings) -> Component:
    model = parse_component("model", settings["model"])
    if not model.built_in:
        return model
    given = {
        key: value
        for key, value in model.params.items()
        if value is not None or key not in VARIANTS
    }
    types = {key: Flag if key in VARIANTS else PositiveInt for key in given}
    params = _check_params(replace(model, params=given), "model", types)
    # A variant's default is left out, so that stating it changes no id.
    return replace(model, params={k: v for k, v in params.items() if v is not VARIANTS.get(k)})


def parse_dataset(settings: Settings) -> Dataset:
    return _parse_data(Dataset, settings, "dataset")


def parse_extra_data(settings: Settings) -> ExtraData | None:
    return _parse_data(ExtraData, settings, "extra_data")


def parse_runtime(settings: Settings) -> Runtime:
    return schema.parse_fields(Runtime, settings)


def parse_analysis(settings: Settings) -> AnalysisSettings:
    return AnalysisSettings(**{key: settings[key] for key in ANALYSIS_KEYS})


def parse_measure_config(settings: Settings, trained_with: Attack) -> MeasureConfig:
    """The evaluation attack has the norm of `trained_with`, and by default also its eps."""
    node = check_group("probe", settings.get("probe"), PROBE_KEYS)
    listed = read_conf("measures", "errors") | (settings.get("measures") or {})
    for name in listed:
        if not re.fullmatch(r"\w[^/\\\0]{0,100}", str(name)):
            raise Refusal(f"A measure cannot be named '{name}'. Use a valid file name.")
    eps = trained_with.eps if node["eps"] is None else node["eps"]
    measures = {name: _parse_measure(f"measures.{name}", m) for name, m in listed.items() if m}
    return MeasureConfig(
        with_gap_attack(measures, node["attack"], "probe.attack"),
        parse_attack(node | {"eps": eps, "norm": trained_with.norm}, "probe."),
        schema.parse_fields(Sampling, node, "probe."),
    )


def built_in_measures(*options: str) -> dict[str, Component]:
    """The measures that these files of conf/measures/ list, by name."""
    listed = (read_conf("measures", option).items() for option in options)
    return {name: parse_component(name, node) for entries in listed for name, node in entries}


def _parse_method(node: Settings) -> Component:
    method = parse_component("method", node)
    name = method.target.rpartition(".")[2]
    if name in METHODS:
        keys = read_conf("method", name).keys() - {"_target_", "attacks"}
        _check_params(method, "method", dict.fromkeys(keys, LossWeight))
    return method


def _parse_measure(key: str, node: Any) -> Component:
    """A setting has the type of its default in conf/measures/. It is hashed as it was given."""
    measure = parse_component(key, node)
    types: Settings = {}
    for listed in built_in_measures(*MEASURE_FILES).values():
        for name, default in listed.params.items() if listed.target == measure.target else ():
            kind = {bool: Flag, str: Any, type(None): PositiveInt | None}.get(type(default))
            types[name] = PositiveInt if name in COUNTS else kind or schema.NonNegativeFloat
    _check_params(measure, key, types)
    return measure


def _check_params(part: Component, key: str, types: Settings) -> Settings:
    """Return a built-in function's checked settings, so that a mistake is found before any job."""
    if not part.built_in:
        return part.params
    given = check_group(key, part.params, types)
    return {name: parse(types[name], value, f"{key}.{name}") for name, value in given.items()}


def _parse_keep_epochs(value: Any, epochs: int) -> tuple[int, ...] | None:
    if not isinstance(value, list):
        every = parse(PositiveInt | None, value, "keep_epochs")
        return tuple(range(0, epochs + 1, every)) if every else None
    kept = sorted(parse(set[schema.NonNegativeInt], value, "keep_epochs"))
    if kept and kept[-1] > epochs:
        raise Refusal(f"keep_epochs asks for epoch {kept[-1]} of a run with epochs={epochs}.")
    return tuple(kept) or None


def _parse_data(kind: Any, settings: Settings, key: str) -> Any:
    node = check_group(key, settings.get(key), set(schema.field_names(kind)) - {"digest"})
    if kind is ExtraData and node["name"] is None:
        return None
    path, digest = None if node["path"] is None else schema.absolute_path(node["path"]), None
    if node["name"] in USER_FILES:
        if path is None:
            raise Refusal(f"{key}={node['name']} needs {key}.path=PATH.")
        if not path.exists():
            raise Refusal(f"{key}.path is {path}, which does not exist.")
        digest = content_digest(path)
    return schema.parse_fields(kind, node, f"{key}.", path=path and str(path), digest=digest)
