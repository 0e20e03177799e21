"""Finds the logs of the runs at a path, whether they finished, crashed or are still going."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..monitor import storage
from ..monitor.checkpoints import is_same_row, last_training_row
from . import files
from .log_file import LogFile
from .names import TIME
from .parquet import read_columns
from .rollout_table import read_rollout_table
from .rows import Entry, as_count
from .settings import read_settings
from .stored_log import StoredLog, to_logs
from .wandb_server import Address, NoAnswerError, Server, address_of, explained

_COPIED_WITHIN = 0.5  # seconds
_CONSOLE_SUFFIXES = {".log", ".out"}
_LOG_SUFFIXES = {*_CONSOLE_SUFFIXES, ".err", ".txt", ".json", ".jsonl", ".csv", ".tsv", ".ipynb", ".gz"}
_WANDB_FOLDER = re.compile(r"(?:offline-)?run-(\d{8}_\d{6})-[\w-]+")
_DEEPEST, _RUNS_NAMED = 4, 10


@dataclass(frozen=True)
class Unreadable:
    place: str
    error: ValueError

    @property
    def may_yet_begin(self) -> bool:
        """The place is there, and has no rows so far."""
        return isinstance(self.error, _NoLogError | _NoRunError)


Found = StoredLog | Unreadable


class _NoLogError(ValueError):
    """A file has no rows."""


class _NoRunError(ValueError):
    """A folder has no log."""


def read_log(path: str | os.PathLike[str], reward_key: str | None = None) -> StoredLog:
    """The log of the one run at `path`.

    Returns:
        The log. It has no rows only where the guard's other files or TRL's completions are all that there is.

    Raises:
        ValueError: There is no log there, or it is too large, of several runs, or of a later release.
    """
    found = LogReader(reward_key).read(path, only_one=True)
    if len(found) > 1:
        names = [Path(f.place).name if isinstance(f, Unreadable) else f.name or f.folder.name for f in found]
        raise _several(path, names)
    if isinstance(found[0], Unreadable):
        raise found[0].error
    return found[0]


class LogReader:
    """It remembers how far it has read each file, so reading a path again costs only what is new."""

    def __init__(self, reward_key: str | None = None) -> None:
        self._reward_key = reward_key
        self._files: dict[Path, LogFile] = {}
        self._server = Server()

    def read(self, given: str | os.PathLike[str], only_one: bool = False) -> list[Found]:
        """At least one. With `only_one`, a W&B project is refused before its runs are fetched."""
        try:
            if isinstance(given, str) and (address := address_of(given)):
                return self._on_server(address, only_one)
            path = files.existing(Path(given))
            return self._in_folder(path) if path.is_dir() else [*self._in_file(path)]
        except (OSError, ValueError) as error:
            return [_unreadable(given, error)]

    def _on_server(self, address: Address, only_one: bool) -> list[Found]:
        runs, found = self._server.runs_at(address), list[Found]()
        if only_one and len(runs) > 1:
            raise _several(address.given, [run.id for run in runs])
        for run in runs:
            name = run.id if run.name in (None, run.id) else f"{run.name} ({run.id})"
            try:
                with explained(address):
                    entries = self._server.entries(run, with_completions=len(runs) == 1)
                found += _required(to_logs(entries, StoredLog(Path.cwd(), name=name), self._reward_key), name)
            except ValueError as error:
                found.append(Unreadable(name, error))
                if isinstance(error, NoAnswerError):
                    return found + [Unreadable(each.id, error) for each in runs[runs.index(run) + 1 :]]
        return found

    def _in_file(self, path: Path) -> Sequence[StoredLog]:
        folder = files.run_folder(path)
        blank = StoredLog(folder, path, path.name, written_at=path.stat().st_mtime)
        if tables := read_rollout_table(blank, self._reward_key):
            return tables
        if files.is_parquet(path):
            read_columns(path)
            logs = self._of_run(folder, []) if path.parent != folder else [StoredLog(folder)]
            return [replace(log, source=path, is_guarded=False) for log in logs]
        if path.parent == folder / storage.GUARD_DIR:
            return self._of_run(folder, [])
        # A file that merely lies in a run's folder may be of another run.
        name = "" if path.name == files.TRAINER_STATE or path.suffix == ".wandb" else path.name
        logs = _required(self._logs([path], StoredLog(folder, name=name)), path, self._files[path].flaw)
        return logs if name else [_with_settings(log) for log in logs]

    def _in_folder(self, path: Path) -> list[Found]:
        if (folder := files.run_folder(path)) != path or _is_run(folder):
            named = [path / files.TRAINER_STATE] if files.checkpoint_step(path) is not None else []
            return [*self._of_run(folder, named)]
        found = list(self._below(folder, _DEEPEST))
        logs, bad = [f for f in found if isinstance(f, StoredLog)], [f for f in found if isinstance(f, Unreadable)]
        if len(logs) < 2:  # Only among runs is a file that cannot be read likely to be a run.
            bad = [each for each in bad if not isinstance(each.error, _NoLogError)]
            if logs and all(Path(each.place).is_file() for each in bad):
                logs[0].damaged += [Path(each.place).name for each in bad]
                return [*logs]
            found = [*logs, *bad]
        if not found:
            raise _no_run(folder, [])
        return found

    def _below(self, folder: Path, depth: int) -> Iterator[Found]:
        for path in sorted(folder.iterdir()):
            try:
                if path.is_file() and path.suffix in _LOG_SUFFIXES | {".wandb"}:
                    yield from self._in_file(path)
                elif not path.is_dir() or path.name.startswith(".") or path.name == "latest-run":
                    continue
                elif not _is_run(path):
                    yield from self._below(path, depth - 1) if depth and path.name != storage.GUARD_DIR else ()
                elif not (parts := _wandb_files(path)) or parts[-1].parent == path:
                    yield from self._of_run(path, [])
            except (OSError, ValueError) as error:
                # Most such files are a tokenizer, a config or a data set.
                if not isinstance(error, _NoLogError) or path.suffix in _CONSOLE_SUFFIXES:
                    yield _unreadable(path, error)

    def _of_run(self, folder: Path, first_choice: list[Path]) -> list[StoredLog]:
        """From the best log that a run's folder has."""
        blank, guard = StoredLog(folder, is_guarded=True), folder / storage.GUARD_DIR
        logs = self._first(first_choice, blank)
        if not logs and (logs := self._first([guard / storage.METRICS_FILE], blank)):
            logs = self._later_run(logs[-1], blank) or [_with_planned_steps(log) for log in logs]
        if not logs and (logs := self._first(files.trainer_states(folder), blank)):
            logs = self._later_run(logs[-1], blank) or logs
        logs = logs or self._logs(_wandb_files(folder), blank) or self._event_logs(blank)
        logs = logs or [log for log in self._below(folder, 0) if isinstance(log, StoredLog) and log.folder == folder]
        if not (logs or files.has_guard_files(guard) or files.completion_files(folder)):
            raise _no_run(folder, blank.damaged)
        if len(logs) == 1 and logs[0].name:
            logs = [replace(logs[0], name="", is_guarded=True, damaged=blank.damaged)]
        return [_with_settings(log) for log in logs or [blank]]

    def _later_run(self, earlier: StoredLog, blank: StoredLog) -> list[StoredLog]:
        """A state that was saved after the last line of `earlier`, and whose last step is not in it."""
        written = {path: path.stat().st_mtime for path in files.trainer_states(blank.folder) if path.is_file()}
        # Files that were copied together have much the same time, in no order.
        later = [path for path, time in written.items() if time > earlier.written_at + _COPIED_WITHIN]
        logs = self._first(sorted(later, key=lambda path: -written[path]), blank)
        return [replace(log, is_guarded=False) for log in logs if _is_of_another_run(log, earlier)]

    def _event_logs(self, blank: StoredLog) -> list[StoredLog]:
        """Every start or resume makes a file, and its name does not sort by time."""
        begun = {}
        for path in filter(Path.is_file, blank.folder.rglob("*tfevents*")):
            if (entries := self._attempt(path, blank)) and (rows := [e for e in entries if isinstance(e, dict) and e]):
                begun[path] = rows[0].get(TIME, 0)
        return self._logs(sorted(begun, key=begun.__getitem__), blank)

    def _first(self, paths: list[Path], blank: StoredLog) -> list[StoredLog]:
        readable = (path for path in paths if path.is_file() and self._attempt(path, blank))
        return next((logs for path in readable if (logs := self._logs([path], blank))), [])

    def _attempt(self, path: Path, blank: StoredLog) -> list[Entry]:
        """A file that gives nothing, though it is not empty, is noted as damaged."""
        with storage.noting_damage(path, blank.folder, blank.damaged):
            if not (entries := self._entries(path)) and path.stat().st_size:
                raise _NoLogError
            return entries
        return []

    def _logs(self, paths: list[Path], blank: StoredLog) -> list[StoredLog]:
        if not paths:
            return []
        entries = [entry for path in paths for entry in self._entries(path)]
        source = paths[0] if len(paths) == 1 else blank.folder
        return to_logs(entries, replace(blank, source=source, written_at=paths[-1].stat().st_mtime), self._reward_key)

    def _entries(self, path: Path) -> list[Entry]:
        if path.name == files.TRAINER_STATE:  # Each checkpoint has a new one, so the old ones would pile up.
            self._files = {old: file for old, file in self._files.items() if old.name != path.name or old == path}
        return self._files.setdefault(path, LogFile(path)).entries()


