"""The metrics of the steps that rollbacks gave up."""

from pathlib import Path

from ...core import storage
from ...reporting.runs import Series, series_by_key
from .log_file import LogFile
from .stored_log import StoredLog, to_logs


def read_abandoned(folder: Path, damaged: list[str]) -> list[dict[str, Series]]:
    """For each rollback, in order. A file with no readable row is added to `damaged`."""
    paths = (folder / storage.GUARD_DIR / storage.ABANDONED_DIR).glob("*.jsonl")
    stretches = []
    for path in sorted((path for path in paths if path.stem.isdecimal()), key=lambda path: int(path.stem)):
        try:
            logs = to_logs(LogFile(path).entries(), StoredLog(folder))
        except OSError:
            logs = []
        if logs:
            stretches.append(series_by_key(logs[-1].rows))
        elif not path.is_file() or path.stat().st_size:
            damaged.append(path.relative_to(folder).as_posix())
    return stretches
