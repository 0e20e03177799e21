"""The files of a run, in `OUTPUT_DIR/guard`: one run at a time, off the Hub, and never in the way of a save."""

import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from enum import Enum
from itertools import count
from pathlib import Path, PurePath
from typing import IO, Any

from ..monitor import storage
from ..monitor.checkpoints import are_of_two_runs
from ..monitor.findings import Finding, stored_finding
from ..monitor.rollouts import Rollouts
from ..monitor.snapshot import Snapshot
from .rollout_log import RolloutLog, stored_steps

if sys.platform != "win32":
    import fcntl

EARLIER_DIR = "earlier"
_EARLIER_STARTS_KEPT = 10
# A resume winds the first back to its step. A new run in the same folder puts both away.
_OF_THE_STEPS_SO_FAR = (storage.FINDINGS_FILE, storage.METRICS_FILE, storage.SNAPSHOT_FILE)
_OF_THE_WHOLE_RUN = (
    storage.SETTINGS_FILE,
    storage.ROLLBACKS_FILE,
    storage.ABANDONED_DIR,
    storage.ROLLOUTS_DIR,
    storage.NON_FINITE_DIR,
)
# With no slash in front, so that they also hold for a run in a folder below.
_NOT_UPLOADED = (
    f"{storage.GUARD_DIR}/",
    *(f"{why}-checkpoint-*/" for why in ("damaged", "abandoned", "interrupted", "stopped", "earlier-*")),
)


def keep_off_the_hub(output_dir: Path) -> None:
    """List the guard's files in `.gitignore`. They quote prompts, and an upload of the folder takes all the rest."""
    path = output_dir / ".gitignore"
    lines = path.read_text("utf-8", "surrogateescape").splitlines() if path.exists() else []
    missing = [line for line in _NOT_UPLOADED if line not in lines]
    if missing:
        storage.write_atomically(path, "\n".join([*lines, *missing, ""]).encode("utf-8", "surrogateescape"))


class RunFolder:
    """The folder in which a run has `guard/` to itself. While another run is at work there, it is `concurrent-N` below.

    Args:
        knows_its_end: Whether the owner calls `release` even after a crash. A callback and a `Watch` hear of none, so
            a later run in the same process takes their folder, and they move on if they turn out to be alive.
    """

    _held: "dict[Path, RunFolder]" = {}  # noqa: RUF012  (A file's lock does not keep out the process that holds it.)

    def __init__(self, output_dir: Path, knows_its_end: bool = False) -> None:
        self.output_dir = self.path = output_dir
        self.was_taken = False  # by a later run
        self._knows_its_end = knows_its_end
        self._lock: IO[str] | None = None

    def claim(self) -> Path:
        """Take the first folder that is free, unless one is held already, and return it."""
        if self not in self._held.values():
            others = (self.output_dir / f"concurrent-{number}" for number in count(1))
            if self.was_taken or not self._take(self.output_dir):
                next(path for path in others if not path.exists() and self._take(path))
            self.was_taken = False
        return self.path

    def release(self) -> None:
        for path in [path for path, holder in self._held.items() if holder is self]:
            del self._held[path]
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def _take(self, path: Path) -> bool:
        holder = self._held.get(path.resolve())
        if holder is not None:
            if holder._knows_its_end:
                return False
            holder.release()
            holder.was_taken = True
        try:
            keep_off_the_hub(path)
            (path / storage.GUARD_DIR).mkdir(exist_ok=True)
            self._lock = (path / storage.GUARD_DIR / ".lock").open("a")
        except OSError:  # The first write will say what is wrong with the folder.
            pass
        if self._lock is not None and _is_locked_by_another_process(self._lock):
            self.release()
            return False
        self.path = path
        self._held[path.resolve()] = self
        return True


