"""The errors that commands print as a message, with no traceback."""

import errno
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class Refusal(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class LaterVersion(Refusal):
    """A stored file that only a later release can read. Nothing is wrong with the file."""


class UnknownColumn(Refusal):
    """A setting names a column that the table does not have."""


@cache
def warn_once(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that suggests the option closest to `word`, or else lists all options."""
    by_lower = {name.lower(): name for name in options}
    if close := get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[close[0]]}'?"
    names = ", ".join(sorted(by_lower.values()))
    return f"Choose from: {names}." if by_lower else "There are none."


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def one_line(error: BaseException) -> str:
    """An error in one line, so that failed runs can be listed and grouped by their cause."""
    first = first_line(error)
    return first if isinstance(error, Refusal) else f"{type(error).__name__}: {first}"
