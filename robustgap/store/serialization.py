"""Convert dataclasses to JSON and back. Reading never imports anything that the JSON names."""

import dataclasses
import types
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")


class UnknownKey(Exception):
    """The record has a value for a field that this release does not have."""


def to_record(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: to_record(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_record(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_record(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def from_record(kind: type[T], record: Any) -> T:
    """Rebuild a dataclass. Raises TypeError if the record does not have its structure."""
    return _convert(kind, record)


_hints = cache(get_type_hints)


def _convert(kind: Any, value: Any) -> Any:
    if value is None or type(value) is kind:
        return value
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (types.UnionType, Union):
        return _convert(arguments[0], value)
    if origin is tuple:
        return tuple(_convert(arguments[0], item) for item in value)
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in dict(value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        fields = {}
        for key, item in dict(value).items():
            if key in hints:
                fields[key] = _convert(hints[key], item)
            elif item is not None:  # a new key is null where it changes nothing
                raise UnknownKey(key)
        return kind(**fields)
    return Path(value) if kind is Path else value
