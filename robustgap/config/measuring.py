"""Which measures to take, and on which examples."""

from dataclasses import dataclass
from functools import cached_property

from robustgap.config.component import Component
from robustgap.config.identity import fingerprint
from robustgap.config.recipe import Attack

ERRORS = "errors"
"""The measure that is always taken: the errors and the gap."""


@dataclass(frozen=True)
class Sampling:
    """One seeded subset of the training split. Costly measures take its first `few_examples`."""

    examples: int = 5000
    few_examples: int = 1000
    seed: int = 0


@dataclass(frozen=True)
class Measuring:
    measures: dict[str, Component]
    attack: Attack
    sampling: Sampling = Sampling()

    def key(self, name: str) -> str:
        """The hash of all that decides one measure's value on given weights and data."""
        return self._keys[name]

    @cached_property
    def _keys(self) -> dict[str, str]:
        # The errors use whole splits, so they outlive a change of sample size.
        return {
            name: fingerprint(
                [measure, self.attack, self.sampling.seed if name == ERRORS else self.sampling]
            )
            for name, measure in self.measures.items()
        }
