"""One file of any form, which is known by its content. Reading it again takes only what has been added."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from ..monitor import storage
from . import events, files, json_rows, notebooks, tables, wandb_files
from .console import read_console, with_steps
from .rows import Entry, rows_by_run

_SEAM_BYTES = 256
_TABLE_SUFFIXES = {".csv", ".tsv"}
_PRINTED = re.compile(r"""\{['"]\w|step:\d|%\|""")  # a dict, a line of verl's or a progress bar


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int] | None = None
        self._entries: list[Entry] = []
        self.flaw = ""  # a sentence on why a file that gives no rows does not
        self._start_over()

    def entries(self) -> list[Entry]:
        stat = self.path.stat()
        if (version := (stat.st_mtime_ns, stat.st_size)) != self._version:
            with files.opened(self.path) as file:
                self._entries = self._read_on(file)
            self._version = version
        return self._entries

    def _start_over(self) -> None:
        self._offset, self._seam = 0, b""
        self._read_so_far: list[Any] = []
        self._read_lines: Callable[[str], Iterable[Any]] | None = None

    def _read_on(self, file: IO[bytes]) -> list[Entry]:
        head = file.read(64)
        # The bytes before the place at which reading stopped show whether the file was only added to.
        if self._bytes_before_offset(file) != self._seam or not self._read_so_far:
            self._start_over()
        file.seek(self._offset)
        if head.startswith(wandb_files.MAGIC):
            read = self._keep(file, list(wandb_files.read_wandb(file, self.path)))
        elif events.MAGIC in head:
            read = self._keep(file, list(events.read_events(file, self.path)))
        else:
            read = self._read_text(file, json.detect_encoding(head))
        return with_steps(read) if self._read_lines is read_console else read

    def _read_text(self, file: IO[bytes], encoding: str) -> list[Any]:
        content = file.read()
        text = content.decode(encoding, errors="replace")
        if self._read_lines is None:
            if (whole := self._read_whole(text)) is not None:
                return whole
            self._read_lines = self._reader_of_lines(text)
        if not encoding.startswith("utf-8"):  # A line's end is then no single byte.
            return list(self._read_lines(text))
        lines, newline, unfinished = text.rpartition("\n")
        file.seek(self._offset + content.rfind(b"\n") + 1)
        return [*self._keep(file, self._read_lines(lines + newline)), *self._read_lines(unfinished)]

    def _read_whole(self, text: str) -> list[Entry] | None:
        """The forms that are written anew each time, or whose lines mean nothing without the first."""
        document, suffixes = storage.load_json(text), set(self.path.suffixes)
        self.flaw = json_rows.why_not_json(text) if document is None and suffixes & {".json", ".ipynb"} else ""
        if notebooks.is_notebook(document):
            return list(notebooks.read_notebook(document))
        # One object alone is a row only in JSONL: a tokenizer's vocab.json has "loss" and "step" too.
        if document is not None and ((entries := json_rows.read_document(document)) or ".json" in suffixes):
            return entries
        if notebooks.has_training_table(text) and document is None and text.lstrip().startswith("<"):
            return list(notebooks.read_training_tables(text))
        is_printed = not suffixes & _TABLE_SUFFIXES and _PRINTED.search(text)
        if not is_printed and tables.find_header(text):
            return list(tables.read_table(text, self.path))
        return None

    def _reader_of_lines(self, text: str) -> Callable[[str], Iterable[Any]]:
        if text.startswith('{"format_version"') or self.path.parts[-2:] == (storage.GUARD_DIR, storage.METRICS_FILE):
            return lambda lines: rows_by_run(storage.own_records(lines.split("\n"), self.path))
        return json_rows.read_lines if json_rows.is_json_lines(text) else read_console

    def _keep(self, file: IO[bytes], new: Iterable[Any]) -> list[Any]:
        self._read_so_far += new
        self._offset = file.tell()
        self._seam = self._bytes_before_offset(file)
        return self._read_so_far

    def _bytes_before_offset(self, file: IO[bytes]) -> bytes:
        file.seek(max(self._offset - _SEAM_BYTES, 0))
        return file.read(min(self._offset, _SEAM_BYTES))
