"""The audit's page: one file, for one model or a few side by side."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robustgap import __version__
from robustgap.config.measure_config import SIDE_BY_SIDE
from robustgap.formatting import join_words, plural
from robustgap.report.blocks import Block, Column, Figure, Photos, Table
from robustgap.report.colors import COLORS, GREY
from robustgap.report.page import write_single_file
from robustgap.report.plots import MARKERS, short
from robustgap.report.published_accuracy import (
    accuracy_by_radius,
    explain_claim,
    interval,
    radius_of_claim,
)
from robustgap.report.tables import as_text, for_terminal
from robustgap.store.audits import AuditedModel, AuditSummary, Witness

Models = Sequence[AuditedModel]

SIZE = 3.2, 2.4  # in inches, so that a figure fits a phone
LABELLED_CLASSES = 20
# The audit's stages as a paper would name them. An empty name is no attack.
IN_WORDS = {
    "closest classes": "targeted margin attacks on the closest classes",
    "your surrogate": "a transfer attack from a surrogate",
    "repaired gradients": "attacks with a repaired backward pass",
    "averaged gradients": "attacks with gradients averaged over nearby points",
    "random search": "a random search without gradients",
    "search by labels": "a decision-based search",
    **dict.fromkeys(("no attack", "verification", "checks"), ""),
}
UPPER_BOUND = (
    "The robust accuracy is the share of images that no attack broke. Each broken image has a "
    "witness: an image inside the ball and inside [0, 1] that the model misclassifies in float32. "
    "So the figure can be too high, but never too low."
)


def write_audit_page(path: Path, models: Models) -> str:
    """Write the page, and return its answer as text for a terminal."""
    layout = {
        "The answer": _answer,
        "Attacks": _attacks,
        "Checks": _checks,
        "Accuracy against eps": _curves,
        "Accuracy by class": _classes,
        "Broken images": _pictures,
        "Settings": _settings,
    }
    if len(models) > SIDE_BY_SIDE:
        layout = {"The answer": _answer, "Settings": _settings}
    sections = {title: blocks for title, part in layout.items() if (blocks := list(part(models)))}
    subject = models[0].name if len(models) == 1 else plural(len(models), "model")
    write_single_file(path, f"Audit of {subject}", sections)
    answer: list[str | Table] = [block for block in _answer(models) if block != UPPER_BOUND]
    shown = answer if len(models) <= SIDE_BY_SIDE else answer[:1]
    return for_terminal(as_text(shown, SIDE_BY_SIDE))


def verdict(summary: AuditSummary) -> str:
    low, high = interval(summary.robust, summary.images)
    signs = join_words((flag.replace("_", " ") for flag in summary.flags), 12)
    masking = f"Signs of masked gradients: {signs}." if signs else ""
    return (
        f"Robust accuracy is at most {summary.robust:.1f}% (95% interval {low:.0f} to "
        f"{high:.0f}). {summary.pgd_name} says {summary.pgd:.1f}%. "
        + (masking or "No sign of masked gradients.")
    )


def _answer(models: Models) -> Iterator[str | Table]:
    if len(models) > SIDE_BY_SIDE:
        yield _overview(models)
    for model, named in _named(models) if len(models) <= SIDE_BY_SIDE else ():
        yield named + verdict(model.summary)
    for model, named in _named(models):
        if model.claimed is not None:
            yield named + explain_claim(model)
    yield _accuracies(models)
    yield UPPER_BOUND
    for model, named in _named(models) if len(models) <= SIDE_BY_SIDE else ():
        yield from (named + note for note in model.summary.notes)


def _overview(models: Models) -> str:
    drops = [model.summary.pgd - model.summary.robust for model in models]
    masked = sum(bool(model.summary.flags) for model in models)
    return (
        f"In {plural(len(models), 'model')}, the audit's robust accuracy is {np.median(drops):.1f} "
        f"points below {_pgd_name(models)} in the median, and at most {max(drops):.1f}. Models "
        f"with signs of masked gradients: {masked:,}. For attacks, checks, curves and pictures, "
        f"audit at most {SIDE_BY_SIDE} models at a time."
    )


def _pgd_name(models: Models) -> str:
    names = {model.summary.pgd_name for model in models}
    return names.pop() if len(names) == 1 else "PGD"


def _named(models: Models) -> list[tuple[AuditedModel, str]]:
    """Each model with the start of a sentence about it. A single model needs no name."""
    return [(model, f"{model.name}: " * (len(models) > 1)) for model in models]


def _accuracies(models: Models) -> Table:
    found = [model.summary for model in models]
    low, high = zip(*(interval(one.robust, one.images) for one in found), strict=True)
    columns = [
        Column("model", [model.name for model in models]),
        Column("clean", [one.clean for one in found], 1),
        Column(_pgd_name(models), [one.pgd for one in found], 1),
        Column("audit", [one.robust for one in found], 1, low=low, high=high),
    ]
    caption = "Accuracy in percent on " + join_words(
        dict.fromkeys(f"{one.images:,} test images at {one.ball}" for one in found), 4
    )
    caption += ". The brackets hold the 95% interval."
    if any(one.train_images for one in found):
        train = np.array([one.train_robust for one in found], float)
        columns.append(Column("audit (training)", list(train), 1))
        columns.append(Column("gap", list(train - [one.robust for one in found]), 1))
        caption += " The gap is the audit's accuracy on training images minus that on test images."
    if any(one.flags for one in found):
        columns.append(Column("flags", [", ".join(one.flags).replace("_", " ") for one in found]))
    return Table("accuracies", caption, columns[len(models) == 1 :])


def _attacks(models: Models) -> Iterator[Block]:
    for number, (model, named) in enumerate(_named(models), 1):
        summary, attacks = model.summary, model.summary.attacks
        passes = sum(attack.passes for attack in attacks)
        columns = [
            Column("attack", [attack.name for attack in attacks]),
            Column("images broken", [attack.broken for attack in attacks], 0),
            Column("passes", [attack.passes for attack in attacks], 0),
        ]
        caption = (
            f"{named}What each attack broke that the earlier ones had left, and its cost. A pass "
            f"is one image's forward or backward computation. There were {passes:,} in all, or "
            f"{passes / summary.images:,.0f} for each test image."
        )
        yield Table(f"attacks-{number}", caption, columns)


def _checks(models: Models) -> Iterator[Block]:
    for number, (model, named) in enumerate(_named(models), 1):
        checks = model.summary.checks
        columns = [
            Column("check", [check.name for check in checks]),
            Column("result", ["FLAGGED" if check.failed else "passed" for check in checks]),
            Column("finding", [check.finding for check in checks]),
        ]
        caption = f"{named}Does the gradient mislead? A flag turns on the attack that answers it."
        yield Table(f"checks-{number}", caption, columns)


def _curves(models: Models) -> Iterator[Block]:
    if not (drawn := [model for model in models if model.curve and model.summary.eps]):
        return
    in_levels = all("/255" in model.summary.ball for model in drawn)
    scale, title = (255, "eps × 255") if in_levels else (1, "eps")

    def draw(figure: Any) -> None:
        axis = figure.subplots()
        for model, color, marker in zip(drawn, COLORS, MARKERS, strict=False):
            radii, accuracies = accuracy_by_radius(model)
            radius = radius_of_claim(model)
            shown = radii <= (
                2 * model.summary.eps if (radius or 0) <= 2 * model.summary.eps else np.inf
            )
            style = {"color": color, "marker": marker, "markersize": 2.5}
            axis.plot(scale * radii[shown], accuracies[shown], label=short(model.name, 48), **style)
            axis.axvline(scale * model.summary.eps, color=GREY, linewidth=0.6, linestyle=":")
            if radius is not None:
                axis.plot(scale * radius, model.claimed, "*", color=color, markersize=9)
        axis.set(xlabel=title, ylabel="accuracy (%)", xlim=(0, None), ylim=(0, 102))
        if len(drawn) > 1:
            figure.legend(loc="outside upper left")

    sizes = join_words(dict.fromkeys(f"{model.curve.images:,}" for model in drawn if model.curve))
    caption = (
        f"Accuracy under a quick audit against eps, on a sample of {sizes} test images. A curve is "
        "stretched to meet the accuracy of all images at 0 and at the given eps, the dotted line."
    )
    if any(radius_of_claim(model) is not None for model in drawn):
        caption += " A star marks the claimed accuracy."
    height = SIZE[1] + 0.15 * len(drawn) * (len(drawn) > 1)
    yield Figure("eps", caption, draw, (SIZE[0], height))
    columns = [Column("model", [m.name for m in drawn for _ in accuracy_by_radius(m)[0]])]
    radii, accuracies = np.concatenate([accuracy_by_radius(m) for m in drawn], axis=1)
    columns += [Column(title, list(scale * radii), 2 if in_levels else 4)]
    columns += [Column("accuracy (%)", list(accuracies), 1)]
    yield Table("eps", "The points of the curve.", columns[len(drawn) == 1 :], "As a table")


def _classes(models: Models) -> Iterator[Block]:
    for number, (model, named) in enumerate(_named(models), 1):
        classes = model.summary.classes
        weakest = min(classes, key=lambda one: one.robust)
        caption = (
            f"{named}Clean and robust accuracy of each class. The weakest is class "
            f"{weakest.label}, with {weakest.robust:.1f}% of {plural(weakest.images, 'image')}."
        )
        draw = partial(_class_bars, model.summary)
        yield Figure(f"classes-{number}", caption, draw, (SIZE[0], 1.9))
        columns = [
            Column("class", [one.label for one in classes], 0),
            Column("images", [one.images for one in classes], 0),
            Column("clean (%)", [one.clean for one in classes], 1),
            Column("robust (%)", [one.robust for one in classes], 1),
        ]
        yield Table(f"classes-{number}", f"{named}Accuracy by class.", columns, "As a table")


def _class_bars(summary: AuditSummary, figure: Any) -> None:
    axis, is_few = figure.subplots(), len(summary.classes) <= LABELLED_CLASSES
    classes = summary.classes if is_few else sorted(summary.classes, key=lambda c: c.robust)
    places, width = range(len(classes)), 0.8 if is_few else 1
    axis.bar(places, [one.clean for one in classes], width, color="#cccccc", label="clean")
    axis.bar(places, [one.robust for one in classes], width, color=COLORS[0], label="robust")
    axis.set(ylabel="accuracy (%)", ylim=(0, 100), xlabel="classes, the weakest first")
    if is_few:
        axis.set(xticks=places, xticklabels=[one.label for one in classes], xlabel="class")
    figure.legend(loc="outside upper left", ncols=2)


def _pictures(models: Models) -> Iterator[Block]:
    for model, named in _named(models):
        if model.curve and model.curve.witnesses:
            caption = (
                f"{named}Each triple is a test image, its perturbation, and their sum, which fools "
                "the model. The perturbation is magnified, and grey means no change."
            )
            yield Photos(caption, [_triple(witness) for witness in model.curve.witnesses])
        elif model.curve:
            yield f"{named}No attack broke an image of the sample that the model had got right."


def _triple(one: Witness) -> tuple[str, dict[str, str]]:
    photos = {"image": one.original, "perturbation": one.perturbation, "sum": one.adversarial}
    return f"Class {one.label} becomes class {one.predicted}.", photos


def _settings(models: Models) -> Iterator[Block]:
    found = [model.summary for model in models]
    settings = {
        "ball": (one.ball for one in found),
        "effort": (one.effort for one in found),
        "seed": (str(one.seed) for one in found),
        "test images": (f"{one.images:,}" for one in found),
        "training images": (f"{one.train_images or 0:,}" for one in found),
    }
    values = [join_words(dict.fromkeys(each), 9) for each in settings.values()]
    yield Table(
        "settings", "The settings.", [Column("setting", list(settings)), Column("value", values)]
    )
    yield "For a paper's methods section:"
    yield from dict.fromkeys(map(_methods_sentence, found[:SIDE_BY_SIDE]))


def _methods_sentence(summary: AuditSummary) -> str:
    ran = [IN_WORDS.get(one.name, one.name) for one in summary.attacks]
    draws = " The model is random, so accuracies are means over its draws." * summary.is_random
    masking = "found signs" if summary.flags else "found no sign"
    return (
        f"“We report the share of {summary.images:,} test images that no attack broke at "
        f"{summary.ball}, which is an upper bound on their robust accuracy. The audit of robustgap "
        f"{__version__} (effort {summary.effort}, seed {summary.seed}) ran "
        f"{join_words(filter(None, ran), 20) or 'no attack'}. It {masking} of masked gradients."
        f"{draws}”"
    )
