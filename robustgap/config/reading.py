"""From composed settings, as plain data, to validated dataclasses."""

import dataclasses
import math
import re
from typing import Any

from robustgap.config import checks
from robustgap.config.analysis import AnalysisSettings
from robustgap.config.checks import Settings
from robustgap.config.component import Component
from robustgap.config.identity import content_digest
from robustgap.config.location import CONF, built_in
from robustgap.config.recipe import (
    Attack,
    Augmentation,
    Dataset,
    ExtraData,
    Optimizer,
    Recipe,
    Selection,
)
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal


def recipe(settings: Settings) -> Recipe:
    method = dict(settings["method"])
    attacks = checks.flag("method.attacks", method.pop("attacks", True))
    training_attack = attack(settings)
    epochs = checks.whole("epochs", settings["epochs"])
    batch_size = checks.whole(
        "batch_size", checks.group("batch_size", settings.get("batch_size"), ["size"])["size"]
    )
    extra = extra_data(settings)
    if extra and batch_size == 1:
        raise Refusal("Extra data fills half of each batch, so it needs batch_size=2 or more.")
    return Recipe(
        dataset=dataset(settings),
        extra_data=extra,
        aug=_augmentation(settings),
        model=model(settings),
        method=_method(method),
        attack=training_attack if attacks else None,
        optimizer=_optimizer(settings),
        lr=checks.number("lr", settings["lr"]),
        milestones=milestones("milestones", settings["milestones"]),
        lr_decay=checks.number("lr_decay", settings["lr_decay"], positive=True),
        epochs=epochs,
        batch_size=batch_size,
        selection=Selection(
            checks.choice("select_on", settings["select_on"], ("val", "test")),
            Attack.of(training_attack.eps, norm=training_attack.norm),
        ),
        precision=checks.choice("precision", settings["precision"], ("auto", "fp32", "bf16")),
        seed=checks.whole("seed", settings["seed"], least=0),
        keep_epochs=_keep_epochs(settings["keep_epochs"], epochs),
    )


def checkpoint(settings: Settings, of: Recipe) -> str:
    """The checkpoint that `early_stop` picks."""
    name = checks.group("early_stop", settings.get("early_stop"), ["checkpoint"])["checkpoint"]
    name = checks.choice("early_stop.checkpoint", name, ("best", "last"))
    if name == "best" and of.dataset.val_size == 0 and of.selection.split == "val":
        raise Refusal("dataset.val_size=0 leaves nothing to stop early on. Give early_stop=off.")
    return name


def attack(node: Settings, prefix: str = "") -> Attack:
    norm = checks.choice("norm", node["norm"], ("linf", "l2"))
    eps = checks.number(f"{prefix}eps", node["eps"])
    step_size = node["step_size"]
    if step_size is not None:
        step_size = checks.number(f"{prefix}step_size", step_size, positive=True)
    for key, size in ("eps", eps), ("step_size", step_size or 0):
        if norm == "linf" and size >= 1:
            raise Refusal(
                f"{prefix}{key}={size:g} spans every pixel's whole range, since images are in "
                f"[0, 1]. Did you mean {prefix}{key}={size:g}/255?"
            )
    return Attack.of(eps, checks.whole(f"{prefix}steps", node["steps"]), step_size, norm)


def milestones(key: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, list):
        raise Refusal(f"{key} must be a list of fractions of the epochs, such as [0.5,0.75].")
    return tuple(sorted(checks.number(key, share, below=1) for share in value))


def model(settings: Settings) -> Component:
    result = component("model", settings["model"])
    if result.built_in:
        sizes = {key: checks.whole(f"model.{key}", n) for key, n in result.params.items()}
        return dataclasses.replace(result, params=sizes)
    return result


def component(key: str, node: Any) -> Component:
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        raise Refusal(f"{key} needs a _target_: the dotted path of a function.")
    params = {name: checks.parse_fraction(value) for name, value in node.items()}
    target = params.pop("_target_")
    revision = checks.optional_whole(f"{key}.revision", params.pop("revision", None))
    result = Component(target, params, revision)
    for name, value in params.items():
        if isinstance(value, float) and math.isnan(value):
            raise Refusal(f"{key}.{name}=nan cannot be used: give a number.")
    return result


def dataset(settings: Settings) -> Dataset:
    node = checks.group("dataset", settings.get("dataset"), _fields(Dataset) - {"digest"})
    return Dataset(
        node["name"],
        *_source("dataset", node),
        train_size=checks.optional_whole("dataset.train_size", node["train_size"]),
        val_size=checks.optional_whole("dataset.val_size", node["val_size"], least=0),
        test_size=checks.optional_whole("dataset.test_size", node["test_size"]),
        limit=checks.optional_whole("dataset.limit", node["limit"]),
        split_seed=checks.whole("dataset.split_seed", node["split_seed"], least=0),
        mean=_channels("dataset.mean", node["mean"], positive=False),
        std=_channels("dataset.std", node["std"], positive=True),
    )


