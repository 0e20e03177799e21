"""The files of row audits, in `OUTPUT_DIR/guard/audits`. Each audit gets a new folder, so none replaces anything."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..monitor import storage

AUDITS_DIR = "audits"
AUDIT_FILE, TABLE_FILE, PAGE_FILE = "audit.json", "rows.csv", "report.html"
_UNFINISHED = "unfinished-*.jsonl"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class AuditFiles:
    """Args:
    key: Tells apart audits that cannot go on from each other.
    """

    def __init__(self, output_dir: Path, key: str) -> None:
        self._root = output_dir / storage.GUARD_DIR / AUDITS_DIR
        self._progress = self._root / _UNFINISHED.replace("*", key)

    def stored_lines(self) -> list[dict[str, Any]]:
        """What an interrupted audit left: its header, and a line for each batch."""
        with suppress(OSError, ValueError):
            return storage.read_lines(self._progress)
        return []

    def begin(self, lines: list[dict[str, Any]]) -> None:
        storage.write_lines(self._progress, lines)

    def add(self, line: Mapping[str, Any]) -> None:
        storage.append_line(self._progress, line)

    def new_folder(self) -> Path:
        self._root.mkdir(parents=True, exist_ok=True)
        for number in count(max(_numbered(self._root), default=(0, None))[0] + 1):
            with suppress(FileExistsError):
                (folder := self._root / str(number)).mkdir()
                break
        return folder

    def finish(self, folder: Path, table: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        with (folder / TABLE_FILE).open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(table)
            writer.writerows(map(_cell, row) for row in zip(*table.values(), strict=True))
        storage.write_json(folder / AUDIT_FILE, result, version=5)
        self._progress.unlink(missing_ok=True)


def find_audit(path: Path) -> Path | None:
    """The folder of the audit that `path` names, or of the latest one of the run that it names."""
    with suppress(OSError, RuntimeError, ValueError):
        path = path.expanduser()
        if path.name in (AUDIT_FILE, TABLE_FILE) and path.is_file() and path.resolve().parent.parent.name == AUDITS_DIR:
            path = path.parent
        roots = (path / storage.GUARD_DIR / AUDITS_DIR, path / AUDITS_DIR, *[path] * (path.name == AUDITS_DIR))
        numbered = [folder for root in roots for _, folder in sorted(_numbered(root), reverse=True)]
        itself = [path] * (path.resolve().parent.name == AUDITS_DIR or (path / TABLE_FILE).is_file())
        return next((folder for folder in (*itself, *numbered) if (folder / AUDIT_FILE).is_file()), None)
    return None


def stored_audits(output_dir: Path) -> list[Path]:
    """Their folders, oldest first."""
    return [folder for _, folder in sorted(_numbered(output_dir / storage.GUARD_DIR / AUDITS_DIR))]


def has_unfinished_audit(output_dir: Path) -> bool:
    return any((output_dir.expanduser() / storage.GUARD_DIR / AUDITS_DIR).glob(_UNFINISHED))


def _numbered(root: Path) -> Iterator[tuple[int, Path]]:
    return ((int(path.name), path) for path in root.glob("*") if path.name.isdecimal())


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
    return "" if value != value else f"{value:.6g}" if isinstance(value, float) else value
