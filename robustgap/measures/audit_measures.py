"""The audit and its cheap part as measures, so that they are planned and stored like any other."""

from dataclasses import replace
from pathlib import Path

import torch

from robustgap.config.measure_config import (
    ATTACK_FAILED,
    AUDIT_COLUMNS,
    CHECK_COLUMNS,
    Effort,
    checked_images,
)
from robustgap.config.schema import Flag, PositiveInt, validated
from robustgap.errors import Refusal
from robustgap.measures.audit_summaries import Audit, eps_curve, summarize
from robustgap.measures.auditor import Auditor, Outcomes
from robustgap.measures.error_rates import gap, percent
from robustgap.measures.numerics import Undefined
from robustgap.measures.probe import Probe
from robustgap.store.serialization import to_record
from robustgap.store.tensors import load_tensors, save_tensors
from robustgap.store.values import Value, Values

PICTURED_IMAGES = 64  # the first test images, among which the page's pictures are found


@validated
def attack_check(probe: Probe, examples: PositiveInt | None = None) -> Values:
    """The accuracy of a few test images under PGD, and under the cheap part of the audit."""
    count = examples or checked_images(probe.sampling)
    try:
        probe.forward(probe.test.batch(probe.order("test")[:count][: probe.batch_size])[0])
    except Undefined as reason:
        return dict.fromkeys(CHECK_COLUMNS, Value.absent(str(reason)))
    auditor = Auditor(probe)
    # Our own architectures have true gradients, so only saturation or a weak attack can mislead.
    outcomes = auditor.check(count, thorough=not probe.built_in)
    pgd, checked = percent(outcomes.pgd), percent(outcomes.robust)
    signs = [check.finding for check in auditor.checks if check.failed]
    if probe.attack.is_short:
        signs.append("Its steps are too short to reach eps.")
    if signs:
        warning = [
            f"The attack failed ({ATTACK_FAILED}), so the gap may be far off.",
            f"On {pgd.n:,} test images PGD leaves {pgd.value:.1f}%, and a short audit leaves "
            f"{checked.value:.1f}%.",
            *signs,
            "Run `robustgap audit`, or robustgap.audit_model, for a figure that you can trust.",
        ]
        checked = replace(checked, flags=(ATTACK_FAILED,), record={"warning": " ".join(warning)})
    return dict(zip(CHECK_COLUMNS, (pgd, checked), strict=True))


@validated
def audit(
    probe: Probe,
    effort: Effort = "standard",
    examples: PositiveInt | None = None,
    train: Flag = True,
    surrogate: str | None = None,
) -> Values:
    """The accuracy under the audit of `examples` test images, and of as many training images."""
    columns = AUDIT_COLUMNS if train else AUDIT_COLUMNS[:1]
    try:
        auditor = _auditor(probe, effort, examples, surrogate)
    except Undefined as reason:
        return dict.fromkeys(columns, Value.absent(str(reason)))
    check_passes, on_test = auditor.victim.passes.total(), _outcomes(auditor, "test")
    on_train = _outcomes(auditor, "train") if train else None
    summary = summarize(
        Audit(on_test, on_train, auditor.checks, auditor.notes, check_passes, auditor)
    )
    values = [replace(percent(on_test.robust), flags=summary.flags, record=to_record(summary))]
    if on_train:
        # These are accuracies, so the splits swap places.
        values += [accuracy := percent(on_train.robust), gap(values[0], accuracy)]
    return dict(zip(columns, values, strict=True))


@validated
def audit_curve(
    probe: Probe, examples: PositiveInt | None = None, surrogate: str | None = None
) -> Value:
    """What only the audit's page needs: the accuracy at other radii, and some pictures."""
    auditor = _auditor(probe, "quick", examples, surrogate)
    first = slice(0, min(PICTURED_IMAGES, len(auditor.probe.test)))
    curve = eps_curve(auditor, auditor.attack("test", first))
    return Value(curve.images, record=to_record(curve))


def _auditor(probe: Probe, effort: str, examples: int | None, surrogate: str | None) -> Auditor:
    probe.forward(probe.networks.x)  # outputs that are not finite are no predictions
    count = min(examples or len(probe.test), len(probe.test))
    if surrogate and not probe.load_run:
        raise Refusal("From Python, pass the surrogate as a model to robustgap.audit_model.")
    other = probe.load_run(surrogate) if surrogate and probe.load_run else None
    auditor = Auditor(probe.on_samples(count), effort, other)
    auditor.check()
    return auditor


def _outcomes(auditor: Auditor, split: str) -> Outcomes:
    """Each chunk is saved as it ends, so that a stopped audit goes on from there."""
    parts, folder = [], auditor.probe.unfinished
    for chunk in auditor.chunks(split):
        path = folder and folder / f"{split}-{chunk.start}-{chunk.stop}.safetensors"
        parts.append(_chunk(auditor, split, chunk, path))
    return Outcomes.join(parts)


def _chunk(auditor: Auditor, split: str, chunk: slice, path: Path | None) -> Outcomes:
    with auditor.probe.seeded("audit"):
        logits = auditor.probe.model(auditor.probe.networks.x).cpu()
    if path and path.exists():
        tensors, notes = load_tensors(path)
        # The model's code may have been edited since the audit stopped.
        tolerance = 1e-4 * float(logits.abs().max())
        then = tensors.pop("logits")
        if (
            notes["flags"] == auditor.flags
            and then.shape == logits.shape
            and then.allclose(logits, atol=tolerance)
        ):
            return Outcomes(**tensors, passes=notes["passes"])
    # The witnesses have been checked by now, and would take as much disk as the data set.
    outcomes = replace(auditor.attack(split, chunk), adversarial=torch.empty(0))
    if path:
        tensors = {name: one for name, one in vars(outcomes).items() if name != "passes"}
        save_tensors(
            path, tensors | {"logits": logits}, passes=outcomes.passes, flags=auditor.flags
        )
    return outcomes
