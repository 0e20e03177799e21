"""Unquoted values. They stay text until it is known what their key expects."""

import re
from typing import Any

NULLS = ("", "~", "null")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_WHOLE = r"[-+]?(0|[1-9][0-9_]{0,30})"
_DECIMAL = re.compile(rf"({_WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?")
_SPECIAL_FLOATS = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}


class Unquoted(str):
    """A bare YAML scalar or a word on the command line: `no` is a choice for one key and false for another."""


def as_number(text: str) -> int | float | None:
    """The number that `text` spells, if any. `1e-6` is one; `007` and `12:30` are not."""
    try:
        if re.fullmatch(_WHOLE, text):
            return int(text)
        if _DECIMAL.fullmatch(text) or text.lower() in _SPECIAL_FLOATS:
            return float(_SPECIAL_FLOATS.get(text.lower(), text))
    except ValueError:
        pass
    return None


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and value.lower() in NULLS)


def inferred(value: Any) -> Any:
    """`value` with each unquoted scalar read by its look, for places that declare no type."""
    if isinstance(value, dict):
        return {_inferred_key(key): inferred(item) for key, item in value.items()}
    if isinstance(value, list):
        return [inferred(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if is_null(value):
        return None
    if value.lower() in BOOLEANS:
        return BOOLEANS[value.lower()]
    number = as_number(value)
    return str(value) if number is None else number


def _inferred_key(key: str) -> str | int:
    # Token ids are keys in settings such as logit_bias.
    number = as_number(key) if isinstance(key, Unquoted) else None
    return number if isinstance(number, int) else str(key)
