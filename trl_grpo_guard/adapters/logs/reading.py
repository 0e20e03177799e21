"""Finds the log of a stored run and reads it, whether the run finished, crashed or is still going."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ...core import storage
from . import files
from .console import parse_console
from .events import is_event_file, parse_events, require_tensorboard
from .json_rows import is_json_lines, load_json, parse_document, parse_lines
from .parquet import read_columns
from .rows import History, Parsed, as_count, to_history
from .tables import is_table, parse_table, refuse_several_runs

T = TypeVar("T")
_Found = tuple[Path, History]

_COPIED_WITHIN = 0.5  # seconds
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt", ".json", ".jsonl", ".csv")


@dataclass(frozen=True)
class StoredLog:
    """Attributes:
    folder: The run's folder, where its report goes.
    source: The file or folder that the rows came from, or `None` when there are no rows.
    rows: One for each step, in order: an int `step`, and numbers under the names that `Trainer.log` used.
    max_steps: The planned steps, where the log says.
    finished: Whether the log shows that training ended.
    steps_known: False where the rows had no step, and were numbered from 1.
    damaged: The files that are there but could not be read, relative to `folder`.
    error: The type of the exception that ended the run, where the log shows one.
    guard_is_outdated: Whether a run without the guard has used the folder since.
    """

    folder: Path
    source: Path | None
    rows: list[dict[str, float]]
    max_steps: int | None
    finished: bool
    steps_known: bool
    damaged: list[str]
    error: str = ""
    guard_is_outdated: bool = False


def read_log(path: Path) -> StoredLog:
    """Read a run's folder or one log file.

    Returns:
        The log. It has no rows only where the guard's other files or TRL's completions are all that there is.

    Raises:
        ValueError: There is no log there, or it is too large, of several runs, or of a later release.
    """
    path = files.existing(path)
    try:
        reader = _Reader(files.run_folder(path))
        source, log = reader.read(path) or (None, History())
    except OSError as error:
        raise ValueError(f"{path} could not be read: {error.strerror}.") from error
    return StoredLog(
        reader.folder,
        source,
        log.rows,
        log.max_steps,
        log.finished,
        log.steps_known,
        reader.damaged,
        log.error,
        reader.guard_is_outdated,
    )


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.guard = folder / storage.GUARD_DIR
        self.damaged: list[str] = []
        self.guard_is_outdated = False

    def read(self, path: Path) -> _Found | None:
        if path.is_dir():
            is_checkpoint = files.checkpoint_step(path) is not None
            return self._first_state([path / files.TRAINER_STATE] if is_checkpoint else []) or self._whole_folder()
        if files.is_parquet(path):
            read_columns(path)
            return self._whole_folder() if path.parent != self.folder else None
        if path.parent == self.guard:
            return self._whole_folder()
        return path, _read_file(path)

    def _whole_folder(self) -> _Found | None:
        found = self._guards_metrics()
        if found and (later := self._later_run(found)):
            found, self.guard_is_outdated = later, True
        found = found or self._first_state(files.trainer_states(self.folder))
        found = found or self._event_files() or self._only_log_file()
        if found or files.has_guard_files(self.guard) or files.completion_files(self.folder):
            return found
        damage = f" (could not read {', '.join(self.damaged)})" if self.damaged else ""
        runs = sorted(path.parent.name for path in self.folder.glob(f"*/{storage.GUARD_DIR}"))
        inside = f" Give one of the folders in it: {', '.join(runs[:10])}." if runs else ""
        raise ValueError(
            f"{self.folder} holds no run: it has no {storage.GUARD_DIR}/ files, no {files.TRAINER_STATE} with logged "
            f"metrics there or in a checkpoint, no TensorBoard events, no log file and no completions{damage}."
            f"{inside}"
        )

    def _guards_metrics(self) -> _Found | None:
        path = self.guard / storage.METRICS_FILE
        parsed = self._attempt(path, _parse_guards_metrics)
        if not parsed:
            return None
        max_steps = self._attempt(self.guard / storage.SNAPSHOT_FILE, _planned_steps)
        return _if_any_rows(path, replace(parsed, max_steps=max_steps))

    def _later_run(self, guarded: _Found) -> _Found | None:
        """A state that was saved after the guard's last line, and whose last step the guard did not see."""
        written = {path: path.stat().st_mtime for path in files.trainer_states(self.folder) if path.is_file()}
        # Files that were copied together have much the same time, in no order.
        later = [path for path, time in written.items() if time > guarded[0].stat().st_mtime + _COPIED_WITHIN]
        if not (found := self._first_state(sorted(later, key=lambda path: -written[path]))):
            return None
        last = next((row for row in reversed(found[1].rows) if math.isfinite(row.get("reward", math.nan))), None)
        seen = next((row for row in guarded[1].rows if last and row["step"] == last["step"]), {})
        return found if last and not math.isclose(seen.get("reward", math.inf), last["reward"], rel_tol=1e-3) else None

    def _first_state(self, paths: list[Path]) -> _Found | None:
        states = ((path, self._attempt(path, _parse_state)) for path in paths)
        return next((found for path, parsed in states if parsed and (found := _if_any_rows(path, parsed))), None)

    def _event_files(self) -> _Found | None:
        paths = sorted(path for path in self.folder.rglob("*tfevents*") if path.is_file())
        if not paths:
            return None
        # Each output_dir has its own runs/, in which every start or resume makes a new folder.
        places = [path.relative_to(self.folder) for path in paths]
        refuse_several_runs(self.folder, (p.parents[2].as_posix() for p in places if p.parent.parent.name == "runs"))
        require_tensorboard(self.folder)
        read = [result for path in paths if (result := self._attempt(path, parse_events))]
        parts = [parsed for _, parsed in sorted(read, key=lambda result: result[0]) if parsed.rows]
        joined = Parsed([row for part in parts for row in part.rows], parts[-1].max_steps if parts else None)
        return _if_any_rows(paths[0] if len(paths) == 1 else self.folder, joined)

    def _only_log_file(self) -> _Found | None:
        logs, too_large = {}, None
        for path in sorted(self.folder.iterdir()):
            if path.suffix in _LOG_SUFFIXES and path.is_file():
                try:
                    logs[path] = _read_file(path)
                except files.TooLargeError as error:
                    too_large = error
                except (OSError, _NoLogError):
                    # Most such files are a tokenizer, a config or a data set.
                    continue
        if too_large and not logs:
            raise too_large
        if len(logs) > 1:
            raise ValueError(f"{self.folder} holds several logs ({', '.join(p.name for p in logs)}): name one of them.")
        return next(iter(logs.items()), None)

    def _attempt(self, path: Path, read: Callable[[Path], T]) -> T | None:
        try:
            return read(path) if path.is_file() else None
        except (storage.NewerFormatError, files.TooLargeError):
            raise
        except (OSError, ValueError, RecursionError):
            if (name := path.relative_to(self.folder).as_posix()) not in self.damaged:
                self.damaged.append(name)
            return None


