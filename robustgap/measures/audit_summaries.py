"""An audit's result, and the plain data of it that is stored and that its page shows."""

import base64
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike

import torch
from PIL import Image
from torch import Tensor

from robustgap.config import absolute_path
from robustgap.config.measure_config import CURVE_IMAGES, SIDE_BY_SIDE
from robustgap.config.parsing import parse_claim
from robustgap.errors import Refusal
from robustgap.measures.auditor import (
    ATTACKS,
    CHECKS,
    PGD,
    VERIFICATION,
    Auditor,
    Outcomes,
    percent_right,
)
from robustgap.store.audits import (
    AttackOutcome,
    AuditedModel,
    AuditSummary,
    CheckOutcome,
    ClassAccuracy,
    EpsCurve,
    Witness,
)

# As multiples of eps. The last two only serve to place a claim that is below the curve.
RADII = 0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1, 1.25, 1.5, 2, 3, 4
PICTURES, PICTURE_SIDE = 6, 224


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit_model`. Accuracies and the gap are in percent."""

    test: Outcomes
    train: Outcomes | None
    checks: list[CheckOutcome]
    notes: list[str]
    check_passes: int
    auditor: Auditor = field(compare=False)  # has the model and the settings
    claimed: float | None = None  # a published robust accuracy, for the page

    @property
    def clean_accuracy(self) -> float:
        return percent_right(self.test.clean)

    @property
    def pgd_accuracy(self) -> float:
        return percent_right(self.test.pgd)

    @property
    def robust_accuracy(self) -> float:
        """The share of test images that no attack broke. It can be too high, but not too low."""
        return percent_right(self.test.robust)

    @property
    def train_robust_accuracy(self) -> float | None:
        return None if self.train is None else percent_right(self.train.robust)

    @property
    def gap(self) -> float | None:
        train = self.train_robust_accuracy
        return None if train is None else train - self.robust_accuracy

    @property
    def adversarial(self) -> Tensor:
        """For each test image, one that fools the model, or else the image itself."""
        return self.test.adversarial

    @property
    def flags(self) -> list[str]:
        return self.auditor.flags

    @property
    def passes(self) -> int:
        splits = (self.test,) if self.train is None else (self.test, self.train)
        return self.check_passes + sum(sum(split.passes.values()) for split in splits)

    @property
    def attacks(self) -> list[AttackOutcome]:
        lost, passes = 1 - self.test.robust, self.test.passes
        stages = [
            AttackOutcome(name, float(lost[self.test.broken_by == index].sum()), passes[name])
            for index, name in enumerate(ATTACKS)
            if name in passes
        ]
        verification = AttackOutcome(VERIFICATION, 0, passes.get(VERIFICATION, 0))
        return [*stages, verification, AttackOutcome(CHECKS, 0, self.check_passes)]

    def save(
        self,
        path: str | PathLike[str],
        claimed: float | None = None,
        *,
        name: str = "the model",
        beside: Mapping[str, "Audit"] | None = None,
    ) -> None:
        """Write the audit's page, as one HTML file. Its eps curve attacks a sample once more.

        `claimed` is a published robust accuracy in percent, which the page explains. `beside` has
        other results by name, to show side by side.
        """
        from robustgap.report.audit_page import write_audit_page  # imports pandas

        claimed = self.claimed if claimed is None else parse_claim(claimed)
        if (path := absolute_path(path)).is_dir():
            raise Refusal(f"{path} is a folder. Give the page's file, such as audit.html.")
        audits, models = [(name, replace(self, claimed=claimed)), *(beside or {}).items()], []
        for name, audit in audits:
            if not isinstance(audit, Audit):
                raise Refusal(f"beside must hold results of audit_model, and '{name}' is not one.")
            if _images_have_changed(audit.auditor, audit.adversarial):
                raise Refusal(f"The images of {name} were changed after its audit. Audit it again.")
            is_shown = len(audits) <= SIDE_BY_SIDE or audit.claimed is not None
            curve = eps_curve(audit.auditor, audit.test) if is_shown else None
            models.append(AuditedModel(str(name), summarize(audit), curve, audit.claimed))
        write_audit_page(path, models)

    def __repr__(self) -> str:
        gap = "" if self.gap is None else f"gap={self.gap:.2f}, "
        return (
            f"Audit(clean_accuracy={self.clean_accuracy:.2f}, "
            f"pgd_accuracy={self.pgd_accuracy:.2f}, robust_accuracy={self.robust_accuracy:.2f}, "
            f"{gap}flags={self.flags}, passes={self.passes:_})"
        )


def _images_have_changed(auditor: Auditor, witnesses: Tensor) -> bool:
    """`audit_model` reads the caller's array, and not a copy."""
    attack, x = auditor.probe.attack, auditor.probe.test.batch(slice(CURVE_IMAGES))[0].cpu()
    lengths = (witnesses[: len(x)] - x).flatten(1).norm(2 if attack.norm == "l2" else torch.inf, 1)
    return bool(lengths.max() > 1.001 * attack.eps + 1e-6)


def summarize(audit: Audit) -> AuditSummary:
    probe, test = audit.auditor.probe, audit.test
    pgd_name, counts = f"PGD-{probe.attack.steps}", test.label.bincount()
    clean, robust = (
        100 * test.label.bincount(one.double()) / counts for one in (test.clean, test.robust)
    )
    return AuditSummary(
        eps=probe.attack.eps,
        norm=probe.attack.norm,
        effort=audit.auditor.effort,
        seed=probe.sampling.seed,
        images=len(test.label),
        clean=audit.clean_accuracy,
        pgd=audit.pgd_accuracy,
        robust=audit.robust_accuracy,
        attacks=tuple(replace(one, name=one.name.replace(PGD, pgd_name)) for one in audit.attacks),
        checks=tuple(audit.checks),
        classes=tuple(
            ClassAccuracy(label, count, float(clean[label]), float(robust[label]))
            for label, count in enumerate(counts.tolist())
            if count
        ),
        notes=tuple(audit.notes),
        is_random=audit.auditor.victim.draws > 1,
        train_images=len(audit.train.label) if audit.train else None,
        train_robust=audit.train_robust_accuracy,
        pgd_name=pgd_name,
    )


def eps_curve(auditor: Auditor, first: Outcomes) -> EpsCurve:
    """Attack a sample at other radii. `first`, the first test images' audit, gives the pictures."""
    attack, test = auditor.probe.attack, auditor.probe.test
    radii = sorted({attack.eps * factor for factor in RADII})
    if attack.norm == "linf":  # a radius of 1 reaches every image
        radii = sorted({min(radius, 1.0) for radius in radii})
    accuracies, images = auditor.accuracy_at(radii, CURVE_IMAGES), min(CURVE_IMAGES, len(test))
    return EpsCurve(images, tuple(radii), tuple(accuracies), tuple(_witnesses(auditor, first)))


def _witnesses(auditor: Auditor, outcomes: Outcomes) -> Iterator[Witness]:
    was_right = outcomes.clean_prediction == outcomes.label
    rows = (was_right & (outcomes.prediction != outcomes.label)).nonzero()[:PICTURES, 0]
    for row in rows.tolist():
        image, fooling = (
            auditor.probe.test.batch(slice(row, row + 1))[0][0].cpu(),
            outcomes.adversarial[row],
        )
        change = fooling - image
        magnified = 0.5 + change / (2 * change.abs().max().clamp(min=1e-12))
        labels = int(outcomes.label[row]), int(outcomes.prediction[row])
        yield Witness(*labels, *map(_png, (image, magnified, fooling)))


def _png(image: Tensor) -> str:
    """An image that has neither one channel nor three is shown as the mean of its channels."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture, file = Image.fromarray((255 * pixels).round().to(torch.uint8).numpy()), io.BytesIO()
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
