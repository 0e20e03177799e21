"""The metrics of the steps that rollbacks gave up."""

from pathlib import Path

from ...core import storage
from ...core.logged import with_current_names
from ...reporting.runs import Series, series_by_key
from . import files
from .json_rows import parse_lines
from .rows import to_history

ABANDONED_DIR = "abandoned"


def read_abandoned(folder: Path, damaged: list[str]) -> list[dict[str, Series]]:
    """For each rollback, in order. A file with no readable row is added to `damaged`."""
    paths = (folder / storage.GUARD_DIR / ABANDONED_DIR).glob("*.jsonl")
    stretches = []
    for path in sorted((path for path in paths if path.stem.isdecimal()), key=lambda path: int(path.stem)):
        try:
            text = files.read_text(path)
        except OSError:
            text = None
        if rows := to_history(parse_lines(text or "", path, only_the_guards=True)).rows:
            stretches.append(series_by_key({"step": row["step"]} | with_current_names(row) for row in rows))
        elif text != "":
            damaged.append(path.relative_to(folder).as_posix())
    return stretches
