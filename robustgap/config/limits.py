"""Upper limits, far above real use. They make a slip of the keyboard fail at once."""

from robustgap.errors import Refusal

GRID_CELLS = 200_000
SWEEP_JOBS = 10_000
EPOCHS = 100_000
WEIGHTS = 5 * 10**9  # of a built-in model
RESAMPLES = 100_000
TABLE_ROWS = 1_000_000
TABLE_BYTES = 10**9
NAME_BYTES = 100


def check(count: float, limit: int, what: str, remedy: str) -> None:
    """`what` has a {} for the count."""
    if count > limit:
        raise Refusal(f"{what.format(f'{count:,.0f}')}, and the limit is {limit:,}. {remedy}")
