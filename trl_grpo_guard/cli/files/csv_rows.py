"""Rows from CSV as spreadsheets export it."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..errors import InputError, shown
from .scalars import as_number

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 20

_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?(?=\n)', re.IGNORECASE)
_TOTALS = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    delimiter: str
    spaced: bool


def comparable(name: str) -> str:
    """A column's name without the differences that people do not see or mean."""
    return unicodedata.normalize("NFKC", name).strip(" \t\n\ufeff\u200b").lower()


def parse_csv_rows(text: str, expected: Collection[str], as_written: bool = False) -> dict[str, dict[str, Any]]:
    """The rows, each under its place in the file. Names are in lower case, and every cell is text.

    Args:
        expected: Column names that tell the header from a title above it.
        as_written: Keep the case of the names, and read a column as numbers when all of its cells are numbers.
    """
    delimiters = DELIMITERS
    if declared := _EXCEL_SEPARATOR.match(text):
        delimiters, text = declared[1], text[declared.end() :]
    header = _find_header(text, delimiters, {comparable(name) for name in expected})
    names = _column_names(header, as_written)
    table = _body(text, header, names)
    # The reader does not say which cells had quotes. With each quote tripled, just those come back starting with one.
    marked = dict(_from_the_header(text.replace('"', '"""'), header))
    columns = {}
    for index, name in names.items():
        quoted = [marked[line][index].startswith('"') for line in table]
        columns[name] = _trimmed([cells[index] for cells in table.values()], quoted, header.cells[index])
    if as_written:
        columns = {name: _typed(cells) for name, cells in columns.items()}
    return {f"line {line}": {name: cells[i] for name, cells in columns.items()} for i, line in enumerate(table)}


def _records(text: str, delimiter: str, spaced: bool, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'line {line} has an unclosed quote, or text after a closing one ({error}). Inside quotes, write "".'
        ) from None


def _find_header(text: str, delimiters: str, expected: set[str]) -> _Header:
    """The first row with the most expected names. Failing those, the first of the rows with the most cells."""
    candidates = []
    for delimiter in delimiters:
        with suppress(InputError):
            for line, cells in islice(_records(text, delimiter, spaced=False, strict=False), HEADER_WITHIN_ROWS):
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                names = {comparable(cell).strip('"') for cell in cells} - {""}
                rank = (len(names & expected), len(names), -line)
                candidates.append((rank, line, delimiter, spaced))
    if not candidates:
        raise InputError("the file has no header row.")
    _, line, delimiter, spaced = max(candidates, key=lambda candidate: candidate[0])
    cells = next(cells for start, cells in _records(text, delimiter, spaced, strict=False) if start >= line)
    return _Header(line, cells, delimiter, spaced)


def _column_names(header: _Header, as_written: bool) -> dict[int, str]:
    names: dict[int, str] = {}
    for index, cell in enumerate(header.cells):
        name = cell.strip() if as_written else comparable(cell)
        if name in names.values():
            raise InputError(f"the header on line {header.line} has the column {shown(name)} twice.")
        if name:
            names[index] = name
    return names


def _from_the_header(text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """A title may hold stray quotes, so strict reading starts at the header."""
    rest = "\n" * (header.line - 1) + text.split("\n", header.line - 1)[-1]
    return _records(rest, header.delimiter, header.spaced, strict=True)


def _body(text: str, header: _Header, names: dict[int, str]) -> dict[int, list[str]]:
    header_names = [comparable(header.cells[index]) for index in names]
    table = {}
    for line, cells in _from_the_header(text, header):
        # A first column with no name is the index that pandas writes.
        stray = [cell for index, cell in enumerate(cells) if index and index not in names and cell.strip()]
        if stray:
            raise InputError(
                f"line {line} has a cell, {shown(stray[0])}, that the header on line {header.line} does not name. "
                f"Name its column, or put quotes around text that holds {header.delimiter!r}."
            )
        if len(cells) <= max(names):
            raise InputError(
                f"line {line} has {len(cells)} of the {max(names) + 1} cells that the header on line {header.line} "
                f"names: {shown(header.delimiter.join(cells))}. Complete the line or remove it."
            )
        if any(comparable(cells[index]) != name for index, name in zip(names, header_names, strict=True)):
            table[line] = cells
    last = max(table, default=None)
    if last and _TOTALS.fullmatch(table[last][min(names)].strip()):
        raise InputError(f"line {last} looks like a row of totals, not a task. Remove it.")
    return table


def _trimmed(cells: list[str], quoted: list[bool], heading: str) -> list[Any]:
    """Drop stray spaces. Those in quotes are meant, as are those that the whole column has and its heading lacks."""
    filled = [cell for cell in cells if cell.strip()]
    if heading.startswith(" ") or not all(cell.startswith(" ") for cell in filled):
        # Excel and pandas put no quotes around an indented line of code.
        indented = [
            cell.startswith("  ") and not heading.startswith(" ") and as_number(cell.strip()) is None for cell in cells
        ]
        cells = [cell if any(meant) else cell.lstrip(" ") for cell, *meant in zip(cells, quoted, indented, strict=True)]
    if heading.endswith(" ") or not all(cell.endswith(" ") for cell in filled):
        cells = [cell if is_quoted else cell.rstrip(" ") for cell, is_quoted in zip(cells, quoted, strict=True)]
    return cells


def _typed(cells: list[str]) -> list[Any]:
    filled = [cell for cell in cells if cell]
    if all(cell.lower() in ("true", "false") for cell in filled):
        return [cell.lower() == "true" if cell else None for cell in cells]
    if all("_" not in cell and (number := as_number(cell)) is not None and abs(number) < 2**63 for cell in filled):
        return [as_number(cell) for cell in cells]
    return [cell or None for cell in cells]
