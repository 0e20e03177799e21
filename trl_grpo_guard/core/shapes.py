"""Builds a dataclass from stored JSON. A file that parses can still hold anything."""

from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
# What reading plain values raises where they are not as expected.
WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def from_stored(cls: type[T], stored: Any) -> T:
    """Raises `ValueError` unless each field is there and of its declared type."""
    return _adapter(cls).validate_python([stored])[0]  # type: ignore[arg-type]


@cache
def _adapter(cls: Any) -> Any:
    import pydantic  # A run that reads nothing back never needs it.

    # pydantic takes a config for a list of dataclasses, and not for one.
    return pydantic.TypeAdapter(list[cls], config=pydantic.ConfigDict(extra="forbid"))
