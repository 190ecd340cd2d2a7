"""Counts and lists in sentences."""

from collections.abc import Iterable


def many(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(words: Iterable[str], most: int = 8) -> str:
    """'a, b and c', cut short after `most`."""
    words = list(words)
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
