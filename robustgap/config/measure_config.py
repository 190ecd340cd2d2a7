"""Which measures to compute, and on which examples."""

from dataclasses import dataclass
from functools import cached_property

from robustgap.config.component import Component
from robustgap.config.identity import fingerprint
from robustgap.config.recipe import Attack
from robustgap.config.schema import NonNegativeInt, PositiveInt

ERRORS = "errors"  # the measure that gives the errors and the gap. It is always computed.


@dataclass(frozen=True)
class Sampling:
    """One seeded subset of the training split. Costly measures use its first `few_examples`."""

    examples: PositiveInt = 5000
    few_examples: PositiveInt = 1000
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class MeasureConfig:
    measures: dict[str, Component]
    attack: Attack
    sampling: Sampling = Sampling()

    def key(self, name: str) -> str:
        """The hash of all settings that decide one measure's value, for given weights and data."""
        return self._keys[name]

    @cached_property
    def _keys(self) -> dict[str, str]:
        # The errors use the complete splits, so they stay valid when the sample size changes.
        return {
            name: fingerprint(
                [measure, self.attack, self.sampling.seed if name == ERRORS else self.sampling]
            )
            for name, measure in self.measures.items()
        }
