"""Measure models that were trained elsewhere: checkpoint files, and RobustBench's."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustgap import devices, models
from robustgap.config.component import Component
from robustgap.config.identity import fingerprint
from robustgap.config.measuring import Measuring
from robustgap.config.recipe import Dataset
from robustgap.config.runtime import Runtime
from robustgap.data.images import Images
from robustgap.data.loading import Data, load
from robustgap.errors import Refusal
from robustgap.measures.numerics import wrong
from robustgap.measures.probe import Probe
from robustgap.measures.running import measure_missing
from robustgap.models import checkpoints, zoo
from robustgap.models.checkpoints import Normalization, State
from robustgap.store import values
from robustgap.store.files import read_json, write_json
from robustgap.store.run import Run

NONE: Normalization = (0.0,), (1.0,)
USUAL = [NONE, ((0.5,), (0.5,))]
USUAL_IN_COLOUR = [
    ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
COMPARED_IMAGES = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    checkpoint: Path | None  # a file or a folder
    robustbench: tuple[str, ...]
    init: Path | None
    model: Component
    dataset: Dataset
    measuring: Measuring
    precision: str


@dataclass(frozen=True)
class Measured:
    name: str
    weights: str  # their digest
    values: values.Values
    flags: tuple[str, ...]
    computed: int
    failure: Exception | None  # of some measure; the others are in `values`


@dataclass(frozen=True)
class _Subject:
    net: nn.Module
    architecture: Component | str
    normalization: Normalization
    stated: bool  # by the model's source, and so not the user's guess
    init: State | None = None


def measure_all(request: Request, runtime: Runtime) -> Iterator[Measured | Refusal]:
    """One result a model, as each ends. A file that is refused does not cost the others."""
    files = checkpoints.find(request.checkpoint) if request.checkpoint else {}
    if request.init and len(files) > 1:
        files = {n: file for n, file in files.items() if file.resolve() != request.init.resolve()}
    init = checkpoints.read(request.init) if request.init else None
    data = load(request.dataset, None, runtime.data_dir, devices.activate(runtime))
    loaders: dict[str, Callable[[], _Subject]] = {
        **{name: partial(_from_file, file, init, request, data) for name, file in files.items()},
        **{name: partial(_from_zoo, name, request, data, runtime) for name in request.robustbench},
    }
    for name, loader in loaders.items():
        try:
            yield _measure(name, loader(), request, data, runtime)
        except Refusal as refusal:
            yield refusal


def _from_file(path: Path, init: State | None, request: Request, data: Data) -> _Subject:
    net = models.build(request.model, data.train.shape, data.classes)
    state, stated = checkpoints.fit(checkpoints.read(path), net, path)
    net.load_state_dict(state, strict=False)  # `fit` has checked the names
    if stated and not {len(part) for part in stated} <= {1, data.train.shape[0]}:
        raise Refusal(f"The mean and std in {path} do not fit these images. Check dataset=.")
    if init is not None and request.init is not None:
        fitted = checkpoints.fit(init, net, request.init)[0]
        init = {f"model.{key}": tensor for key, tensor in fitted.items()}
    given = request.dataset.mean or NONE[0], request.dataset.std or NONE[1]
    return _Subject(net, request.model, stated or given, stated is not None, init)


def _from_zoo(name: str, request: Request, data: Data, runtime: Runtime) -> _Subject:
    norm, folder = request.measuring.attack.norm, runtime.data_dir / "robustbench"
    return _Subject(zoo.load(name, data.train.shape, data.classes, norm, folder), name, NONE, True)


def _measure(
    name: str, subject: _Subject, request: Request, data: Data, runtime: Runtime
) -> Measured:
    precision = devices.choose_precision(request.precision, subject.net, data.train.device)

    @cache
    def probe() -> Probe:
        return Probe(
            models.with_normalization(subject.net, *subject.normalization),
            data.train,
            data.test,
            request.measuring.attack,
            request.measuring.sampling,
            init=subject.init,
            batch_size=runtime.eval_batch_size,
            precision=precision,
        )

    weights = checkpoints.digest(subject.net.state_dict())
    split = replace(request.dataset, mean=None, std=None)
    # Rounded, since a file holds in float32 what a user types in decimals.
    normalization = [[round(one, 6) for one in part] for part in subject.normalization]
    key = fingerprint([subject.architecture, normalization, split, data.digest, precision])
    run = Run(runtime.out / "checkpoints" / weights / key)
    found: values.Values = {}
    computed, failure = 0, None
    with run.locked():
        if (look := read_json(run.folder / "accuracy.json")) is None:
            look = _first_look(probe(), subject, data)
            write_json(run.folder / "accuracy.json", look)
        source = "from the model's source" if subject.stated else "from dataset.mean, dataset.std"
        log.info(
            "%s: clean accuracy %.2f%% on %d test images, with %s (%s)",
            *(name, look["accuracy"], len(data.test), _text(subject.normalization), source),
        )
        if look["warning"]:
            log.warning("warning: %s", look["warning"])
        for folder, measuring in _parts(run, request.measuring, subject.init):
            try:
                computed += len(measure_missing(folder, measuring, probe))
            except (Refusal, RuntimeError) as error:
                failure = failure or error
            found |= values.load_all(folder, measuring)
    flags = dict.fromkeys(flag for value in found.values() for flag in value.flags)
    doubt = ("check_normalization",) if look["warning"] else ()
    return Measured(name, weights, found, (*doubt, *flags), computed, failure)


def _parts(run: Run, measuring: Measuring, init: State | None) -> list[tuple[Path, Measuring]]:
    """What may read the initial weights is stored apart, so that adding them redoes only that."""
    plain: dict[str, Component] = {}
    reading_init: dict[str, Component] = {}
    for name, measure in measuring.measures.items():
        reads = not measure.built_in or measure.target.endswith(".euclid_init_norm")
        (reading_init if reads else plain)[name] = measure
    label = "no-init" if init is None else f"init-{checkpoints.digest(init)}"
    return [
        (run.measures("weights"), replace(measuring, measures=plain)),
        (run.measures(label), replace(measuring, measures=reading_init)),
    ]


def _first_look(probe: Probe, subject: _Subject, data: Data) -> dict[str, Any]:
    """The clean test accuracy, and a warning if it suggests a wrong normalisation."""

    def correct(normalization: Normalization, images: Images) -> Tensor:
        net = probe.model.get_submodule("model")
        model = models.with_normalization(net, *normalization).to(probe.device)
        return probe.map(lambda x, y: 100.0 * ~wrong(model(x), y), images).double()

    warning = None
    with probe.seeded("first look"), torch.no_grad():
        accuracy = float(correct(subject.normalization, data.test).mean())
        if not subject.stated:
            few = data.test.sample(COMPARED_IMAGES, 0)
            ours, others = correct(subject.normalization, few), [*USUAL, (data.mean, data.std)]
            others += USUAL_IN_COLOUR if few.shape[0] == 3 else []
            gains = {other: correct(other, few) - ours for other in others}
            best = max(gains, key=lambda other: float(gains[other].mean()))
            gain = float(gains[best].mean())
            if len(few) > 1 and gain > max(1, 2.5 * float(gains[best].std()) / math.sqrt(len(few))):
                warning = (
                    f"with {_text(best)} the accuracy is {gain:.1f} points higher. Set "
                    "dataset.mean and dataset.std to those that the model was trained with."
                )
    if warning is None and accuracy < 125 / probe.classes:
        warning = "that is about chance. Check the normalisation, the dataset and its class order."
    return {"accuracy": accuracy, "warning": warning}


def _text(normalization: Normalization) -> str:
    if set(normalization[0]) == {0} and set(normalization[1]) == {1}:
        return "no normalisation"
    mean, std = (",".join(f"{one:.4g}" for one in part) for part in normalization)
    return f"mean [{mean}] and std [{std}]"
