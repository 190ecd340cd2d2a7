"""Upper limits, far above real use. They make a slip of the keyboard fail at once."""

from robustgap.errors import Refusal

GRID_CELLS = 200_000
SWEEP_JOBS = 10_000  # also the levels of one range(...)
EPOCHS = 100_000
WEIGHTS = 5 * 10**9  # of a built-in model
RESAMPLES = 100_000
TABLE_ROWS = 1_000_000
TABLE_BYTES = 500 * 10**6
NAME_BYTES = 255  # as in most file systems


def check(count: int, limit: int, what: str, remedy: str) -> None:
    """`what` has a {} for the count."""
    if count > limit:
        raise Refusal(f"{what.format(f'{count:,}')}, and the limit is {limit:,}. {remedy}")
