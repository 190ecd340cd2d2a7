"""Checks on settings. Each returns the value in its proper type, or refuses."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from robustgap.errors import Refusal, suggest

Settings = dict[str, Any]


def number(key: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite number of at least 0. Text such as `8/255` is read as a fraction."""
    try:
        result = float(parse_fraction(value))
    except (TypeError, ValueError):
        result = math.nan
    if isinstance(value, bool) or not 0 <= result < below or (positive and result == 0):
        least = "above 0" if positive else "of 0 or more"
        most = "" if below == math.inf else f" and below {below:g}"
        raise Refusal(f"{key}={value} cannot be used: give a finite number {least}{most}.")
    return result


def parse_fraction(value: Any) -> Any:
    """The number that text such as `8/255` stands for. Anything else comes back unchanged."""
    if isinstance(value, str) and value.count("/") == 1:
        top, bottom = value.split("/")
        try:
            return float(Fraction(top) / Fraction(bottom))
        except (ValueError, ZeroDivisionError):
            pass
    return value


def whole(key: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise Refusal(f"{key}={value} cannot be used: give a whole number of {least} or more.")
    return value


def optional_whole(key: str, value: Any, *, least: int = 1) -> int | None:
    return None if value is None else whole(key, value, least=least)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise Refusal(f"{key}={value} cannot be used: give true or false.")
    return value


def choice(key: str, value: Any, options: Sequence[str]) -> str:
    text = str(value).lower()
    if text not in options:
        raise Refusal(f"{key}={value} is not known. {suggest(text, options)}")
    return text


def group(key: str, node: Any, allowed: Collection[str] | None = None) -> Settings:
    """A group of settings, refused if it has a key that would be ignored."""
    if not isinstance(node, dict):
        raise Refusal(f"{key} must be a group of settings, not {node}.")
    for name in node:
        if allowed is not None and name not in allowed:
            raise Refusal(f"There is no setting '{key}.{name}'. {suggest(str(name), allowed)}")
    return node


def path(value: Any) -> Path:
    return Path(str(value)).expanduser().absolute()