class _NoLogError(ValueError):
    pass


def _read_file(path: Path) -> History:
    if is_event_file(path):
        require_tensorboard(path)
        _, parsed = parse_events(path)
    else:
        parsed = _parse_text(files.read_text(path), path)
    history = to_history(parsed)
    if not history.rows:
        raise _NoLogError(
            f"{path} holds no training log: no rows of metrics such as loss or reward were found in it as "
            f"{files.TRAINER_STATE}, JSON, JSONL, console output, CSV or TensorBoard events."
        )
    return history


def _parse_text(text: str, path: Path) -> Parsed:
    document = load_json(text)
    if document is not None:
        parsed = parse_document(document)
        # One object alone is a row only in JSONL: a tokenizer's vocab.json has "loss" and "step" too.
        if parsed.rows or path.suffix == ".json":
            return parsed
    if path.suffix == ".json" or is_json_lines(text):
        return parse_lines(text, path)
    if path.suffix == ".csv" or is_table(text):
        parsed = parse_table(text, path)
        if any(parsed.rows):
            return parsed
    return parse_console(text)


def _parse_guards_metrics(path: Path) -> Parsed:
    text = files.read_text(path)
    parsed = parse_lines(text, path, only_the_guards=True)
    if text.strip() and not parsed.rows:
        raise ValueError(f"{path} has no line that the guard wrote.")
    return parsed


def _planned_steps(snapshot: Path) -> int | None:
    files.check_size(snapshot, snapshot.stat().st_size)
    return as_count(storage.read_json(snapshot).get("max_steps"))


def _parse_state(path: Path) -> Parsed:
    state = load_json(files.read_text(path))
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise ValueError(f"{path} has no log_history.")
    return parse_document(state)


def _if_any_rows(source: Path, parsed: Parsed) -> _Found | None:
    history = to_history(parsed)
    return (source, history) if history.rows else None
