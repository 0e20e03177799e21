"""Reads a value as the type that its key declares, or says why it cannot be."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ...settings import did_you_mean
from ..errors import InputError, naming, shown
from ..files.scalars import BOOLEANS, Unquoted, inferred, is_null
from ..files.yaml_file import parse_yaml

_SHORT_BOOLEANS = {"t": True, "y": True, "1": True, "f": False, "n": False, "0": False}
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a mapping",
    list: "a list",
    str: "text",
}
_NO_FIT = object()


class Reference:
    """The type of a key that names code. Its value stays as written until `calls.resolve` reads it."""


def from_words(words: Sequence[Unquoted], hint: Any) -> Any:
    """What a YAML file would hold for the words that follow a flag."""
    kinds = _kinds(hint)
    if not words:
        if bool not in kinds:
            raise InputError("this flag needs a value.")
        return Unquoted("true")
    # A lone regular expression may start with a bracket too, so only a word that also ends with one is YAML.
    structured = kinds.keys() & {list, dict, Reference}
    values = [parse_yaml(word) if structured and word[:1] + word[-1:] in ("[]", "{}") else word for word in words]
    if len(values) > 1 and list not in kinds:
        raise InputError(f"this flag takes one value, not {len(words)}: {shown(words)}. Quote text that has spaces.")
    return values if len(values) > 1 else values[0]


def convert(value: Any, hint: Any, choices: Collection[str] = ()) -> Any:
    """`value` as `hint` declares it. Text must be among `choices`, if there are any."""
    kinds = _kinds(hint)
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, Enum):
            choices = [member.value for member in kind]
    if choices and isinstance(value, str) and value in choices and list not in kinds:
        return str(value)
    # `none` is a name like any other where free text is allowed.
    says_none = isinstance(value, str) and value.lower() == "none" and value not in choices
    if NoneType in kinds and (is_null(value) or (says_none and (choices or str not in kinds))):
        return None
    if is_null(value) and not (str in kinds and value == ""):
        raise InputError("it has no value. Give one, or remove the key.")
    for kind, full_hint in kinds.items():
        if kind is list and (isinstance(value, list) or str not in kinds):
            items = value if isinstance(value, list) else [value]
            return [convert(item, (*get_args(full_hint), Any)[0], choices) for item in items]
        if (converted := _as_kind(value, kind, alone=str not in kinds)) is not _NO_FIT:
            return converted
    if isinstance(value, str) and choices:
        if value in choices:
            return str(value)
        raise InputError(f"expected one of {', '.join(choices)}, not {shown(value)}.{did_you_mean(value, [*choices])}")
    if isinstance(value, str) and str in kinds:
        return str(value)
    wanted = " or ".join(_DESCRIPTIONS[kind] for kind in kinds if kind in _DESCRIPTIONS) or "a mapping"
    comma = " Write a decimal with a point." if float in kinds and "," in str(value) else ""
    raise InputError(f"expected {wanted}, not {shown(value)}.{comma}")


def build_dataclass(cls: Any, entries: Mapping[str, Any]) -> Any:
    hints = get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    values = {}
    if unknown := [key for key in entries if key not in fields]:
        raise InputError(" ".join(f"unknown key {shown(key)}.{did_you_mean(key, [*fields])}" for key in unknown))
    for key, value in entries.items():
        with naming(key):
            values[str(key)] = convert(value, hints[key])
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"an entry lacks the key {name!r}.")
    return cls(**values)


def _kinds(hint: Any) -> dict[Any, Any]:
    """Each member of a union, under its bare class: `list[str] | None` has `list` and `NoneType`."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    members = tuple(type(get_args(item)[0]) if get_origin(item) is Literal else item for item in members)
    return {get_origin(member) or member: member for member in members}


def _as_kind(value: Any, kind: Any, alone: bool) -> Any:
    if kind is Any:
        return inferred(value)
    if kind is Reference:
        return value
    if isinstance(value, dict):
        if dataclasses.is_dataclass(kind):
            return build_dataclass(kind, value)
        return inferred(value) if kind is dict else _NO_FIT
    if not isinstance(value, str):
        return _NO_FIT
    if kind is bool:
        return (BOOLEANS | _SHORT_BOOLEANS if alone else BOOLEANS).get(value.strip().lower(), _NO_FIT)
    if kind is dict and value.startswith("{"):
        return _as_kind(parse_yaml(value), dict, alone)
    return _as_number(value, kind) if kind in (int, float) else _NO_FIT


def _as_number(text: str, kind: type) -> Any:
    try:
        number = float(text.lower().replace(".inf", "inf"))
    except ValueError:
        return _NO_FIT
    if kind is float:
        return _NO_FIT if math.isnan(number) else number
    if not number.is_integer():
        return _NO_FIT
    # A long seed would lose digits as a float.
    return int(text) if text.strip().isdecimal() else int(number)
