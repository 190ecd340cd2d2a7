"""Take measures one by one, so that each is stored at once and none can cost the others."""

import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path

from torch import Tensor

from robustgap.config.component import Component
from robustgap.config.measuring import Measuring
from robustgap.errors import Refusal, one_line
from robustgap.measures.numerics import ZERO_SHARE, Undefined, mean
from robustgap.measures.probe import Probe
from robustgap.models.fusion import duplicate
from robustgap.store import values as stored
from robustgap.store.values import Value, Values

log = logging.getLogger(__name__)


def compute(
    probe: Probe, measures: Mapping[str, Component]
) -> Iterator[tuple[str, Values | Exception]]:
    """Yield each measure's columns as it ends, or the exception that it raised."""
    warned = False
    for name, measure in measures.items():
        try:
            values = _take(probe, name, measure)
        except Exception as error:
            # After running out of memory, the traceback would keep the activations alive.
            traceback.clear_frames(error.__traceback__)
            yield name, error
            continue
        finally:
            probe.networks.release()
        share = max(value.details.get(ZERO_SHARE, 0) for value in values.values())
        if share and not warned:
            warned = True
            log.warning(
                "The input gradient is exactly 0 on %.3g%% of the examples. PGD cannot move "
                "them, so the model may look more robust than it is: check with AutoAttack.",
                100 * share,
            )
        yield name, values


def measure_missing(
    folder: Path, measuring: Measuring, make_probe: Callable[[], Probe]
) -> list[str]:
    """Compute and store what `folder` lacks, and return the names. A failure is raised last."""
    names = stored.missing(folder, measuring)
    if not names:
        return []
    failures: dict[str, Exception] = {}
    for name, result in compute(make_probe(), {name: measuring.measures[name] for name in names}):
        if isinstance(result, Exception):
            failures[name] = result
        else:
            stored.save(folder, measuring, name, result)
    if failures:
        first = next(iter(failures.values()))
        kind = Refusal if all(isinstance(e, Refusal) for e in failures.values()) else RuntimeError
        raise kind(
            f"{', '.join(failures)} failed: {one_line(first)}\n"
            "The other measures are stored, and the same command retries only what failed."
        ) from first
    return names


def _take(probe: Probe, name: str, measure: Component) -> Values:
    function = measure.load(supplied=["probe"])
    with probe.seeded(name), nullcontext() if measure.built_in else _lending_a_copy(probe):
        try:
            result = function(probe)
        except Undefined as reason:
            result = Value.absent(str(reason))
    columns = result if isinstance(result, dict) and result else {name: result}
    return {column: _as_value(column, one) for column, one in columns.items()}


@contextmanager
def _lending_a_copy(probe: Probe) -> Iterator[None]:
    """A user's measure may do as it likes to `probe.model`."""
    model = probe.model
    probe.model = duplicate(model).requires_grad_()
    try:
        yield
    finally:
        probe.model = model


def _as_value(name: str, result: object) -> Value:
    if isinstance(result, Tensor) and result.dim() <= 1:
        value = mean(result) if result.dim() else Value(float(result.detach()))
    elif isinstance(result, Real):
        value = Value(float(result))
    elif isinstance(result, Value):
        value = replace(result, value=float(result.value))
    else:
        shape = f" of shape {tuple(result.shape)}" if isinstance(result, Tensor) else ""
        raise Refusal(
            f"The measure {name} returned a {type(result).__name__}{shape}. Return a float, a "
            "tensor with one value an example, a Value, or a dict of those."
        )
    if math.isnan(value.value) and value.reason is None:
        return replace(value, reason="the measure returned NaN")
    return value
