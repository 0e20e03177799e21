"""Reads tables of metrics: `trainer_state.json`, JSON and JSONL, a spreadsheet's file, or an export of W&B's."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..monitor.storage import load_json
from .entries import (
    ALIASES,
    CALL,
    OWN_NAMES,
    Entry,
    Note,
    as_count,
    has_training_keys,
    logged_name,
    rows_by_run,
    step_of_total,
    trl_key,
)

if TYPE_CHECKING:
    import pandas

NO_VALUE = {"", "-", "–", "—", "n/a", "na", "#n/a", "none", "null", "no log"}
_WRAPPERS = ("data", "metrics", "logs")  # verl writes {"step": 1, "data": {...}}
_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_LONGEST_HEADER = 2**20
_PANEL = " - "  # between a run's name and a key, in the headings of a panel's export
_COMMA_NUMBER = r"[-+]?\d*(?:,\d+)+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"


def read_json_document(document: Any) -> list[Entry]:
    """The rows of a trainer's state, of a list, or of the first list in an object that has a trainer's keys."""
    state = document if isinstance(document, dict) else {"log_history": document}
    is_state = "log_history" in state
    for records in [state["log_history"]] if is_state else state.values():
        if isinstance(records, list):
            entries = list(rows_by_run(_unwrapped(record) for record in records if isinstance(record, dict)))
            if is_state or any(has_training_keys(row) for row in entries if isinstance(row, dict)):
                note = Note(max_steps=as_count(state.get("max_steps")), reached=as_count(state.get("global_step")))
                return [*entries, note]
    return []


def is_json_lines(text: str) -> bool:
    starts = [line[:8].replace(" ", "")[:2] for line in _lines(text) if line.strip()]
    return 2 * starts.count('{"') > len(starts)


def records_in(lines: Iterable[str]) -> tuple[list[dict[str, Any]], int]:
    """The objects, and how many of the lines were none. A comma may follow each, as in a list that was cut short."""
    records = [load_json(line.strip().rstrip(",")) for line in lines]
    whole = [record for record in records if isinstance(record, dict)]
    return whole, len(records) - len(whole)


def read_json_lines(text: str) -> Iterator[Entry]:
    records, broken = records_in(line for line in _lines(text) if line.lstrip().startswith("{"))
    yield from rows_by_run(map(_unwrapped, records))
    being_written = 0 if text.endswith("\n") else 1
    if broken > being_written:
        yield Note(remark="Some lines are not valid JSON, and were passed over.")


def _lines(text: str) -> list[str]:
    """`splitlines` would also cut at characters that JSON allows in a string."""
    return text.replace("\r", "\n").split("\n")


def _unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    return next((record | record[key] for key in _WRAPPERS if isinstance(record.get(key), dict)), record)


def find_header(text: str) -> tuple[int, str] | None:
    """The number of lines above the headings, and what separates them."""
    for number, line in enumerate(text[:_LONGEST_HEADER].split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        separator = max(_SEPARATORS, key=line.count)
        names = [logged_name(cell.strip('" \r').rpartition(_PANEL)[2]) for cell in line.split(separator)]
        keys = [name for name in names if re.fullmatch(r"[\w/@.-]+", name)]
        if len(names) > 1 and "{" not in line and has_training_keys(keys):
            return number, separator
    return None


def read_cells(text: IO[str], separator: str, path: Path) -> "pandas.DataFrame":
    """From the headings on. Every cell is text, and the index counts the rows from 1."""
    import pandas

    try:
        table = pandas.read_csv(text, sep=separator, header=None, dtype=object, na_filter=False, skipinitialspace=True)
    except (pandas.errors.ParserError, pandas.errors.EmptyDataError) as error:
        raise ValueError(f"{path} is not a well-formed table: {str(error).strip()}") from error
    headings = table.iloc[0]
    # A table that was appended to repeats its headings, Markdown draws a line under them, and Excel keeps empty rows.
    is_rule = table.iloc[:, 1].str.fullmatch(r":?-{3,}:? *") & (separator == "|")
    table = table[~(table == headings).all(axis=1) & ~is_rule & (table != "").any(axis=1)]
    table = table.set_axis(headings.str.strip().tolist(), axis=1).loc[:, lambda each: each.columns != ""]
    repeated = table.columns[table.columns.duplicated()].tolist()
    if repeated:
        raise ValueError(f"{path} has more than one column named {repeated[0]!r}. Keep one of them.")
    return table


def read_table(text: str, path: Path) -> Iterator[Entry]:
    skipped, separator = find_header(text) or (0, ",")
    body = text.split("\n", skipped)[-1]
    whole, _, last = body.rpartition("\n")
    if whole and last.count(separator) < body.partition("\n")[0].count(separator):
        body = whole  # The last line was cut short, perhaps in the middle of a number.
    table = read_cells(io.StringIO(body), separator, path)
    table = with_plain_numbers(table, separator)
    for run, part in _runs_of_panel(table):
        yield Note(new_run=run)
        _require_numbers(part, path)
        yield from rows_by_run(part.to_dict("records"))


def with_plain_numbers(table: "pandas.DataFrame", separator: str) -> "pandas.DataFrame":
    """A comma marks decimals where any cell shows that it does, or where semicolons part the cells."""
    table = table.apply(lambda column: column.str.strip())
    numbers = table.apply(lambda column: column.str.fullmatch(_COMMA_NUMBER)).astype(bool)
    if not numbers.any(axis=None):
        return table
    thousands = table.apply(lambda column: column.str.fullmatch(_THOUSANDS))
    has_points = table.apply(lambda column: column.str.fullmatch(r"[-+]?0?\.\d+")).any(axis=None)
    is_decimal = (numbers & ~thousands).any(axis=None) or (separator != "," and not has_points)
    if is_decimal and not has_points:
        table = table.replace(r"^([-+]?[1-9]\d{0,2})\.(\d{3}(?:,\d+)?)$", r"\1\2", regex=True)
        numbers = table.apply(lambda column: column.str.fullmatch(_COMMA_NUMBER))
    return table.mask(numbers, table.apply(lambda column: column.str.replace(",", "." if is_decimal else "")))


def _runs_of_panel(table: "pandas.DataFrame") -> Iterator[tuple[str, "pandas.DataFrame"]]:
    axis, *others = table.columns
    runs: dict[str, dict[str, str]] = {}
    if others and all(_PANEL in heading for heading in others):
        for heading in others:
            run, _, key = heading.rpartition(_PANEL)
            if not key.endswith(("__MIN", "__MAX", CALL)):
                runs.setdefault(run, {axis: CALL if axis == "Step" else axis})[heading] = key
    for run, names in (runs or {"": {heading: heading for heading in table}}).items():
        part = table[list(names)].rename(columns=names)
        # W&B's "Step" counts calls of `log`, of which TRL's profiling makes many in one step. It only gives the order.
        if CALL in part and any(key.startswith("train/") for key in part):
            part = part.sort_values(CALL, key=lambda calls: calls.str.zfill(20), kind="stable").drop(columns=CALL)
        yield run, part


def _require_numbers(table: "pandas.DataFrame", path: Path) -> None:
    """A cell that is passed over in a column that the checks read would change the verdict unseen."""
    for heading in table:
        name = trl_key(logged_name(heading))
        if name not in ALIASES and not (name in OWN_NAMES["reward"] and "reward" not in map(logged_name, table)):
            continue
        for index, cell in table[heading].items():
            if as_number(cell) is None and not step_of_total(heading, cell):
                raise ValueError(
                    f"{path} has {cell!r:.60} under {heading!r}, in row {index} below the headings, which is not "
                    "a plain number. Mend the cell, or delete the row."
                )


def as_number(cell: Any) -> float | None:
    """NaN for an empty cell, and `None` for one that holds no number."""
    try:
        return float("nan" if str(cell).lower() in NO_VALUE else cell)
    except (TypeError, ValueError, OverflowError):
        return None
