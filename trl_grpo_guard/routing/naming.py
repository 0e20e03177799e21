"""Which task a row belongs to, and what that task is called."""

from ..core.errors import InputError
from ..core.rollouts import as_sample
from ..core.settings import did_you_mean
from .feeds import Feed, content_key


def task_key(feed: Feed, position: int, column: str | None) -> int:
    if key := feed.known_key(position):
        return key
    row = feed.row(position)
    if column is not None and column not in row:
        raise InputError(f"task_column={column!r} is not in the dataset.{did_you_mean(column, list(row))}")
    key = content_key(row if column is None else row[column])
    feed.remember_key(position, key)
    return key


def task_name(feed: Feed, position: int, column: str | None) -> str:
    """Names reach dashboards and checkpoints, so one that is much of the prompt gives way to the row's number."""
    if column is not None:
        row = feed.row(position)
        name, text = str(row[column]), as_sample(row.get("prompt") or "", "")["prompt"]
        if column != "prompt" and not (name in text and len(name) > min(20, len(text) / 2)):
            return name
    return f"row {position}"