def extra_data(settings: Settings) -> ExtraData | None:
    node = checks.group("extra_data", settings.get("extra_data"), _fields(ExtraData) - {"digest"})
    if node["name"] is None:
        return None
    size = checks.optional_whole("extra_data.size", node["size"])
    return ExtraData(node["name"], *_source("extra_data", node), size)


def runtime(settings: Settings) -> Runtime:
    device = str(settings["device"]).lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise Refusal(f"device={device} is not known. Choose from: auto, cpu, cuda, cuda:N.")
    return Runtime(
        out=checks.path(settings["out"]),
        data_dir=checks.path(settings["data_dir"]),
        device=device,
        threads=checks.optional_whole("threads", settings["threads"]),
        compile=_compile(settings["compile"]),
        eval_batch_size=checks.whole("eval_batch_size", settings["eval_batch_size"]),
        history_every=checks.whole("history_every", settings["history_every"]),
        history_size=checks.whole("history_size", settings["history_size"]),
        tensorboard=checks.flag("tensorboard", settings["tensorboard"]),
        import_paths=tuple(settings["import_paths"]),
        checkpoint_every=checks.whole("checkpoint_every", settings["checkpoint_every"]),
    )


def _compile(value: Any) -> bool | str:
    word = checks.choice("compile", value, ("auto", "false", "graph", "true"))
    return word == "true" if word in ("true", "false") else word


def analysis(settings: Settings) -> AnalysisSettings:
    values: Settings = {name: settings[name] for name in _fields(AnalysisSettings)}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return AnalysisSettings(**values)


def _method(node: Settings) -> Component:
    """A built-in's settings are held against its YAML file, so a slip shows before any job."""
    method = component("method", node)
    name = method.target.rpartition(".")[2]
    if method.built_in and (CONF / "method" / f"{name}.yaml").exists():
        usual = built_in("method", name).keys() - {"_target_", "attacks"}
        for key, value in checks.group("method", method.params, usual).items():
            checks.number(f"method.{key}", value)
    return method


def _optimizer(settings: Settings) -> Optimizer:
    node = checks.group("optimizer", settings.get("optimizer"), _fields(Optimizer))
    algorithm = checks.choice("optimizer.algorithm", node.get("algorithm"), ("sgd", "adam"))
    momentum, rho = node.get("momentum"), node.get("rho")
    if algorithm == "adam" and momentum is not None:
        raise Refusal("Adam takes no optimizer.momentum. Remove it, or give optimizer=sgd.")
    return Optimizer(
        algorithm,
        None if momentum is None else checks.number("optimizer.momentum", momentum, below=1),
        checks.number("optimizer.weight_decay", node.get("weight_decay")),
        None if rho is None else checks.number("optimizer.rho", rho),
    )


def _augmentation(settings: Settings) -> Augmentation | None:
    node = checks.group("aug", settings.get("aug"), _fields(Augmentation))
    padding = checks.whole("aug.padding", node.get("padding"), least=0)
    flip = checks.flag("aug.flip", node.get("flip"))
    return Augmentation(padding, flip) if padding or flip else None


def _keep_epochs(value: Any, epochs: int) -> tuple[int, ...] | None:
    if not isinstance(value, list):
        every = checks.optional_whole("keep_epochs", value)
        return tuple(range(0, epochs + 1, every)) if every else None
    kept = sorted({checks.whole("keep_epochs", epoch, least=0) for epoch in value})
    if kept and kept[-1] > epochs:
        raise Refusal(f"keep_epochs asks for epoch {kept[-1]} of a run with epochs={epochs}.")
    return tuple(kept) or None


def _source(key: str, node: Settings) -> tuple[str | None, str | None]:
    """The path and, for a user's own data, the digest that stands for it in the id."""
    path = None if node["path"] is None else checks.path(node["path"])
    if node["name"] not in ("npz", "folder"):
        return str(path) if path else None, None
    if path is None:
        raise Refusal(f"{key}={node['name']} needs {key}.path=PATH.")
    if not path.exists():
        raise Refusal(f"{key}.path names {path}, which does not exist.")
    return str(path), content_digest(path)


def _channels(key: str, value: Any, positive: bool) -> tuple[float, ...] | None:
    if value is None:
        return None
    values = value if isinstance(value, list) else [value]
    if any(checks.number(key, item, positive=positive) > 1 for item in values):
        raise Refusal(f"{key}={value} does not suit images in [0, 1]. Divide it by 255.")
    return tuple(checks.number(key, item) for item in values)


def _fields(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}
