"""`robustgap.evaluate`: the measures of any classifier, without Hydra or a run folder."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from robustgap.config import ERRORS, Component, MeasureConfig, Sampling
from robustgap.config.parsing import MEASURE_FILES, built_in_measures, parse_attack
from robustgap.config.schema import ANY_CASE, PositiveInt, parse, parse_fields
from robustgap.data.images import Images
from robustgap.data.validation import canonical_labels, canonical_stream
from robustgap.errors import Refusal, one_line, suggest
from robustgap.measures import error_rates
from robustgap.measures.probe import Probe
from robustgap.measures.runner import run_measures
from robustgap.store.values import Value, Values

MEASURE_COLUMNS = {ERRORS: error_rates.COLUMNS, "gap_autoattack": error_rates.AUTOATTACK_COLUMNS}

log = logging.getLogger(__name__)


class Evaluation(dict[str, float]):
    """The values by name. `reasons` explains each NaN. `records` has standard errors and flags."""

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
    """Compute the errors, the robust generalization gap and the measures of `model`.

    `model` takes NCHW floats in [0, 1] and is not changed. `train` and `test` are each a pair
    `(images, labels)`, a torch dataset or a loader, without augmentation. `measures` is a list of
    names (default: the 27 of Kim et al.), and `settings` changes their parameters, as in
    `{"local_dispersion": {"sigma": 0.005}}`. `init` is the state dict from before training.
    `device` defaults to the model's device. With `precision="bf16"`, the attacks compute their
    step directions in bfloat16.
    """
    if not isinstance(model, nn.Module):
        raise Refusal(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if init is not None and not isinstance(init, Mapping):
        raise Refusal(f"init must be a state dict, not a {type(init).__name__}.")
    chosen = _choose_measures(measures, settings or {})
    attack = parse_attack({"eps": eps, "steps": steps, "step_size": step_size, "norm": norm})
    sampling_settings = {"examples": examples, "few_examples": few_examples, "seed": seed}
    sampling = parse_fields(Sampling, sampling_settings)
    batch_size = parse(PositiveInt, batch_size, "batch_size")
    precision = parse(Annotated[Literal["fp32", "bf16"], ANY_CASE], precision, "precision")
    if device is None:
        device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    with torch.inference_mode(False):
        train, test = as_images(train, "train", device), as_images(test, "test", device)
    if train.shape != test.shape:
        raise Refusal(f"train has {train.shape} images, but test has {test.shape}. Resize them.")
    probe = Probe(
        model, train, test, attack, sampling, init=init, batch_size=batch_size, precision=precision
    )
    measured = run_measures(MeasureConfig(chosen, attack, sampling), lambda: probe)
    records: Values = {}
    for name, result in measured.results.items():
        if isinstance(result, Exception):
            reason = one_line(result)
            log.warning("%s failed: %s", name, reason)
            result = dict.fromkeys(MEASURE_COLUMNS.get(name, [name]), Value.absent(reason))
        records.update(result)
    return Evaluation(records)


def _choose_measures(
    names: Iterable[str] | None, settings: Mapping[str, Mapping[str, Any]]
) -> dict[str, Component]:
    available = built_in_measures(*MEASURE_FILES)
    if names is None:
        names = built_in_measures("kim2023")
    chosen = {}
    for name in [ERRORS, *([names] if isinstance(names, str) else names)]:
        if name in error_rates.COLUMNS:
            continue
        if name not in available:
            raise Refusal(f"There is no measure '{name}'. {suggest(str(name), available)}")
        measure = available[name]
        chosen[name] = Component(measure.target, {**measure.params, **settings.get(name, {})})
        chosen[name].load(supplied=["probe"])  # refuses an unknown setting before any work
    for name in settings.keys() - chosen.keys():
        raise Refusal(f"settings names '{name}', which is not in measures. Add it to measures.")
    return chosen


def as_images(source: Any, name: str, device: str | torch.device) -> Images:
    if isinstance(source, Images):
        return source
    with torch.random.fork_rng([]):  # a loader would change the caller's random state
        torch.default_generator.manual_seed(0)
        batches = [_arrays(batch, name) for batch in _batches(source, name)]
    if not batches:
        raise Refusal(f"{name} holds no images.")
    if len({x.shape[1:] for x, _ in batches}) > 1:
        raise Refusal(f"The images of {name} differ in size. Resize them to the same size.")
    images = [x for x, _ in batches]
    y = canonical_labels(np.concatenate([y for _, y in batches]), name)
    shape = (sum(map(len, images)), *images[0].shape[1:])

    def chunks() -> Iterator[np.ndarray]:
        return (x[start : start + 1024] for x in images for start in range(0, len(x), 1024))

    stream = canonical_stream(chunks, shape, y, name)
    return Images(torch.from_numpy(np.concatenate(list(stream.chunks()))), y, device)


def _batches(source: Any, name: str) -> Iterable[Any]:
    if isinstance(source, data.DataLoader):
        return _in_order(source)
    if isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "shape"):
        return [source]
    if isinstance(source, data.Dataset | list):
        return _collated(source, name)
    raise Refusal(
        f"{name} is a {type(source).__name__}. Give (images, labels), a dataset or a loader."
    )


def _collated(dataset: Any, name: str) -> Iterator[Any]:
    def collate(items: list[Any]) -> Any:
        try:
            return data.default_collate(items)
        except (TypeError, RuntimeError) as error:
            raise Refusal(
                f"The items of {name} cannot be batched ({error}). Give the dataset a transform "
                "that returns tensors of the same size, such as ToTensor()."
            ) from None

    return iter(data.DataLoader(dataset, 256, collate_fn=collate))


def _in_order(loader: data.DataLoader) -> data.DataLoader:
    """The loader without shuffling and `drop_last`, because those would change the values."""
    sampler = loader.sampler
    covers_dataset = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )
    if not covers_dataset or loader.batch_size is None:
        return loader
    return data.DataLoader(
        loader.dataset,
        loader.batch_size,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
    )


def _arrays(batch: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise Refusal(f"{name} yields a {type(batch).__name__}. It must yield (images, labels).")
    return _to_numpy(batch[0]), _to_numpy(batch[1])


def _to_numpy(part: Any) -> np.ndarray:
    if isinstance(part, Tensor):
        part = part.detach().cpu()
        part = (part.float() if part.dtype == torch.bfloat16 else part).numpy()
    return np.atleast_1d(part)
