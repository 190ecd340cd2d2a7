"""Measuring models that were trained elsewhere: checkpoint files and RobustBench models."""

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
from robustgap.config import Component, MeasureConfig, Runtime, fingerprint
from robustgap.config.measure_sources import ExternalModels
from robustgap.data.images import Data, Images
from robustgap.data.load import load_data
from robustgap.errors import Refusal
from robustgap.measures.numerics import wrong
from robustgap.measures.probe import Probe
from robustgap.measures.runner import Measurements, run_measures
from robustgap.models import checkpoint_import, zoo
from robustgap.models.checkpoint_import import Normalization, StateDict
from robustgap.store.files import read_json, write_json
from robustgap.store.run import Run

IDENTITY: Normalization = (0.0,), (1.0,)
COMMON_NORMALIZATIONS = [IDENTITY, ((0.5,), (0.5,))]
COMMON_RGB_NORMALIZATIONS = [
    ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
COMPARED_IMAGES = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExternalResult:
    name: str
    weights_digest: str
    measured: Measurements
    suspect: bool  # whether the accuracy suggests a wrong normalisation

    def row(self, request: ExternalModels) -> dict[str, object] | None:
        """The model's row in table.csv. It is None if the errors were not computed."""
        values = self.measured.values
        if "test_error" not in values:
            return None
        flags = dict.fromkeys(flag for value in values.values() for flag in value.flags)
        return {
            "run_id": self.weights_digest,
            "checkpoint": self.name,
            "dataset": request.dataset.name,
            "eps": request.measuring.attack.eps,
            "attack": str(request.measuring.attack),
            "test_size": values["test_error"].n,
            "flags": " ".join(["check_normalization"] * self.suspect + list(flags)),
            **{name: value.value for name, value in values.items()},
        }


@dataclass(frozen=True)
class _LoadedModel:
    net: nn.Module
    architecture: Component | str
    normalization: Normalization
    from_source: bool  # whether the normalisation came with the model, and not from the user
    init: StateDict | None = None


def measure_external(
    request: ExternalModels, runtime: Runtime
) -> Iterator[ExternalResult | Refusal]:
    """Yield each model's result when it is ready. A rejected file does not stop the others."""
    files = checkpoint_import.find_checkpoints(request.checkpoint) if request.checkpoint else {}
    if request.init and len(files) > 1:
        files = {n: file for n, file in files.items() if file.resolve() != request.init.resolve()}
    init = checkpoint_import.read_state_dict(request.init) if request.init else None
    data = load_data(request.dataset, None, runtime.data_dir, devices.activate(runtime))
    loaders: dict[str, Callable[[], _LoadedModel]] = {
        **{name: partial(_from_file, file, init, request, data) for name, file in files.items()},
        **{name: partial(_from_zoo, name, request, data, runtime) for name in request.robustbench},
    }
    for name, loader in loaders.items():
        try:
            yield _measure(name, loader(), request, data, runtime)
        except Refusal as refusal:
            yield refusal


def _from_file(
    path: Path, init: StateDict | None, request: ExternalModels, data: Data
) -> _LoadedModel:
    net = models.build(request.model, data.train.shape, data.classes)
    state = checkpoint_import.read_state_dict(path)
    state, stored = checkpoint_import.match_state_dict(state, net, path)
    net.load_state_dict(state, strict=False)  # `match_state_dict` has checked the names
    if stored and not {len(part) for part in stored} <= {1, data.train.shape[0]}:
        raise Refusal(f"The mean and std in {path} do not fit the image channels. Check dataset=.")
    if init is not None and request.init is not None:
        matched = checkpoint_import.match_state_dict(init, net, request.init)[0]
        init = {f"model.{key}": tensor for key, tensor in matched.items()}
    given = request.dataset.mean or IDENTITY[0], request.dataset.std or IDENTITY[1]
    return _LoadedModel(net, request.model, stored or given, stored is not None, init)


def _from_zoo(name: str, request: ExternalModels, data: Data, runtime: Runtime) -> _LoadedModel:
    norm, folder = request.measuring.attack.norm, runtime.data_dir / "robustbench"
    net = zoo.load(name, data.train.shape, data.classes, norm, folder)
    return _LoadedModel(net, name, IDENTITY, from_source=True)


def _measure(
    name: str, loaded: _LoadedModel, request: ExternalModels, data: Data, runtime: Runtime
) -> ExternalResult:
    precision = devices.choose_precision(request.precision, loaded.net, data.train.device)

    @cache
    def probe() -> Probe:
        return Probe(
            models.with_normalization(loaded.net, *loaded.normalization),
            data.train,
            data.test,
            request.measuring.attack,
            request.measuring.sampling,
            init=loaded.init,
            batch_size=runtime.eval_batch_size,
            precision=precision,
        )

    weights = checkpoint_import.weights_digest(loaded.net.state_dict())
    split = replace(request.dataset, mean=None, std=None)
    # Round, so that float32 numbers from a file equal the same numbers typed by a user.
    normalization = [[round(number, 6) for number in part] for part in loaded.normalization]
    key = fingerprint([loaded.architecture, normalization, split, data.digest, precision])
    run = Run(runtime.out / "checkpoints" / weights / key)
    with run.locked():
        if (checked := read_json(run.folder / "accuracy.json")) is None:
            checked = _check_accuracy(probe(), loaded, data)
            write_json(run.folder / "accuracy.json", checked)
        source = "the model's source" if loaded.from_source else "dataset.mean, dataset.std"
        log.info(
            "%s: clean accuracy %.2f%% on %d test images, with %s (from %s)",
            *(name, checked["accuracy"], len(data.test), _text(loaded.normalization), source),
        )
        if checked["warning"]:
            log.warning("warning: %s", checked["warning"])
        folders = _measure_folders(run, request.measuring, loaded.init)
        measured = run_measures(request.measuring, probe, folders)
    return ExternalResult(name, weights, measured, bool(checked["warning"]))


def _measure_folders(run: Run, config: MeasureConfig, init: StateDict | None) -> dict[str, Path]:
    """Each measure's folder. A new `init` recomputes only the measures that might read it."""
    init_name = "no-init" if init is None else f"init-{checkpoint_import.weights_digest(init)}"
    folders = {}
    for name, measure in config.measures.items():
        reads_init = not measure.built_in or measure.target.endswith(".euclid_init_norm")
        folders[name] = run.measures(init_name if reads_init else "weights")
    return folders


def _check_accuracy(probe: Probe, loaded: _LoadedModel, data: Data) -> dict[str, Any]:
    """The clean test accuracy, and a warning if it suggests a wrong normalisation."""

    def correct(normalization: Normalization, images: Images) -> Tensor:
        net = probe.model.get_submodule("model")
        model = models.with_normalization(net, *normalization).to(probe.device)
        return probe.map(lambda x, y: 100.0 * ~wrong(model(x), y), images).double()

    warning = None
    with probe.seeded("first look"), torch.no_grad():
        accuracy = float(correct(loaded.normalization, data.test).mean())
        if not loaded.from_source:
            few = data.test.sample(COMPARED_IMAGES, 0)
            baseline = correct(loaded.normalization, few)
            others = [*COMMON_NORMALIZATIONS, (data.mean, data.std)]
            others += COMMON_RGB_NORMALIZATIONS if few.shape[0] == 3 else []
            gains = {other: correct(other, few) - baseline for other in others}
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
    mean, std = (",".join(f"{number:.4g}" for number in part) for part in normalization)
    return f"mean [{mean}] and std [{std}]"
