"""The order of the audit's checks and attacks, and which flag calls for which attack."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustgap.attacks import Attack, Network, input_gradient, uniform_start
from robustgap.attacks.gradient_attacks import (
    QUICK,
    STANDARD,
    attack_classes,
    attack_smoothly,
    run_pgd,
)
from robustgap.attacks.label_search import points_of_doubt, search_by_labels
from robustgap.attacks.masking_checks import check_masking
from robustgap.attacks.random_search import search_while_it_gains
from robustgap.attacks.repaired_gradients import repaired
from robustgap.attacks.search import DRAWS, Guide, Search, Victim, share_right
from robustgap.errors import Refusal
from robustgap.external.input_checks import input_warnings
from robustgap.external.model_outputs import is_random
from robustgap.measures.model_copies import ModelCopies
from robustgap.measures.probe import Probe
from robustgap.measures.strong_attacks import attack_with
from robustgap.progress import reporter
from robustgap.store.audits import CheckOutcome

CLEAN, PGD, CLASSES = "no attack", "PGD-10", "closest classes"
SURROGATE, REPAIRED, AVERAGED = "your surrogate", "repaired gradients", "averaged gradients"
SQUARE, LABELS, AUTOATTACK = "random search", "search by labels", "AutoAttack"
CHECKS, VERIFICATION = "checks", "verification"
# The stages that can break an image. Stored results hold indices into it, so only append.
ATTACKS = CLEAN, PGD, CLASSES, SURROGATE, REPAIRED, AVERAGED, SQUARE, AUTOATTACK, LABELS

QUERIES = {"quick": 300, "standard": 6300, "full": 6300}  # at most, if the gradients are masked
CHECKED_IMAGES = 48
CHUNK_BATCHES = 4  # so that the images that are left still fill a batch

NO_GRADIENT = (
    "warning: No gradient reaches the model's input, and none could be rebuilt. A search without "
    "gradients is weak on large images, so the figure may be far too high. Give a similar model "
    "with gradients as `surrogate`."
)


@dataclass(frozen=True)
class Outcomes:
    """What the audit found for each image, on the CPU.

    `clean`, `pgd` and `robust` are 1 if the image is right and 0 if not, or a share of the draws.
    """

    label: Tensor
    clean: Tensor
    pgd: Tensor
    robust: Tensor
    clean_prediction: Tensor
    prediction: Tensor  # for `adversarial`
    broken_by: Tensor  # an index into ATTACKS, or -1
    adversarial: Tensor
    passes: dict[str, int]  # by stage, for all these images

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        tensors = (name for name in vars(parts[0]) if name != "passes")
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in tensors}
        return cls(**joined, passes=dict(sum((Counter(part.passes) for part in parts), Counter())))


def percent_right(right: Tensor) -> float:
    return 100 * float(right.double().mean())


class Auditor:
    """Checks a probe's model on a sample of the test images, and then attacks any of its images."""

    def __init__(
        self, probe: Probe, effort: str = "standard", surrogate: nn.Module | None = None
    ) -> None:
        self.probe, self.effort = probe, effort
        self.notes = list(probe.notes)
        self.checks: list[CheckOutcome] = []
        self.report = reporter("audit")
        with probe.seeded("audit"):
            self.victim = Victim(probe.model, probe.networks.fast, probe.batch_size)
            with self.victim.running(CHECKS):
                self._look_at_model(probe.networks.x)
                self.surrogates = dict(self._surrogates(surrogate, probe.networks.x))

    def _look_at_model(self, x: Tensor) -> None:
        if not self.probe.built_in and is_random(self.victim.exact, x):
            self.victim.draws = DRAWS
        try:
            input_gradient(self.victim.exact, x, lambda logits: logits[:, 0])
        except torch.OutOfMemoryError:
            raise
        except Exception:  # anyone's code can raise anything
            self.victim.differentiable = False

    def _surrogates(self, surrogate: nn.Module | None, x: Tensor) -> Iterator[tuple[str, Guide]]:
        if surrogate is not None:
            yield SURROGATE, Guide(self.victim.counted(self._copy_of(surrogate, x), plain=True))
        if not self.probe.built_in:
            network = repaired(self.victim.exact, self.victim.differentiable)
            network = self.victim.counted(network, plain=True)
            # It fails if the model's code is not made of torch operations that have a gradient.
            with suppress(Exception):
                if self._has_other_gradient(network, x):
                    yield REPAIRED, Guide(network)

    def _has_other_gradient(self, network: Network, x: Tensor) -> bool:
        # Unequal weights, because the logits may have a constant sum.
        weights = torch.arange(self.probe.classes, device=x.device).float().cos()
        point = (x + 0.01 * torch.rand_like(x)).clamp(0.001, 0.999)
        directions = []
        for one in self.victim.exact, network:
            with self.probe.seeded("the same draw"):
                gradient = input_gradient(one, point, lambda logits: logits @ weights)
            directions.append(F.normalize(gradient.flatten(1).double(), eps=1e-300))
        return not (directions[0] - directions[1]).norm(dim=1).mean() < 0.05

    def _copy_of(self, surrogate: nn.Module, x: Tensor) -> nn.Module:
        if not isinstance(surrogate, nn.Module):
            raise Refusal(f"surrogate must be a torch.nn.Module, not a {type(surrogate).__name__}.")
        try:
            copies = ModelCopies(surrogate, x, "fp32", self.probe.classes)
        except Refusal as error:
            raise Refusal(f"The surrogate cannot be used. {error}") from None
        if copies.classes != self.probe.classes:
            raise Refusal(
                f"The surrogate has {copies.classes:,} logits, but the model has "
                f"{self.probe.classes:,}. Give a surrogate for the same classes."
            )
        return copies.model

    def check(self, images: int = CHECKED_IMAGES, thorough: bool = True) -> Outcomes:
        """Fill `checks`, from the first `images` of the shuffled test images. Do this first."""
        index = self.probe.order("test")[:images]
        before = Counter[str]()
        with self.probe.seeded("audit checks"), self.victim.running(CHECKS):
            search = self._search(*self.probe.test.batch(index), self.probe.attack)
            start = self.probe.starts("test", index)[0]
            logits = run_pgd(search, start, may_stop=search.is_left(search.all))
            self.checks = check_masking(search, start, logits, self.surrogates, thorough)
            if self.flags and self.victim.draws == 1 and self._has_random_labels():
                self.victim.draws = DRAWS
                return self.check(images, thorough)
            self.notes += [
                f"warning: PGD's figure cannot be trusted ({check.flag}). {check.finding}"
                for check in self.checks
                if check.failed
            ]
            if not (self.victim.differentiable or self.surrogates):
                self.notes.append(NO_GRADIENT)
            return self._outcomes(search, share_right(logits, search.y), before)

    def _has_random_labels(self) -> bool:
        """A model that gives only a label, such as a vote, shows its noise only where in doubt."""
        return is_random(self.victim.exact, points_of_doubt(self.victim, self.probe.networks.x))

    def check_inputs(self) -> None:
        """Note each sign that the model and the data do not belong together."""
        probe = self.probe
        with probe.seeded("input checks"), self.victim.running(CHECKS):
            warnings = input_warnings(self.victim.fast, probe.train, probe.test, probe.batch_size)
            self.notes += [f"warning: {text}" for _, text in warnings]

    @property
    def flags(self) -> list[str]:
        return list(dict.fromkeys(check.flag for check in self.checks if check.failed))

    def chunks(self, split: str) -> list[slice]:
        size, count = CHUNK_BATCHES * self.probe.batch_size, len(getattr(self.probe, split))
        return [slice(first, min(first + size, count)) for first in range(0, count, size)]

    def attack(self, split: str, chunk: slice) -> Outcomes:
        """Audit one of `chunks(split)`. The result does not depend on the other chunks."""
        images, before = getattr(self.probe, split), Counter(self.victim.passes)
        place = f"{split} images {chunk.start + 1:,} to {chunk.stop:,} of {len(images):,}"
        self.victim.report = lambda stage: self.report(f"{place}, {stage}")
        with self.probe.seeded(f"audit {split} {chunk.start}"):
            with self.victim.running(CLEAN):
                x, y = images.batch(chunk)
                search = self._search(x, y, self.probe.attack)
            index = torch.arange(chunk.start, chunk.stop)
            pgd = self._run(search, self.probe.starts(split, index)[0], self.effort)
            return self._outcomes(search, pgd, before)

    def accuracy_at(self, eps_values: Sequence[float], images: int = 200) -> list[float]:
        """The robust accuracy of a sample of the test images at each eps, with `effort=quick`."""
        x, y = self.probe.test.sample(images, self.probe.sampling.seed).batch(slice(None))
        radii = sorted(eps_values)
        right = torch.zeros(len(radii), len(y))

        def bisect(rows: Tensor, low: int, high: int) -> None:
            """An image that is broken stays so at a larger eps, and the reverse for a survivor."""
            if low == high or not len(rows):
                return
            eps = radii[middle := (low + high) // 2]
            self.victim.report = lambda stage: self.report(f"eps {eps:.3g}, {stage}")
            attack = Attack.of(eps, norm=self.probe.attack.norm)
            with self.probe.seeded("audit curve"), self.victim.running("eps curve"):
                search = self._search(x[rows], y[rows], attack)
                pgd = self._run(search, uniform_start(search.x, attack, None), "quick")
                right[low : middle + 1, rows] = left = self._outcomes(search, pgd, Counter()).robust
            bisect(rows[left < 1], low, middle)
            bisect(rows[left > 0], middle + 1, high)

        bisect(torch.arange(len(y)), 0, len(radii))
        accuracy = dict(zip(radii, map(percent_right, right.cummin(0).values), strict=True))
        return [accuracy[eps] for eps in eps_values]

    def _search(self, x: Tensor, y: Tensor, attack: Attack) -> Search:
        search = Search(self.victim, x, y, attack, self.probe.sampling.seed)
        if not search.clean.amax(2).isfinite().all():
            raise Refusal(
                "The model's outputs are not finite, so it makes no predictions to audit."
            )
        return search

    def _run(self, search: Search, start: Tensor, effort: str) -> Tensor:
        """Run the attacks that the flags call for. Returns which images are right under PGD."""
        victim, running, flags = self.victim, self.victim.running, set(self.flags)
        if search.attack.eps == 0:
            return share_right(search.clean, search.y)
        # The last round's many steps gain less than the draws of a random model differ.
        rounds = QUICK if effort == "quick" else STANDARD if victim.draws == 1 else STANDARD[:-1]
        is_masked = bool(flags - {"random_output"})
        with running(PGD):
            # Where gradients mislead, PGD can make a wrong image right again.
            logits = run_pgd(search, start, torch.full_like(search.y, not flags, dtype=torch.bool))
        # A guide with better gradients goes first, because it leaves less for the others.
        for name, guide in self.surrogates.items() if flags else ():
            with running(name):
                attack_classes(search, rounds, guide)
        if victim.differentiable:
            with running(CLASSES):
                attack_classes(search, rounds, after_pgd=logits)
        for name, guide in () if flags else self.surrogates.items():
            with running(name):
                attack_classes(search, QUICK, guide)
        if victim.differentiable and is_masked:
            with running(AVERAGED):
                attack_smoothly(search, rounds[:2])
        # A gradient may be missing on too few images for the checks' sample to show it.
        masked = search.blind | is_masked
        with running(SQUARE):
            search_while_it_gains(search, search.left(masked), 100, QUERIES[effort] // victim.draws)
            if not flags and effort != "quick":
                is_near = search.reach(search.score, search.clean_score) >= 0.85
                search_while_it_gains(search, search.left(is_near), 40, 600)
        with running(LABELS):
            unmoved = search.left(masked & (search.score <= search.clean_score))
            classes = 2 if effort == "quick" else 4
            search_by_labels(search, unmoved, classes, 2 * QUERIES[effort] // victim.draws)
        if effort == "full" and len(rows := search.left()):
            with running(AUTOATTACK):
                x, y = search.x[rows], search.y[rows]
                points = attack_with("autoattack", self.probe, "audit", x, y, self.victim.fast)
                search.offer(rows, search.ball(rows).project(points))
        return share_right(logits, search.y)

    def _outcomes(self, search: Search, pgd: Tensor, passes_before: Counter[str]) -> Outcomes:
        with self.victim.running(VERIFICATION):
            adversarial, logits = search.witnesses()
        robust = share_right(logits, search.y)
        stages = torch.tensor([ATTACKS.index(s) if s in ATTACKS else 0 for s in search.stages])
        return Outcomes(
            label=search.y.cpu(),
            clean=share_right(search.clean, search.y).cpu(),
            pgd=pgd.cpu(),
            robust=robust.cpu(),
            clean_prediction=search.clean.mean(0).argmax(1).cpu(),
            prediction=logits.mean(0).argmax(1).cpu(),
            broken_by=stages[search.found_by.cpu()].masked_fill(robust.cpu() == 1, -1),
            adversarial=adversarial.cpu(),
            passes=dict(self.victim.passes - passes_before),
        )
