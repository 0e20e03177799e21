"""Rows from JSONL, or from a JSON array. Either may stand under either extension."""

import json
from typing import Any

from ..errors import InputError, shown

_KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}
_WHITESPACE = " \t\n\xa0\ufeff"


def parse_json_rows(text: str) -> dict[str, dict[str, Any]]:
    """The rows, each under its place in the file, such as `line 3`."""
    values = _top_level_values(text)
    if len(values) == 1 and (items := _wrapped_rows(values[0][1])) is not None:
        placed = [(f"record {number}", item) for number, item in enumerate(items, 1)]
    else:
        placed = [(f"line {line}", value) for line, value in values]
    rows: dict[str, dict[str, Any]] = {}
    for place, row in placed:
        if not isinstance(row, dict):
            raise InputError(f'{place} must be an object such as {{"prompt": "..."}}, not {shown(row)}.')
        if place in rows:
            raise InputError(f"{place} holds several objects. Put each on a line of its own.")
        rows[place] = row
    _require_one_kind_per_column(rows)
    return rows


def _top_level_values(text: str) -> list[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    values, position, line = [], 0, 1
    while position < len(text):
        end = position + 1
        if text[position] not in _WHITESPACE:
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                raise InputError(_explain(error, line)) from None
            except RecursionError:
                raise InputError(f"line {line} is nested too deeply.") from None
            except ValueError as error:
                raise InputError(f"line {line}: {error}") from None
            values.append((line, value))
        line += text.count("\n", position, end)
        position = end
    return values


def _explain(error: json.JSONDecodeError, first_line: int) -> str:
    rest = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    if rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif rest.startswith(",") or (error.doc[: error.pos].rstrip().endswith(",") and rest.startswith(("}", "]"))):
        cause = "there is a comma too many"
    else:
        cause = f"{error.msg.removesuffix(' at')} at {shown(rest) if rest else 'the end of the line'}"
    start = f" The value starts on line {first_line}." if first_line != error.lineno else ""
    return f"line {error.lineno}, column {error.colno} is not valid JSON: {cause}.{start}"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise InputError(f"the key {shown(next(key for key in keys if keys.count(key) > 1))} is a duplicate.")
    return row


def _wrapped_rows(value: Any) -> list[Any] | None:
    """The items of `[...]` or of `{"data": [...]}`. A lone row that holds a chat is neither."""
    if isinstance(value, dict) and len(value) == 1:
        (items,) = value.values()
        are_rows = isinstance(items, list) and all(isinstance(item, dict) and "role" not in item for item in items)
        return items if are_rows else None
    return value if isinstance(value, list) else None


def _require_one_kind_per_column(rows: dict[str, dict[str, Any]]) -> None:
    first: dict[str, tuple[str, str]] = {}
    for place, row in rows.items():
        for column, value in row.items():
            if value is None:
                continue
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise InputError(f"{place}: the number in {column!r} does not fit 64 bits. Put it in quotes.")
            kind, first_place = first.setdefault(column, (_KINDS[type(value)], place))
            if kind != _KINDS[type(value)]:
                raise InputError(
                    f"{column!r} is {kind} in {first_place} but {_KINDS[type(value)]} in {place} ({shown(value)}). "
                    "Write the whole column in one way."
                )
