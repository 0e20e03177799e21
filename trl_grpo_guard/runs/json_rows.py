"""`trainer_state.json`, JSON lists of rows, and JSONL."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..monitor.storage import load_json
from .names import names_training
from .rows import Entry, Note, as_count, rows_by_run

_WRAPPERS = ("data", "metrics", "logs")  # verl writes {"step": 1, "data": {...}}
_BROKEN = Note(remark="Some lines are not valid JSON, and were passed over.")


def read_document(document: Any) -> list[Entry]:
    wrapper = document if isinstance(document, dict) else {"log_history": document}
    for records in [wrapper["log_history"]] if "log_history" in wrapper else wrapper.values():
        if isinstance(records, list):
            entries = list(rows_by_run(_flat(record) for record in records if isinstance(record, dict)))
            if "log_history" in wrapper or any(names_training(row) for row in entries if isinstance(row, dict)):
                planned, reached = (as_count(wrapper.get(key)) for key in ("max_steps", "global_step"))
                return [*entries, Note(max_steps=planned, reached=reached)]
    return []


def is_json_lines(text: str) -> bool:
    starts = [line[:8].replace(" ", "")[:2] for line in _lines(text) if line.strip()]
    return 2 * starts.count('{"') > len(starts)


def records_in(lines: Iterable[str]) -> tuple[list[dict[str, Any]], int]:
    """The objects, and how many of the lines were none. A comma may follow each, as in a list that was cut short."""
    records = [load_json(line.strip().rstrip(",")) for line in lines]
    whole = [record for record in records if isinstance(record, dict)]
    return whole, len(records) - len(whole)


def read_lines(text: str) -> Iterator[Entry]:
    records, broken = records_in(line for line in _lines(text) if line.lstrip().startswith("{"))
    yield from rows_by_run(map(_flat, records))
    # A line without its end is still being written.
    yield from [_BROKEN] if broken > (not text.endswith("\n")) else []


def why_not_json(text: str) -> str:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return f" It is not valid JSON: {error}."
    return ""


def _lines(text: str) -> list[str]:
    """`splitlines` would also cut at characters that JSON allows in a string."""
    return text.replace("\r", "\n").split("\n")


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    return next((record | record[key] for key in _WRAPPERS if isinstance(record.get(key), dict)), record)
