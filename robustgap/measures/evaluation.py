"""`robustgap.evaluate`: the measures of any classifier, with no Hydra and no run folder."""

import logging
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from robustgap.config import catalogue, checks, reading
from robustgap.config.component import Component
from robustgap.config.measuring import ERRORS, Sampling
from robustgap.errors import Refusal, one_line, suggest
from robustgap.measures import autoattack, error_rates
from robustgap.measures.inputs import as_images
from robustgap.measures.probe import Probe
from robustgap.measures.running import compute
from robustgap.store.values import Value, Values

COLUMNS = {ERRORS: error_rates.COLUMNS, "gap_autoattack": autoattack.COLUMNS}

log = logging.getLogger(__name__)


class Evaluation(dict[str, float]):
    """Floats by name. `reasons` explains each NaN; `records` has standard errors and flags."""

    def __init__(self, records: Values) -> None:
        super().__init__({name: record.value for name, record in records.items()})
        self.records = records
        self.reasons = {name: record.reason for name, record in records.items() if record.reason}


def evaluate(
    model: nn.Module,
    train: Any,
    test: Any,
    eps: float = 8 / 255,
    measures: Iterable[str] | None = None,
    init: Mapping[str, Tensor] | None = None,
    seed: int = 0,
    *,
    norm: str = "linf",
    steps: int = 10,
    step_size: float | None = None,
    examples: int = Sampling.examples,
    few_examples: int = Sampling.few_examples,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    batch_size: int = 256,
    device: str | torch.device | None = None,
    precision: str = "fp32",
) -> Evaluation:
    """The errors, the robust generalization gap and the measures of `model`.

    `model` takes NCHW floats in [0, 1] and is left as it was. `train` and `test` are each a
    pair `(images, labels)`, a torch dataset or a loader, without augmentation. `measures` lists
    names (default: the 27 of Kim et al.), and `settings` changes their parameters, as in
    `{"local_dispersion": {"sigma": 0.005}}`. `init` is the state dict from before training.
    The work runs on `device`, by default the model's. `precision="bf16"` lets attacks find
    their directions in bfloat16.
    """
    if not isinstance(model, nn.Module):
        raise Refusal(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if init is not None and not isinstance(init, Mapping):
        raise Refusal(f"init must be a state dict, not a {type(init).__name__}.")
    chosen = _choose(measures, settings or {})
    attack = reading.attack({"eps": eps, "steps": steps, "step_size": step_size, "norm": norm})
    sampling = Sampling(
        checks.whole("examples", examples),
        checks.whole("few_examples", few_examples),
        checks.whole("seed", seed, least=0),
    )
    batch_size = checks.whole("batch_size", batch_size)
    precision = checks.choice("precision", precision, ("fp32", "bf16"))
    if device is None:
        device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    with torch.inference_mode(False):
        splits = as_images(train, "train", device), as_images(test, "test", device)
    if splits[0].shape != splits[1].shape:
        raise Refusal(f"train has {splits[0].shape} images and test {splits[1].shape}. Match them.")
    probe = Probe(
        model, *splits, attack, sampling, init=init, batch_size=batch_size, precision=precision
    )
    records: Values = {}
    for name, result in compute(probe, chosen):
        if isinstance(result, Exception):
            log.warning("%s failed: %s", name, one_line(result))
            result = dict.fromkeys(COLUMNS.get(name, [name]), Value.absent(one_line(result)))
        records.update(result)
    return Evaluation(records)


def _choose(
    names: Iterable[str] | None, settings: Mapping[str, Mapping[str, Any]]
) -> dict[str, Component]:
    known = catalogue.named(*catalogue.BUILT_IN)
    if names is None:
        names = catalogue.named("kim2023")
    chosen = {}
    for name in [ERRORS, *([names] if isinstance(names, str) else names)]:
        if name in error_rates.COLUMNS:
            continue
        if name not in known:
            raise Refusal(f"There is no measure '{name}'. {suggest(str(name), known)}")
        measure = known[name]
        chosen[name] = Component(measure.target, {**measure.params, **settings.get(name, {})})
        chosen[name].load(supplied=["probe"])  # refuses an unknown setting before any work
    for name in settings.keys() - chosen.keys():
        raise Refusal(f"settings names '{name}', which is not among the measures. Add it there.")
    return chosen
