"""The errors that commands print as a message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or else lists them."""
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, n=1)
    if close:
        return f"Did you mean '{by_lower[close[0]]}'?"
    return (
        f"Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else "There are none."
    )


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def one_line(error: BaseException) -> str:
    """An error's cause, short enough to list and to group by."""
    first = first_line(error)
    return first if isinstance(error, Refusal) else f"{type(error).__name__}: {first}"
