"""A local prompt file as columns."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, naming
from .csv_rows import comparable, parse_csv_rows
from .json_rows import parse_json_rows
from .text import read_text

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Table:
    """Attributes:
    columns: The values by column, `None` where a row lacks the key.
    places: Where each row stands in the file, such as `line 3`.
    """

    columns: dict[str, list[Any]]
    places: list[str]


def read_table(path: Path, expected: Collection[str] = ("prompt",), as_written: bool = False) -> Table:
    """Read CSV or JSON. A column that differs from an `expected` name only in case or spacing gets that name."""
    with naming(path, OSError):
        text = read_text(path)
        is_csv = path.suffix.lower() in CSV_SUFFIXES
        rows = parse_csv_rows(text, expected, as_written) if is_csv else parse_json_rows(text)
        if not rows:
            raise InputError("the file has no rows of data.")
        names = list(dict.fromkeys(name for row in rows.values() for name in row))
        renamed = respellings(names, expected)
        columns = {renamed.get(name, name): [row.get(name) for row in rows.values()] for name in names}
        return Table(columns, list(rows))


def respellings(present: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """For each expected name that is missing, the column that spells it otherwise."""
    renamed = {}
    for wanted in expected:
        matches = [name for name in present if comparable(name) == comparable(wanted) and name not in expected]
        if wanted not in present and len(matches) > 1:
            raise InputError(f"the columns {matches[0]!r} and {matches[1]!r} could both be {wanted!r}. Rename one.")
        if wanted not in present and matches:
            renamed[matches[0]] = wanted
    return renamed
