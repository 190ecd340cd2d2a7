"""Does this device compute what a CPU does?"""

import copy
import dataclasses
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustgap import attacks, devices
from robustgap.calibration import workload
from robustgap.config import Attack, Component, Recipe, Runtime
from robustgap.config.parsing import built_in_measures
from robustgap.data.datasets import Sizes
from robustgap.data.images import Data
from robustgap.errors import Refusal
from robustgap.measures.probe import Probe
from robustgap.measures.runner import compute
from robustgap.store.profiles import Hardware

MEASURES = "average_ce", "average_ce_pgd", "x_grad_norm", "w_grad_norm", "log_prod_of_spec"
# Relative. Rounding can flip a ReLU, so gradients agree less well than values.
TOLERANCES = {"fp32": 0.02, "bf16": 0.3, "measure": 0.01}
CPU = torch.device("cpu")


def check_device(runtime: Runtime, device: torch.device, like: Recipe) -> Iterator[Hardware]:
    """A step is held against float64 on the CPU, and a few measures against the CPU's."""
    yield devices.identify(device)
    recipe = dataclasses.replace(
        like,
        model=Component("robustgap.models.tiny_resnet", {"depth": 3}),
        method=Component("robustgap.training.at"),
        attack=Attack.of(workload.TINY_EPS, 2),
        optimizer=dataclasses.replace(like.optimizer, rho=None),
    )
    known = Sizes(32, 0, 2, (3, 16, 16), 10)
    data, on_cpu = workload.synthetic_data(known, device), workload.synthetic_data(known, CPU)
    model = workload.new_step(recipe, on_cpu, "fp32").model
    expected = _plain_gradients(copy.deepcopy(model).double(), on_cpu)
    for precision in ("fp32", "bf16") if devices.has_bfloat16(device) else ("fp32",):
        step, (x, y) = workload.new_step(recipe, data, precision), data.train.batch(slice(None))
        with devices.exact_float32(device):
            of_input = attacks.input_gradient(step.attacked, x, attacks.cross_entropy(y))
            step.backward(x, y)
        found = [of_input], [p.grad for p in step.model.parameters() if p.grad is not None]
        for what, ours, theirs in zip(("input", "weight"), found, expected, strict=True):
            off = workload.difference(ours, theirs)
            _require(off, TOLERANCES[precision], f"the {what} gradient in {precision}", device)
    reference = _measures(model, on_cpu)
    for name, value in _measures(model, data).items():
        off = abs(value / reference[name] - 1)
        _require(off, TOLERANCES["measure"], f"the measure {name}", device)


def _plain_gradients(model: nn.Module, data: Data) -> tuple[list[Tensor], list[Tensor]]:
    x, y = data.train.batch(slice(None))
    of_input = attacks.input_gradient(model.eval(), x.double(), attacks.cross_entropy(y))
    loss = F.cross_entropy(model.train()(x.double()), y)
    return [of_input], list(torch.autograd.grad(loss, list(model.parameters())))


def _measures(model: nn.Module, data: Data) -> dict[str, float]:
    probe, known = (
        Probe(model, data.train, data.test, Attack.of(8 / 255)),
        built_in_measures("kim2023"),
    )
    found = {}
    for name, result in compute(probe, {name: known[name] for name in MEASURES}):
        if isinstance(result, Exception):
            raise result
        found[name] = result[name].value
    return found


def _require(off: float, tolerance: float, what: str, device: torch.device) -> None:
    if math.isnan(off) or off > tolerance:
        other = "precision=fp32, " if "bf16" in what else ""
        raise Refusal(
            f"On {devices.describe(device)}, {what} is off by {off:.1%}, and rounding explains "
            f"at most {tolerance:.0%}. Do not train here: try {other}another node, or another "
            "version of PyTorch or of the driver."
        )
