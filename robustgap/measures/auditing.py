"""`robustgap.audit_model`: a robust accuracy that cheap attacks and checks have tried to refute."""

import logging
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from robustgap.config import Sampling
from robustgap.config.measure_config import Effort
from robustgap.config.parsing import parse_attack, parse_claim
from robustgap.config.schema import PositiveInt, parse, parse_fields
from robustgap.data.images import Images
from robustgap.data.loaders import read_splits, read_test
from robustgap.errors import Refusal
from robustgap.measures.audit_summaries import Audit
from robustgap.measures.auditor import Auditor, Outcomes
from robustgap.measures.probe import Probe

log = logging.getLogger(__name__)


def audit_model(
    model: nn.Module,
    test: Any,
    eps: float = 8 / 255,
    train: Any = None,
    norm: str = "linf",
    effort: str = "standard",
    seed: int = 0,
    *,
    surrogate: nn.Module | None = None,
    claimed: float | None = None,
    batch_size: int = 256,
    device: str | torch.device | None = None,
) -> Audit:
    """Find an upper bound on the robust accuracy of `model`, and look for masked gradients.

    `model`, `test`, `train` and `device` are as for `evaluate`, but the model may also be random
    or have no gradient. `effort` is quick, standard, or full, which adds AutoAttack. `surrogate`
    is a similar model with honest gradients, from which attacks are transferred.
    """
    if not isinstance(model, nn.Module):
        raise Refusal(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    attack = parse_attack({"eps": eps, "steps": 10, "step_size": None, "norm": norm})
    sampling, effort = parse_fields(Sampling, {"seed": seed}), parse(Effort, effort, "effort")
    batch_size = parse(PositiveInt, batch_size, "batch_size")
    claimed = None if claimed is None else parse_claim(claimed)
    if device is None:
        device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    with torch.inference_mode(False):
        arrays = [read_test(test)] if train is None else read_splits(train, test, share=True)
        images = [Images(torch.from_numpy(x), y, device) for x, y in arrays]
    probe = Probe(
        model, images[0], images[-1], attack, sampling, batch_size=batch_size, for_audit=True
    )
    auditor = Auditor(probe, effort, surrogate)
    auditor.check_inputs()
    auditor.check()
    check_passes = auditor.victim.passes.total()
    for note in auditor.notes:
        log.warning("%s", note)

    witnesses = torch.empty(len(probe.test), *probe.test.shape)
    on_test = _outcomes(auditor, "test", witnesses)
    on_train = None if train is None else _outcomes(auditor, "train")
    return Audit(on_test, on_train, auditor.checks, auditor.notes, check_passes, auditor, claimed)


def _outcomes(auditor: Auditor, split: str, witnesses: Tensor | None = None) -> Outcomes:
    """The chunks' witnesses go straight into `witnesses`, as joining would hold them twice."""
    parts = []
    for chunk in auditor.chunks(split):
        part = auditor.attack(split, chunk)
        if witnesses is not None:
            witnesses[chunk] = part.adversarial
        parts.append(replace(part, adversarial=torch.empty(0)))
    joined = Outcomes.join(parts)
    return joined if witnesses is None else replace(joined, adversarial=witnesses)