def _is_locked_by_another_process(file: IO[str]) -> bool:
    """Otherwise lock it. Unlike `flock`, this lock ends with its process, whatever workers that has forked."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error is from a file system that has no locks.
        return isinstance(error, BlockingIOError | PermissionError)
    return False


class RunFiles:
    """Writes a run's files. A write that fails is remembered in `error`, and never raised.

    Attributes:
        reserved: The bytes that the next save will need, which the rollout log leaves free.
        resumed_history: The trainer's log in the checkpoint. Files that tell another story are put away whole.
    """

    def __init__(self, run_folder: RunFolder, rollout_log_mb: float) -> None:
        self._run_folder = run_folder
        self._rollout_log_mb = rollout_log_mb
        self._rollouts = RolloutLog(run_folder.path, rollout_log_mb)
        self._findings_written: int | None = None  # None while the file cannot be trusted
        self.error: OSError | None = None
        self.reserved = 0
        self.resumed_history: Sequence[Mapping[str, Any]] = ()

    @property
    def output_dir(self) -> Path:
        if self._run_folder.was_taken:
            self._open()
        return self._run_folder.path

    @property
    def folder(self) -> Path:
        return self.output_dir / storage.GUARD_DIR

    def begin(self, step: int, findings: Sequence[Finding], rollback: int | None) -> None:
        """Wind the files back to `step`. What that drops is kept in `earlier/`."""
        self._open()
        with self._noting_errors():
            rows = storage.read_metrics(self.folder / storage.METRICS_FILE) if step else []
            self._wind_back(0 if are_of_two_runs(rows, self.resumed_history) else step, findings)
        with self._noting_errors():
            self._rollouts.begin(step, rollback)
        self.write_findings(findings)

    def write_findings(self, findings: Sequence[Finding]) -> None:
        """Append the new ones. After a failed write the whole file is written again, so none is lost."""
        path = self.folder / storage.FINDINGS_FILE
        written = self._findings_written
        self._findings_written = None
        with self._noting_errors():
            if written is None:
                storage.write_lines(path, [finding.to_dict() for finding in findings])
            else:
                for finding in findings[written:]:
                    storage.append_line(path, finding.to_dict())
            self._findings_written = len(findings)

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        with self._noting_errors():
            storage.append_line(self.folder / storage.METRICS_FILE, {**metrics, "step": step})

    def write_snapshot(self, snapshot: Snapshot) -> None:
        with self._noting_errors():
            storage.write_json(self.folder / storage.SNAPSHOT_FILE, asdict(snapshot), version=5)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        with self._noting_errors():
            storage.write_json(self.folder / storage.SETTINGS_FILE, without_secrets(settings))

    def add_rollouts(self, step: int, rollouts: Rollouts, names: Sequence[str], findings: Sequence[Finding]) -> None:
        self.make_room(self.reserved)
        with self._noting_errors():
            spare_bytes = self._free_bytes() - self.reserved
            self._rollouts.add(step, rollouts, names, findings, spare_bytes)

    def make_room(self, needed: float) -> None:
        """Delete stored rollouts until the disk has `needed` bytes free, or none is left. Earlier runs' go first."""
        with suppress(OSError):
            for start in self._earlier_starts():
                if self._free_bytes() < needed:
                    _delete_rollouts(start)
            shortfall = needed - self._free_bytes()
            if shortfall > 0:
                self._rollouts.shrink_by(shortfall)

    def _open(self) -> None:
        self._rollouts = RolloutLog(self._run_folder.claim(), self._rollout_log_mb)
        self._findings_written = None

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def _wind_back(self, step: int, findings: Sequence[Finding]) -> None:
        metrics = self.folder / storage.METRICS_FILE
        kept = [line for line in storage.read_metrics(metrics) if line["step"] <= step] if step else []
        kept_findings = min(len(findings), len(read_findings(self.output_dir, [])))
        loses_lines = (
            len(_lines(metrics)) > len(kept) or len(_lines(self.folder / storage.FINDINGS_FILE)) > kept_findings
        )

        present = [self.folder / name for name in (*_OF_THE_STEPS_SO_FAR, *_OF_THE_WHOLE_RUN)]
        present = [path for path in present if path.exists()]
        if step:
            # A user's own file may have one of these names.
            moved = [path for path in present if path.suffix == ".json" and not _is_ours(path)]
            copied = [path for path in present if loses_lines and path.name in _OF_THE_STEPS_SO_FAR]
        else:
            moved = present
            copied = []
        if moved or copied:
            starts = self._earlier_starts()
            archive = self.folder / EARLIER_DIR / str(int(starts[-1].name) + 1 if starts else 1)
            archive.mkdir(parents=True)
            for path in copied:
                shutil.copy2(path, archive)
            for path in moved:
                path.replace(archive / path.name)
            self._bound_earlier_starts()
        (self.folder / storage.SNAPSHOT_FILE).unlink(missing_ok=True)
        storage.write_lines(metrics, kept)

    def _earlier_starts(self) -> list[Path]:
        """The folders in `earlier/`, oldest first."""
        return storage.numbered(self.folder / EARLIER_DIR)

    def _bound_earlier_starts(self) -> None:
        """Keep the latest few, and the rollouts of the latest that has any. Only what the guard wrote is deleted."""
        starts = self._earlier_starts()
        with_rollouts = [start for start in starts if stored_steps(start / storage.ROLLOUTS_DIR)]
        for start in with_rollouts[:-1]:
            _delete_rollouts(start)
        for start in starts[:-_EARLIER_STARTS_KEPT]:
            _delete_rollouts(start)
            for path in sorted(start.rglob("*"), reverse=True):
                if path.is_file() and path.suffix in (".json", ".jsonl") and _is_ours(path):
                    path.unlink()
            for path in [*sorted(start.rglob("*"), reverse=True), start]:
                with suppress(OSError):  # It is no empty folder.
                    path.rmdir()

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.is_file() else []


