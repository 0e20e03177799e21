"""The files of a run, in `OUTPUT_DIR/guard`. A write that fails is remembered, and never raised."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from ..monitor import storage
from ..monitor.findings import Finding, stored_finding
from ..monitor.rollouts import Rollouts
from ..monitor.snapshot import Snapshot
from .redaction import without_secrets
from .rollout_log import RolloutLog

_OF_THE_WHOLE_RUN = (storage.SETTINGS_FILE, storage.ROLLBACKS_FILE, storage.ABANDONED_DIR, storage.ROLLOUTS_DIR)
_FILES = (storage.FINDINGS_FILE, storage.METRICS_FILE, storage.SNAPSHOT_FILE)


def keep_off_the_hub(output_dir: Path) -> None:
    """`push_to_hub` uploads all that the folder's `.gitignore` does not list, and these files quote prompts."""
    path = output_dir / ".gitignore"
    lines = path.read_text("utf-8", "surrogateescape").splitlines() if path.exists() else []
    aside = [f"/{why}-checkpoint-*/" for why in ("damaged", "abandoned", "interrupted", "stopped", "earlier-*")]
    if missing := [line for line in (f"/{storage.GUARD_DIR}/", *aside) if line not in lines]:
        storage.write_atomically(path, "\n".join([*lines, *missing, ""]).encode("utf-8", "surrogateescape"))


class RunFiles:
    def __init__(self, output_dir: Path, rollout_log_mb: float) -> None:
        self._rollouts = RolloutLog(output_dir, rollout_log_mb)
        self.folder = output_dir / storage.GUARD_DIR
        self.error: OSError | None = None
        self._findings_written: int | None = None  # None while the file cannot be trusted

    def begin(self, step: int, findings: Sequence[Finding], rollback: int | None) -> None:
        """Wind the files back to `step`. What that drops is kept in `earlier/`."""
        self._try(lambda: self._wind_back(step, findings))
        self._try(lambda: self._rollouts.begin(step, rollback))
        self.write_findings(findings)

    def stored_findings(self) -> list[Finding]:
        return read_findings(self.folder.parent, [])

    def write_findings(self, findings: Sequence[Finding]) -> None:
        """Append the new ones. After a failed write the whole file is written again, so none is lost."""
        path, written = self.folder / storage.FINDINGS_FILE, self._findings_written

        def write() -> None:
            if written is None:
                storage.write_lines(path, [finding.to_dict() for finding in findings])
            else:
                for finding in findings[written:]:
                    storage.append_line(path, finding.to_dict())

        self._findings_written = len(findings) if self._try(write) else None

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._try(lambda: storage.append_line(self.folder / storage.METRICS_FILE, {**metrics, "step": step}))

    def write_snapshot(self, snapshot: Snapshot) -> None:
        self._try(lambda: storage.write_json(self.folder / storage.SNAPSHOT_FILE, asdict(snapshot), version=5))

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        self._try(lambda: storage.write_json(self.folder / storage.SETTINGS_FILE, without_secrets(settings)))

    def add_rollouts(self, step: int, rollouts: Rollouts, names: Sequence[str], findings: Sequence[Finding]) -> None:
        self._try(lambda: self._rollouts.add(step, rollouts, names, findings))

    def _wind_back(self, step: int, findings: Sequence[Finding]) -> None:
        present = [self.folder / name for name in _FILES if (self.folder / name).is_file()]
        kept = [line for line in storage.read_metrics(self.folder / storage.METRICS_FILE) if 0 < step >= line["step"]]
        stored = self.stored_findings()
        loses_metrics = self._count_lines(storage.METRICS_FILE) > len(kept)
        loses_findings = self._count_lines(storage.FINDINGS_FILE) > min(len(findings), len(stored))
        if present and (not step or loses_metrics or loses_findings):
            archive = next(path for n in count(1) if not (path := self.folder / "earlier" / str(n)).exists())
            archive.mkdir(parents=True, exist_ok=True)
            for path in present:
                shutil.copy2(path, archive)
            for name in _OF_THE_WHOLE_RUN if not step else ():
                if (self.folder / name).exists():
                    (self.folder / name).rename(archive / name)
        (self.folder / storage.SNAPSHOT_FILE).unlink(missing_ok=True)
        storage.write_lines(self.folder / storage.METRICS_FILE, kept)

    def _count_lines(self, name: str) -> int:
        path = self.folder / name
        return len(path.read_bytes().splitlines()) if path.is_file() else 0

    def _try(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except OSError as error:
            self.error = error
            return False
        return True


def read_findings(folder: Path, damaged: list[str]) -> list[Finding]:
    """Those that can be read. A line that a kill cut short is no damage."""
    path, findings = folder / storage.GUARD_DIR / storage.FINDINGS_FILE, []
    with storage.noting_damage(path, folder, damaged):
        for record in filter(None, map(storage.load_json, path.read_bytes().splitlines())):
            with storage.noting_damage(path, folder, damaged):
                findings.append(stored_finding(storage.checked_version(record, path)))
    return findings
