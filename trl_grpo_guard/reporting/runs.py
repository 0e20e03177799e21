"""A run as the page shows it, and the guard's own files that it is read from."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..core import storage
from ..core.findings import Finding
from ..core.snapshot import Snapshot, Status, Verdict

T = TypeVar("T")
Series = dict[int, float]

_DAMAGE = (OSError, ValueError, TypeError, KeyError, RecursionError)


@dataclass
class StoredRun:
    """Attributes:
    metrics: For each key, its finite values by step, in order.
    damaged: The files that are there but could not be read.
    label: Its name, where that is not its folder's.
    """

    folder: Path
    metrics: dict[str, Series] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    snapshot: Snapshot | None = None
    damaged: list[str] = field(default_factory=list)
    label: str | None = None

    @property
    def last_step(self) -> int:
        steps = [max(series) for series in self.metrics.values()] + [finding.step for finding in self.findings]
        return max([*steps, self.snapshot.step if self.snapshot else 0])


def read_guard_files(folder: Path) -> StoredRun:
    """The findings and the snapshot, whether the run finished, crashed or is still going."""
    run, guard = StoredRun(folder), folder / storage.GUARD_DIR
    run.snapshot = _attempt(run, guard / storage.SNAPSHOT_FILE, lambda p: Snapshot.from_dict(storage.read_json(p)))
    run.findings = _attempt(run, guard / storage.FINDINGS_FILE, lambda _: read_findings(folder)) or []
    return run


def has_cleared(finding: Finding, verdict: Verdict | None) -> bool:
    if verdict is None or not finding.is_problem or finding.step > verdict.step:
        return False
    # A failing link's detail lists its open codes.
    return not any(finding.code in link.detail for link in verdict.links if link.status in ("warning", "error"))


def series_by_key(rows: Iterable[Mapping[str, float]]) -> dict[str, Series]:
    metrics: dict[str, Series] = {}
    for row in rows:
        for key, value in row.items():
            if key != "step" and math.isfinite(value):
                metrics.setdefault(key, {})[int(row["step"])] = value
    return metrics


def read_findings(folder: Path) -> list[Finding]:
    path = folder / storage.GUARD_DIR / storage.FINDINGS_FILE
    return [Finding(**record) for record in storage.read_lines(path)] if path.exists() else []


def worst_status(statuses: Iterable[str]) -> Status:
    present = set(statuses)
    ranked: tuple[Status, ...] = ("error", "warning", "ok")
    return next((status for status in ranked if status in present), "not checked")


def _attempt(run: StoredRun, path: Path, read: Callable[[Path], T]) -> T | None:
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except storage.NewerFormatError:
        raise
    except _DAMAGE:
        run.damaged.append(path.relative_to(run.folder).as_posix())
        return None
