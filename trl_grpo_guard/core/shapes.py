"""Builds a dataclass from stored JSON. A file that parses can still hold anything."""

from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
# What reading plain values raises where they are not as expected.
WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_hints_of = cache(get_type_hints)


def from_stored(cls: type[T], stored: Any) -> T:
    """Raises `ValueError` unless each field is there and of its declared type."""
    return cast(T, _as(cls, stored))


def _as(hint: Any, value: Any) -> Any:
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):  # All are optional values.
        return None if value is None else _as(arguments[0], value)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        try:
            return kind(**{name: _as(_hints_of(kind)[name], item) for name, item in value.items()})
        except (KeyError, TypeError) as error:
            raise ValueError(f"these are not the fields of a {kind.__name__}: {error}") from None
    if kind is list and isinstance(value, list):
        return [_as(arguments[0], item) for item in value]
    if kind is dict and isinstance(value, dict):
        return {name: _as(arguments[1], item) for name, item in value.items()}
    if kind is Literal:  # A later release may add a choice.
        fits = isinstance(value, str)
    elif kind in (bool, int, float):  # A float that is not finite is stored as null.
        fits = isinstance(value, int | float) or (value is None and kind is float)
    else:
        fits = kind is Any or isinstance(value, kind)
    if not fits:
        raise ValueError(f"expected {getattr(kind, '__name__', kind)}, not {type(value).__name__}")
    return value
