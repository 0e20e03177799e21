"""`trainer_state.json`, JSON lists of rows, JSONL, and the guard's own metrics."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core import storage
from .names import names_training
from .rows import Entry, Note, as_count, rows_by_run

_WRAPPERS = ("data", "metrics", "logs")  # verl writes {"step": 1, "data": {...}}
_BROKEN = Note(remark="Some lines are not valid JSON, and were passed over.")


def load_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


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


def read_lines(text: str) -> Iterator[Entry]:
    records = [load_json(line.strip().rstrip(",")) for line in _lines(text) if line.lstrip().startswith("{")]
    yield from rows_by_run(_flat(record) for record in records if isinstance(record, dict))
    # A last line without its end is still being written.
    if None in records[: None if text.endswith("\n") else -1]:
        yield _BROKEN


def read_guards_lines(text: str, path: Path) -> Iterator[Entry]:
    """A line that a kill cut short, or that another program wrote, is no row of the run."""
    records = (load_json(line) for line in text.split("\n") if "format_version" in line)
    ours = (record for record in records if isinstance(record, dict) and isinstance(record.get("format_version"), int))
    return rows_by_run(storage.checked_version(record, path) for record in ours)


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