def _is_ours(path: Path) -> bool:
    """Whether the guard wrote every line, even if a kill cut one short."""
    start = b'{"format_version"'
    return path.is_file() and all(start.startswith(line[: len(start)]) for line in _lines(path))


def _delete_rollouts(guard_folder: Path) -> None:
    for key in stored_steps(guard_folder / storage.ROLLOUTS_DIR):
        (guard_folder / storage.ROLLOUTS_DIR / key.file_name).unlink(missing_ok=True)
    for batch in (guard_folder / storage.NON_FINITE_DIR).glob("step-*/rank-*.safetensors"):
        batch.unlink(missing_ok=True)


def read_findings(folder: Path, damaged: list[str]) -> list[Finding]:
    """Those that can be read. A line that a kill cut short is no damage."""
    path = folder / storage.GUARD_DIR / storage.FINDINGS_FILE
    findings = []
    with storage.noting_damage(path, folder, damaged):
        for record in filter(None, map(storage.load_json, path.read_bytes().splitlines())):
            with storage.noting_damage(path, folder, damaged):
                findings.append(stored_finding(storage.checked_version(record, path)))
    return findings


_SECRET_NAME = re.compile(r"(token|key|auth|headers|cookies?)$|secret|passw|credential|authorization", re.IGNORECASE)
_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?\s]*)\S*")  # A login comes before the host, and a signature in the query.


def without_secrets(value: Any) -> Any:
    """An object's text may quote anything, so only its type is kept."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item) for name, item in value.items() if not _is_secret(str(name), item)}
    if isinstance(value, list | tuple | set | frozenset):
        return [without_secrets(item) for item in value]
    if isinstance(value, Enum):
        return without_secrets(value.value)
    if isinstance(value, str | PurePath) or type(value).__name__ in ("dtype", "device"):
        return _URL.sub(r"\1\2", str(value))
    if hasattr(value, "tolist"):
        return without_secrets(value.tolist())
    return value if value is None or isinstance(value, int | float) else f"<{type(value).__name__}>"


def _is_secret(name: str, value: Any) -> bool:
    return not isinstance(value, bool) and _SECRET_NAME.search(name) is not None