def _is_of_another_run(state: StoredLog, log: StoredLog) -> bool:
    last = last_training_row(state.rows)
    if not last:
        return False
    return not is_same_row(last, last_training_row([row for row in log.rows if row["step"] == last["step"]]))


def _is_run(folder: Path) -> bool:
    """Whether the folder is one run's, and not a place where runs are kept."""
    if _has_own_files(folder) or any(folder.glob("*tfevents*")) or len(list(folder.glob("*.wandb"))) == 1:
        return True
    # An output_dir has a folder of events in `runs` for each start. People keep whole output_dirs under that name too.
    starts = {path.parent for path in (folder if folder.name == "runs" else folder / "runs").glob("*/*tfevents*")}
    return bool(starts) and not any(map(_has_own_files, starts))


def _has_own_files(folder: Path) -> bool:
    has_state = any(path.exists() for path in files.trainer_states(folder))
    return has_state or files.has_guard_files(folder / storage.GUARD_DIR) or bool(files.completion_files(folder))


def _wandb_files(folder: Path) -> list[Path]:
    """Oldest first. A resume makes a new folder beside the old, with a file of the same name."""
    own = sorted(folder.glob("*.wandb"))
    if len(own) != 1 or not _WANDB_FOLDER.fullmatch(folder.name):
        return own
    siblings = ((_WANDB_FOLDER.fullmatch(each.name), each / own[0].name) for each in folder.parent.iterdir())
    return [path for _, path in sorted((match[1], path) for match, path in siblings if match and path.is_file())]


