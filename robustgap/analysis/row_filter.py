"""Row filters such as `converged and lr < 0.1`. They are parsed here, never run as code."""

import operator
import re
from collections import deque

import pandas as pd

from robustgap.analysis.columns import levels, require
from robustgap.errors import Refusal, suggest

_OPERATORS = {
    **{"==": operator.eq, "=": operator.eq, "!=": operator.ne},
    **{"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt},
}
_QUOTES = "\"'`"
_KEYWORDS = ("and", "or", "not")
_TOKEN = re.compile(
    r""""[^"]*"|'[^']*'|`[^`]*`|[=!<>]=|[=<>()]|(?:[^\s"'`=!<>()]|\(PGD\))+|\S""", re.I
)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def filter_rows(table: pd.DataFrame, expression: str) -> pd.Series:
    """Whether each row passes. An empty cell equals no number, and is neither above nor below."""
    tokens = deque(_TOKEN.findall(expression))
    try:
        result = _either(table, tokens)
        if tokens:
            raise SyntaxError
    except (SyntaxError, IndexError, RecursionError):
        raise Refusal(
            f"Cannot read where={expression!r}. Write true-or-false columns and comparisons "
            "such as lr < 0.1 or method == trades, joined by 'and' and 'or'."
        ) from None
    return result.fillna(False).astype(bool)


def _take(tokens: deque[str], word: str) -> bool:
    return bool(tokens and tokens[0].lower() == word and tokens.popleft())


def _either(table: pd.DataFrame, tokens: deque[str]) -> pd.Series:
    result = _both(table, tokens)
    while _take(tokens, "or"):
        result = result | _both(table, tokens)
    return result


def _both(table: pd.DataFrame, tokens: deque[str]) -> pd.Series:
    result = _term(table, tokens)
    while _take(tokens, "and"):
        result = result & _term(table, tokens)
    return result


def _term(table: pd.DataFrame, tokens: deque[str]) -> pd.Series:
    if _take(tokens, "not"):
        return ~_term(table, tokens)
    if _take(tokens, "("):
        result = _either(table, tokens)
        if not _take(tokens, ")"):
            raise SyntaxError
        return result
    name = _phrase(tokens)
    if tokens and tokens[0] == "(":
        raise SyntaxError
    column = table[require(name, table.columns, "in where")]
    if tokens and tokens[0] in _OPERATORS:
        return _compare(column, tokens.popleft(), _phrase(tokens))
    truth = _truth(column)
    if truth is None:
        raise Refusal(f"where: '{name}' is not a true-or-false column. Compare it with a value.")
    return truth


def _phrase(tokens: deque[str]) -> str:
    """A name or a value: quoted, or bare words up to the next operator or keyword."""
    if tokens[0][0] in _QUOTES and len(tokens[0]) > 1:
        return tokens.popleft()[1:-1]
    words = []
    while tokens and tokens[0][0] not in _QUOTES + "=!<>()" and tokens[0].lower() not in _KEYWORDS:
        words.append(tokens.popleft())
    if not words:
        raise SyntaxError
    return " ".join(words)


def _truth(column: pd.Series) -> pd.Series | None:
    words = levels(column).str.lower()
    return words.map(_TRUTH).astype("boolean") if set(words) <= {"", *_TRUTH} else None


def _compare(column: pd.Series, sign: str, value: str) -> pd.Series:
    compare = _OPERATORS[sign]
    equality = sign in ("==", "=", "!=")
    truth = _truth(column)
    if equality and truth is not None and value.lower() in _TRUTH:
        return compare(truth, _TRUTH[value.lower()]).fillna(sign == "!=")
    words = levels(column)
    if equality and not value:
        return compare(words, "").astype("boolean")
    numbers = pd.Series([parse_number(word) for word in words], index=column.index, dtype="Float64")
    if (numbers.notna() | (words == "")).all():
        if (bound := parse_number(value)) is None:
            raise Refusal(f"where: '{column.name}' holds numbers, but '{value}' is not one.")
        return compare(numbers, bound).fillna(sign == "!=") if equality else compare(numbers, bound)
    if not equality:
        raise Refusal(f"where: '{column.name}' holds text, so compare it with == or !=.")
    # A slip of the pen would keep the rows that were meant to go, or drop the others.
    if value.casefold() not in set(words.str.casefold()):
        raise Refusal(f"where: no row has {column.name} '{value}'. {suggest(value, set(words))}")
    return compare(words.str.casefold(), value.casefold()).astype("boolean")


def parse_number(word: str) -> float | None:
    top, slash, bottom = word.partition("/")
    try:
        return float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        return None
