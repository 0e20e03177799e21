"""Finds the logs of the runs at a path, and hands each file to the reader of its form."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from ..monitor import storage
from ..monitor.checkpoints import TRAINER_STATE, are_of_two_runs, is_same_row, last_training_row
from ..monitor.upgrades import stored_snapshot
from ..report.files import read_findings
from . import folders, from_console, from_rollouts, from_tables, from_tensorboard, from_wandb
from .entries import TIME, Entry, rows_by_run
from .log import Log, to_logs

_CONSOLE_SUFFIXES = {".log", ".out"}
_LOG_SUFFIXES = {*_CONSOLE_SUFFIXES, ".err", ".txt", ".json", ".jsonl", ".csv", ".tsv", ".ipynb", ".gz", ".wandb"}
_PRINTED = re.compile(r"""\{['"]\w|step:\d|%\|""")  # a dict, a line of verl's or a progress bar
_COPIED_WITHIN = 0.5  # seconds
_DEEPEST = 4  # folders below the one that was given
_RUNS_NAMED = 10
_SEAM_BYTES = 256


@dataclass(frozen=True)
class Unreadable:
    place: str
    error: ValueError

    @property
    def may_yet_begin(self) -> bool:
        """The place is there, and has no rows so far."""
        return isinstance(self.error, _NoRowsError)


class _NoRowsError(ValueError):
    """A file or a folder has no rows of metrics."""


def read_log(path: str | os.PathLike[str], reward_key: str | None = None) -> Log:
    """The log of the one run at `path`. It has no rows only where findings are all that there is.

    Raises:
        ValueError: There is no log there, or it is too large, of several runs, or of a later release.
    """
    found = LogReader(reward_key).read(path, only_one=True)
    if len(found) > 1:
        names = [Path(f.place).name if isinstance(f, Unreadable) else f.name or f.folder.name for f in found]
        raise _several_runs(path, names)
    if isinstance(found[0], Unreadable):
        raise found[0].error
    return found[0]


class LogReader:
    """It remembers how far it has read each file, so reading a path again costs only what is new."""

    def __init__(self, reward_key: str | None = None) -> None:
        self._reward_key = reward_key
        self._files: dict[Path, _LogFile] = {}
        self._server = from_wandb.Server()

    def read(self, given: str | os.PathLike[str], only_one: bool = False) -> list[Log | Unreadable]:
        """Return at least one. With `only_one`, a W&B project is refused before its runs are fetched."""
        found: list[Log | Unreadable]
        try:
            address = from_wandb.address_of(given) if isinstance(given, str) else None
            if address:
                found = self._on_server(address, only_one)
            else:
                path = folders.existing(given)
                found = self._in_folder(path) if path.is_dir() else [*self._in_file(path)]
        except (OSError, ValueError) as error:
            return [_unreadable(given, error)]
        return [_with_settings_and_findings(each) if isinstance(each, Log) else each for each in found]

    def _on_server(self, address: from_wandb.Address, only_one: bool) -> list[Log | Unreadable]:
        runs = self._server.runs_at(address)
        if only_one and len(runs) > 1:
            raise _several_runs(address.given, [run.id for run in runs])
        found: list[Log | Unreadable] = []
        for index, run in enumerate(runs):
            name = run.id if run.name in (None, run.id) else f"{run.name} ({run.id})"
            try:
                entries = self._server.entries(run, address, with_completions=len(runs) == 1)
                found += _required(to_logs(entries, Log(Path.cwd(), name=name), self._reward_key), name)
            except ValueError as error:
                found.append(Unreadable(name, error))
                if isinstance(error, from_wandb.NoAnswerError):
                    return found + [Unreadable(each.id, error) for each in runs[index + 1 :]]
        return found

    def _in_file(self, path: Path) -> list[Log]:
        folder = folders.run_folder(path)
        blank = Log(folder, path, path.name, written_at=path.stat().st_mtime)
        logs = from_rollouts.read_rollout_table(blank, self._reward_key)
        if logs:
            return logs
        if folders.is_parquet(path):
            from_rollouts.read_completions_file(path)  # It raises for any other Parquet file.
            logs = [Log(folder)] if path.parent == folder else self._of_run(folder)
            # Rows that are only the means of the folder's rollouts give way to those of this file.
            logs = [log if log.rollouts is None else replace(log, rows=[]) for log in logs]
            logs = [replace(log, source=path, owns_guard_files=False) for log in logs]
            return [from_rollouts.with_completions(log, path) for log in logs]
        if path.parent == folder / storage.GUARD_DIR:
            return self._of_run(folder)
        # A file that merely lies in a run's folder may be of another run.
        name = "" if path.name == TRAINER_STATE or path.suffix == ".wandb" else path.name
        return _required(self._logs([path], Log(folder, name=name)), path, self._files[path].flaw)

    def _in_folder(self, path: Path) -> list[Log | Unreadable]:
        folder = folders.run_folder(path)
        if folder != path or folders.is_run(folder):
            return [*self._of_run(folder, path if folders.is_checkpoint(path) else None)]
        found = list(self._below(folder, _DEEPEST))
        logs = [each for each in found if isinstance(each, Log)]
        if len(logs) > 1:
            return found
        # Only among runs is a file with no rows likely to be a run.
        bad = [each for each in found if isinstance(each, Unreadable)]
        bad = [each for each in bad if not (each.may_yet_begin and Path(each.place).is_file())]
        if logs and all(Path(each.place).is_file() for each in bad):
            logs[0].damaged += [Path(each.place).name for each in bad]
            return [*logs]
        if not logs and not bad:
            raise _no_run(folder, [])
        return [*logs, *bad]

    def _below(self, folder: Path, depth: int) -> Iterator[Log | Unreadable]:
        for path in sorted(folder.iterdir()):
            try:
                if path.is_file() and path.suffix in _LOG_SUFFIXES:
                    yield from self._in_file(path)
                elif not path.is_dir() or path.name.startswith(".") or path.name == "latest-run":
                    continue
                elif folders.is_run(path):
                    parts = folders.wandb_files(path)
                    if not parts or parts[-1].parent == path:  # The last folder of a resumed run stands for all.
                        yield from self._of_run(path)
                elif depth and path.name != storage.GUARD_DIR:
                    yield from self._below(path, depth - 1)
            except (OSError, ValueError) as error:
                # Most files with no rows are a tokenizer, a config or a data set.
                if not isinstance(error, _NoRowsError) or path.is_dir() or path.suffix in _CONSOLE_SUFFIXES:
                    yield _unreadable(path, error)

    def _of_run(self, folder: Path, checkpoint: Path | None = None) -> list[Log]:
        """From the best log that a run's folder has, or that of the `checkpoint` in it which the user named."""
        blank = Log(folder, owns_guard_files=True)
        logs = self._of_checkpoint(checkpoint, blank) if checkpoint else []
        logs = logs or self._of_metrics_or_state(blank)
        logs = logs or self._logs(folders.wandb_files(folder), blank) or self._logs(self._event_files(blank), blank)
        logs = logs or [log for log in self._below(folder, 0) if isinstance(log, Log) and log.folder == folder]
        if len(logs) == 1 and logs[0].name:
            return [replace(logs[0], name="", owns_guard_files=True, damaged=blank.damaged)]
        if logs:
            return logs
        if folders.completion_files(folder):
            return [from_rollouts.with_completions(blank, folder)]
        if not blank.has_guard_files:
            raise _no_run(folder, blank.damaged)
        return [blank]

    def _of_checkpoint(self, checkpoint: Path, blank: Log) -> list[Log]:
        """The guard's files beside it may be those of another run in the same folder."""
        logs = self._first_readable([checkpoint / TRAINER_STATE], blank)
        guarded = self._first_readable([blank.folder / storage.GUARD_DIR / storage.METRICS_FILE], blank)
        if logs and guarded and are_of_two_runs(logs[-1].rows, guarded[-1].rows):
            return [replace(log, owns_guard_files=False) for log in logs]
        return logs

    def _of_metrics_or_state(self, blank: Log) -> list[Log]:
        """The guard's metrics or the last trainer state, unless another run has saved a state in the folder since."""
        states = [path for path in folders.trainer_states(blank.folder) if path.is_file()]
        logs = self._first_readable([blank.folder / storage.GUARD_DIR / storage.METRICS_FILE], blank)
        logs = logs or self._first_trained(states, blank) or self._first_readable(states, blank)
        if not logs:
            return []
        written = {path: path.stat().st_mtime for path in states}
        # Files that were copied together have much the same time, in no order.
        later = [path for path in states if written[path] > logs[-1].written_at + _COPIED_WITHIN]
        newest = self._first_trained(sorted(later, key=lambda path: -written[path]), blank)
        return [replace(log, owns_guard_files=False) for log in newest if _is_of_another_run(log, logs[-1])] or logs

    def _first_trained(self, states: list[Path], blank: Log) -> list[Log]:
        """A state with no training step, as from a later `evaluate()` and `save_state()`, must not hide the run."""
        for path in states:
            logs = [log for log in self._first_readable([path], blank) if last_training_row(log.rows)]
            if logs:
                return logs
        return []

    def _event_files(self, blank: Log) -> list[Path]:
        """Oldest first. Every start or resume makes a file, and its name does not sort by time."""
        begun = {}
        for path in filter(Path.is_file, blank.folder.rglob("*tfevents*")):
            rows = [entry for entry in self._entries_or_damage(path, blank) if isinstance(entry, dict) and entry]
            if rows:
                begun[path] = rows[0].get(TIME, 0)
        return sorted(begun, key=begun.__getitem__)

    def _first_readable(self, paths: list[Path], blank: Log) -> list[Log]:
        for path in paths:
            if path.is_file() and self._entries_or_damage(path, blank):
                logs = self._logs([path], blank)
                if logs:
                    return logs
        return []

    def _entries_or_damage(self, path: Path, blank: Log) -> list[Entry]:
        """A file that gives nothing, though it is not empty, is added to `blank.damaged`."""
        with storage.noting_damage(path, blank.folder, blank.damaged):
            entries = self._entries(path)
            if not entries and path.stat().st_size:
                raise _NoRowsError
            return entries
        return []

    def _logs(self, paths: list[Path], blank: Log) -> list[Log]:
        if not paths:
            return []
        entries = [entry for path in paths for entry in self._entries(path)]
        source = paths[0] if len(paths) == 1 else blank.folder
        return to_logs(entries, replace(blank, source=source, written_at=paths[-1].stat().st_mtime), self._reward_key)

    def _entries(self, path: Path) -> list[Entry]:
        if path.name == TRAINER_STATE:  # Each checkpoint has a new one, so the old ones would pile up.
            self._files = {old: file for old, file in self._files.items() if old.name != path.name or old == path}
        return self._files.setdefault(path, _LogFile(path)).entries()


class _LogFile:
    """One file of any form, which is known by its content. Reading it again takes only what has been added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.flaw = ""  # a sentence on why it gives no rows
        self._version: tuple[int, int] | None = None
        self._entries: list[Entry] = []
        self._offset = 0
        self._seam = b""  # The bytes before the offset show whether the file was only added to.
        self._kept: list[Any] = []
        self._read_lines: Callable[[str], Iterable[Any]] | None = None

    def entries(self) -> list[Entry]:
        stat = self.path.stat()
        if (stat.st_mtime_ns, stat.st_size) != self._version:
            with folders.opened(self.path) as file:
                read = self._read_on(file)
            self._entries = from_console.with_steps(read) if self._read_lines is from_console.read_console else read
            self._version = stat.st_mtime_ns, stat.st_size
        return self._entries

    def _read_on(self, file: IO[bytes]) -> list[Any]:
        head = file.read(64)
        if self._bytes_before_offset(file) != self._seam or not self._kept:
            self._offset = 0
            self._kept = []
            self._read_lines = None
        file.seek(self._offset)
        if head.startswith(from_wandb.MAGIC):
            return self._keep(file, list(from_wandb.read_wandb_file(file, self.path)))
        if from_tensorboard.MAGIC in head or self.path.name.startswith("events.out.tfevents."):
            return self._keep(file, list(from_tensorboard.read_events(file, self.path)))

        encoding = json.detect_encoding(head)
        content = file.read()
        text = content.decode(encoding, errors="replace")
        if self._read_lines is None:
            whole = self._read_whole(text)
            if whole is not None:
                return whole
            self._read_lines = self._reader_of_lines(text)
        if not encoding.startswith("utf-8"):  # A line's end is then no single byte.
            return list(self._read_lines(text))
        lines, newline, unfinished = text.rpartition("\n")
        file.seek(self._offset + content.rfind(b"\n") + 1)
        return [*self._keep(file, self._read_lines(lines + newline)), *self._read_lines(unfinished)]

    def _read_whole(self, text: str) -> list[Entry] | None:
        """The forms that are written anew each time, or whose lines mean nothing without the first."""
        suffixes = set(self.path.suffixes)
        try:
            document = json.loads(text)
            self.flaw = ""
        except (ValueError, RecursionError) as error:
            document = None
            self.flaw = f" It is not valid JSON: {error}." if suffixes & {".json", ".ipynb"} else ""
        if from_console.is_notebook(document):
            return list(from_console.read_notebook(document))
        if document is not None:
            entries = from_tables.read_json_document(document)
            # One object alone is a row only in JSONL: a tokenizer's vocab.json has "loss" and "step" too.
            if entries or ".json" in suffixes:
                return entries
        elif text.lstrip().startswith("<") and from_console.has_training_table(text):
            return list(from_console.read_training_tables(text))
        is_printed = not suffixes & {".csv", ".tsv"} and _PRINTED.search(text)
        if not is_printed and from_tables.find_header(text):
            return list(from_tables.read_table(text, self.path))
        return None

    def _reader_of_lines(self, text: str) -> Callable[[str], Iterable[Any]]:
        if text.startswith('{"format_version"') or self.path.parts[-2:] == (storage.GUARD_DIR, storage.METRICS_FILE):
            return lambda lines: rows_by_run(storage.own_records(lines.split("\n"), self.path))
        return from_tables.read_json_lines if from_tables.is_json_lines(text) else from_console.read_console

    def _keep(self, file: IO[bytes], new: Iterable[Any]) -> list[Any]:
        self._kept += new
        self._offset = file.tell()
        self._seam = self._bytes_before_offset(file)
        return self._kept

    def _bytes_before_offset(self, file: IO[bytes]) -> bytes:
        file.seek(max(self._offset - _SEAM_BYTES, 0))
        return file.read(min(self._offset, _SEAM_BYTES))


def _is_of_another_run(state: Log, log: Log) -> bool:
    last = last_training_row(state.rows)
    return not is_same_row(last, last_training_row([row for row in log.rows if row["step"] == last["step"]]))


def _with_settings_and_findings(log: Log) -> Log | Unreadable:
    """The guard's findings and verdict are in its files, or else in its tables in W&B."""
    try:
        if not log.name:
            log.settings |= folders.read_settings(log.folder, log.damaged, log.owns_guard_files, log.source)
        if log.has_guard_files:
            _add_guard_files(log)
        else:
            from_wandb.add_guard_tables(log)
    except (OSError, ValueError) as error:
        return _unreadable(log.place, error)
    return log


def _add_guard_files(log: Log) -> None:
    guard = log.folder / storage.GUARD_DIR
    log.findings = read_findings(log.folder, log.damaged)
    with storage.noting_damage(guard / storage.SNAPSHOT_FILE, log.folder, log.damaged):
        log.snapshot = stored_snapshot(storage.read_json(guard / storage.SNAPSHOT_FILE), log.findings)
    if log.source == guard / storage.METRICS_FILE:  # The rows do not say how many steps were planned.
        if log.snapshot:
            log.max_steps = log.snapshot.max_steps or None
        has_all_steps = log.max_steps and log.max_steps <= log.last_step
        log.state = "finished" if log.finished or has_all_steps else "running"


def _required(logs: list[Log], place: object, flaw: str = "") -> list[Log]:
    if not logs:
        raise _NoRowsError(
            f"{place} holds no training log: it has no whole rows of metrics, such as loss or reward, as JSON, "
            f"console output, a table, a notebook's output, TensorBoard events or W&B's history.{flaw}"
        )
    return logs


def _unreadable(place: str | os.PathLike[str], error: OSError | ValueError) -> Unreadable:
    why = error if isinstance(error, ValueError) else ValueError(f"{place} could not be read: {error.strerror}.")
    return Unreadable(os.fspath(place), why)


def _no_run(folder: Path, damaged: list[str]) -> ValueError:
    return _NoRowsError(
        f"{folder} holds no run: it has no {storage.GUARD_DIR}/ files, no {TRAINER_STATE} with logged metrics "
        "there or in a checkpoint, no W&B file, no TensorBoard events, no log file and no completions"
        + (f" (could not read {', '.join(damaged)})." if damaged else ".")
    )


def _several_runs(place: object, names: list[str]) -> ValueError:
    listed = ", ".join(names[:_RUNS_NAMED]) + (", ..." if len(names) > _RUNS_NAMED else "")
    return ValueError(f"{place} holds several runs ({listed}). Name one of them, or read them all with read_runs.")