def _with_settings(log: StoredLog) -> StoredLog:
    if not log.name:
        log.settings |= read_settings(log.folder, log.damaged, log.is_guarded) or {}
    return log


def _with_planned_steps(log: StoredLog) -> StoredLog:
    path = log.folder / storage.GUARD_DIR / storage.SNAPSHOT_FILE
    with storage.noting_damage(path, log.folder, []):  # Reading the verdict names the file.
        files.check_size(path, path.stat().st_size)
        log.max_steps = as_count(storage.read_json(path).get("max_steps")) or None
    if not log.finished:
        log.state = "finished" if 0 < (log.max_steps or 0) <= log.rows[-1]["step"] else "running"
    return log


def _required(logs: list[StoredLog], place: object, flaw: str = "") -> list[StoredLog]:
    if not logs:
        raise _NoLogError(
            f"{place} holds no training log: it has no whole rows of metrics, such as loss or reward, as JSON, "
            f"console output, a table, a notebook's output, TensorBoard events or W&B's history.{flaw}"
        )
    return logs


def _unreadable(place: str | os.PathLike[str], error: OSError | ValueError) -> Unreadable:
    why = error if isinstance(error, ValueError) else ValueError(f"{place} could not be read: {error.strerror}.")
    return Unreadable(os.fspath(place), why)


def _no_run(folder: Path, damaged: list[str]) -> ValueError:
    return _NoRunError(
        f"{folder} holds no run: it has no {storage.GUARD_DIR}/ files, no {files.TRAINER_STATE} with logged metrics "
        "there or in a checkpoint, no W&B file, no TensorBoard events, no log file and no completions"
        + (f" (could not read {', '.join(damaged)})." if damaged else ".")
    )


def _several(place: object, names: list[str]) -> ValueError:
    listed = ", ".join(names[:_RUNS_NAMED]) + (", ..." if len(names) > _RUNS_NAMED else "")
    return ValueError(f"{place} holds several runs ({listed}). Name one of them, or read them all with read_runs.")
