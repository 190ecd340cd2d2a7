"""Signs that a model's gradients mislead an attack. The checks take a small sample of images.

They follow Athalye et al. 2018, Carlini et al. 2019 and Pintor et al. 2022.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from robustgap.attacks.gradient_ascent import Ball, cross_entropy, input_gradient
from robustgap.attacks.gradient_attacks import QUICK, attack_classes
from robustgap.attacks.random_search import square_search
from robustgap.attacks.search import DRAWS, INSET, Guide, Loss, Search, cosine_steps, share_right
from robustgap.store.audits import CheckOutcome

FEW = 16  # images, for the checks that take many passes each
QUERIES = 30
# Most healthy models lose a few points to a stronger attack, and the demo's weakest this share.
HEALTHY_DROP = 0.2
FALSE_ALARMS = 1e-3  # how often a sample of such a model may lose enough images to be flagged


def check_masking(
    search: Search,
    start: Tensor,
    after: Tensor,
    surrogates: dict[str, Guide],
    thorough: bool = True,
) -> list[CheckOutcome]:
    """PGD has run from the offsets `start`, and ended with the logits `after`.

    Only if `thorough` does this run the slower checks, which are attacks of their own.
    """
    if search.attack.eps == 0:
        return [_randomness(search)]
    ball = Ball(search.x, search.attack)
    left_by_pgd, right_under_pgd = search.left(), share_right(after, search.y)
    checks = [
        _randomness(search),
        *_gradient_values(search, ball.project(search.x + start)),
        _finite_differences(search),
        _above_clean(search, right_under_pgd),
        *_progress(search, left_by_pgd[:FEW], after.mean(0)),
    ]
    attack_classes(search, QUICK, after_pgd=after)
    if thorough:
        checks += [_huge_eps(search), *_other_attacks(search, surrogates)]
    return [*checks, _drop(search, right_under_pgd)]


def _most(count: int, total: int, share: float = 0.5) -> bool:
    """One or two images can be luck."""
    return count >= max(3, share * total)


def _doubt(search: Search, rows: Tensor) -> Tensor:
    """A change of a margin that may be only rounding, or the luck of the draws."""
    return search.enough[rows] * (20 if search.victim.draws == 1 else 1)


def _predicts_several_classes(search: Search) -> bool:
    """A network that has died in training has no gradient, and is robust for its one class."""
    return len(search.clean.argmax(2).unique()) > 1


def _loss_gradient(search: Search, rows: Tensor, points: Tensor) -> Tensor:
    """The gradient that PGD follows, as it comes."""
    parts = zip(search.batches(points), search.batches(search.y[rows]), strict=True)
    return torch.cat([input_gradient(search.victim.fast, x, cross_entropy(y)) for x, y in parts])


def _randomness(search: Search) -> CheckOutcome:
    is_random = search.victim.draws > 1
    finding = "Repeated calls give the same output."
    if is_random:
        finding = f"The output is random, so each accuracy is a mean over {DRAWS} draws."
    return CheckOutcome("The output is not random", "random_output", is_random, finding)


def _gradient_values(search: Search, points: Tensor) -> Iterator[CheckOutcome]:
    total = len(points)
    gradient = _loss_gradient(search, search.all, points).flatten(1)
    broken = int((~gradient.isfinite()).any(1).sum())
    yield CheckOutcome(
        "The gradient is finite",
        "gradient_not_finite",
        broken > 0,
        f"The gradient has NaN or infinite values on {broken} of {total} images.",
    )
    left = search.left()
    zero = int((gradient[left] == 0).all(1).sum())
    is_missing = _most(zero, len(left), 0.1) and _predicts_several_classes(search)
    yield CheckOutcome(
        "The gradient is not zero",
        "zero_gradients",
        is_missing or not search.victim.differentiable,
        f"The gradient is exactly 0 on {zero} of the {len(left)} images that PGD left.",
    )
    rows = search.all[:FEW]
    inside = _loss_gradient(search, rows, points[rows].clamp(INSET, 1 - INSET))
    inside = inside.flatten(1).nan_to_num(0, 0, 0).abs()
    lost = float(((inside * (gradient[rows] == 0)).sum(1) / inside.sum(1)).nan_to_num(0).median())
    yield CheckOutcome(
        "Pixels at 0 or 1 have a gradient",
        "stuck_pixels",
        lost > 0.1,
        f"PGD loses {lost:.0%} of the gradient at pixels that are exactly 0 or 1.",
    )


def _finite_differences(search: Search) -> CheckOutcome:
    """Along random directions, which also cover the pixels whose gradient is missing."""
    rows, errors = search.all[:FEW], []
    loss = _towards_runner_up(search)
    step = min(search.pixel_eps / 4, 2 / 255)
    points = search.x[rows].clamp(2 * step, 1 - 2 * step) + _noise(search, rows, "point") * step
    gradient = _mean_gradient(search, rows, points, loss)
    for size in step, step / 8:
        moves = _noise(search, rows, size).sign() * size
        predicted = 2 * (gradient * moves).flatten(1).sum(1)
        ends = (search.victim.logits(points + move).mean(0) for move in (moves, -moves))
        up, down = (loss(logits, rows).nan_to_num(0, 0, 0) for logits in ends)
        scale = torch.maximum(predicted.abs(), (up - down).abs())
        rounding = _doubt(search, rows)
        errors.append(float(((up - down - predicted).abs() / (scale + rounding + 1e-30)).median()))
    # A model that rounds is off only for the short step, and a curved one a little for the long.
    long, short = errors
    is_off = long > 0.35 or min(long, short) > 0.15
    return CheckOutcome(
        "The gradient agrees with finite differences",
        "wrong_gradient",
        is_off and search.victim.draws == 1 and len(search.left()) >= 3,
        f"The gradient's prediction of a small change is off by {long:.0%}.",
    )


def _towards_runner_up(search: Search) -> Loss:
    others = search.clean.mean(0).scatter(1, search.y[:, None], -math.inf)
    return search.loss_towards(others.argmax(1))


def _noise(search: Search, rows: Tensor, purpose: object) -> Tensor:
    shape = (len(rows), *search.x.shape[1:])
    return torch.rand(shape, generator=search.generator("check", purpose)).to(rows.device) * 2 - 1


def _mean_gradient(search: Search, rows: Tensor, points: Tensor, loss: Loss) -> Tensor:
    parts = zip(search.batches(rows), search.batches(points), strict=True)
    return torch.cat([search.gradient(*part, loss)[0] for part in parts]) / search.victim.draws


def _above_clean(search: Search, right_under_pgd: Tensor) -> CheckOutcome:
    clean, robust = float(share_right(search.clean, search.y).sum()), float(right_under_pgd.sum())
    return CheckOutcome(
        "PGD does not raise the accuracy",
        "above_clean",
        robust >= clean + 2,
        f"Of {len(search.y)} images, {clean:.0f} are right when clean, and {robust:.0f} under PGD.",
    )


def _progress(search: Search, rows: Tensor, after: Tensor) -> Iterator[CheckOutcome]:
    """Compare the loss on the images that PGD left: clean, after one step, and after all steps."""
    flat = worse = 0
    if len(rows):
        y, ball = search.y[rows], Ball(search.x[rows], search.attack)
        gradient = _loss_gradient(search, rows, search.x[rows]).nan_to_num(0, 0, 0)
        points = ball.project(search.x[rows] + search.attack.eps * ball.direction(gradient))
        logits = search.victim.logits(points)
        search.offer(rows, points, logits)
        clean, one, many = (
            _log_odds(z, y) for z in (search.clean.mean(0)[rows], logits.mean(0), after[rows])
        )
        rounding = _doubt(search, rows)
        flat = int((many < clean - rounding).sum())
        worse = int((one - clean > 2 * (many - clean).clamp(min=0) + rounding).sum())
    yield CheckOutcome(
        "PGD raises the loss",
        "loss_does_not_rise",
        _most(flat, len(rows), 0.25),
        f"PGD lowered the loss on {flat} of {len(rows)} images that it left.",
    )
    yield CheckOutcome(
        "More steps do better than one",
        "one_step_is_better",
        _most(worse, len(rows)),
        f"One step raised the loss over twice as far as PGD on {worse} of {len(rows)} images.",
    )


def _log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """It rises with the cross-entropy, but does not round to 0."""
    index = y[:, None]
    return logits.scatter(1, index, -math.inf).logsumexp(1) - logits.gather(1, index)[:, 0]


def _huge_eps(search: Search) -> CheckOutcome:
    rows, left = search.left()[: FEW // 2], 0
    if len(rows) and _predicts_several_classes(search):
        eps = search.whole_eps
        attack = replace(search.attack, eps=eps)
        free = Search(search.victim, search.x[rows], search.y[rows], attack, search.seed)
        for size in 4 * search.attack.eps, eps / 2:
            sizes = cosine_steps(size, 10)
            free.climb(free.left(), free.margin_loss, free.best, sizes)
        left = int((free.score <= 0).sum())
    return CheckOutcome(
        "An unlimited attack breaks every image",
        "survives_huge_eps",
        _most(left, len(rows)),
        f"With no limit on eps, the gradient attack left {left} of {len(rows)} images.",
    )


def _other_attacks(search: Search, surrogates: dict[str, Guide]) -> Iterator[CheckOutcome]:
    """An attack wins on an image if it goes clearly further than the gradient attacks went."""
    rows = search.left()[:FEW]
    clean = search.clean_score[rows]
    mark = torch.minimum(clean + 1.2 * (search.score[rows] - clean), 0 * clean)
    mark += _doubt(search, rows)

    def wins() -> tuple[bool, str]:
        count = int((search.score[rows] > mark).sum())
        mark.copy_(mark.maximum(search.score[rows]))
        return _most(count, len(rows), 0.3), f"on {count} of {len(rows)} images that those left."

    square_search(search, rows, range(QUERIES), search.x)
    failed, text = wins()
    finding = f"A search without gradients did better than the gradient attacks {text}"
    yield CheckOutcome(
        "A search without gradients does no better", "random_search_wins", failed, finding
    )
    for name, guide in surrogates.items():
        sizes = cosine_steps(search.attack.eps, 4)
        search.climb(rows, search.margin_loss, search.x, sizes, guide)
        failed, text = wins()
        finding = f"An attack with {name} did better than the gradient attacks {text}"
        yield CheckOutcome(
            f"An attack with {name} does no better", "transfer_wins", failed, finding
        )


def is_large_drop(lost: int, images: int) -> bool:
    """Whether a healthy model would hardly ever lose this many images of its sample."""
    if lost <= HEALTHY_DROP * images:
        return False
    from scipy.special import bdtrc  # takes half a second, which a healthy model need not pay

    return bool(bdtrc(lost - 1, images, HEALTHY_DROP) < FALSE_ALARMS)


def _drop(search: Search, right_under_pgd: Tensor) -> CheckOutcome:
    lost, total = int((right_under_pgd * ~search.is_left(search.all)).sum()), len(search.y)
    return CheckOutcome(
        "Stronger attacks break only a few more images",
        "large_drop",
        is_large_drop(lost, total),
        f"Short attacks of other kinds broke {lost} more of the {total} images than PGD.",
    )
