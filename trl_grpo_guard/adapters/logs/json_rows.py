"""`trainer_state.json`, JSON lists of rows, JSONL, and the guard's own metrics."""

import json
from pathlib import Path
from typing import Any

from ...core import storage
from .rows import Parsed, as_count, names_training, to_row


def load_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def parse_document(document: Any) -> Parsed:
    wrapper = document if isinstance(document, dict) else {"log_history": document}
    for records in [wrapper["log_history"]] if "log_history" in wrapper else wrapper.values():
        if isinstance(records, list):
            rows = [to_row(record.items()) for record in records if isinstance(record, dict)]
            if any(map(names_training, rows)):
                return Parsed(rows, as_count(wrapper.get("max_steps")), as_count(wrapper.get("global_step")))
    return Parsed()


def is_json_lines(text: str) -> bool:
    starts = [line[:8].replace(" ", "")[:2] for line in text.split("\n") if line.strip()]
    return 2 * starts.count('{"') > len(starts)


def parse_lines(text: str, path: Path, only_the_guards: bool = False) -> Parsed:
    rows = []
    for line in text.split("\n"):
        record = load_json(line) if "{" in line else None
        if not isinstance(record, dict):
            continue
        if isinstance(record.get("format_version"), int):
            rows.append(to_row(storage.checked_version(record, path).items()))
        elif not only_the_guards:
            rows.append(to_row(record.items()))
    return Parsed(rows)
