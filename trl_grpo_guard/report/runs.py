"""A run as the page shows it, and the guard's own files that it is read from."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..learned.table import Pattern
from ..monitor import storage
from ..monitor.findings import Finding, with_rollbacks
from ..monitor.logged import numbers_in, with_current_names
from ..monitor.snapshot import Snapshot, Status
from ..monitor.upgrades import stored_snapshot
from .files import read_findings
from .rollout_files import StepKey

Series = dict[int, float]


class StoredStep(NamedTuple):
    rows: list[dict[str, Any]]  # one for each rollout, with the columns of `Run.rollouts`
    groups: int  # that the step had, stored or not


# A reader returns `None` where its file cannot be read.
StepReaders = Mapping[StepKey, Callable[[], StoredStep | None]]


@dataclass
class StoredRun:
    """Attributes:
    metrics: For each key, its finite values by step, in order.
    damaged: The files that are there but could not be read.
    label: Its name, where that is not its folder's.
    abandoned: For each rollback, the metrics of the steps that it gave up.
    learned: `None` where no text was stored.
    """

    folder: Path
    metrics: dict[str, Series] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    snapshot: Snapshot | None = None
    damaged: list[str] = field(default_factory=list)
    label: str | None = None
    abandoned: list[dict[str, Series]] = field(default_factory=list)
    rollouts: StepReaders = field(default_factory=dict)
    settings: dict[str, Any] | None = None
    learned: list[Pattern] | None = None

    @property
    def standing_findings(self) -> list[Finding]:
        """All but those of abandoned steps."""
        return [finding for finding, rollback in with_rollbacks(self.findings) if rollback is None]

    @property
    def last_step(self) -> int:
        steps = [max(series) for series in self.metrics.values()] + [f.step for f in self.standing_findings]
        return max([*steps, self.snapshot.step if self.snapshot else 0])


def read_guard_files(folder: Path) -> StoredRun:
    """The findings and the snapshot, whether the run finished, crashed or is still going."""
    run, guard = StoredRun(folder), folder / storage.GUARD_DIR
    run.findings = read_findings(folder, run.damaged)
    with storage.noting_damage(guard / storage.SNAPSHOT_FILE, folder, run.damaged):
        run.snapshot = stored_snapshot(storage.read_json(guard / storage.SNAPSHOT_FILE), run.findings)
    return run


def has_ended(snapshot: Snapshot) -> bool:
    return snapshot.state in ("finished", "stopped")


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def series_by_key(rows: Iterable[Mapping[str, float]]) -> dict[str, Series]:
    """Under the keys that TRL logs today."""
    metrics, present_name = defaultdict[str, Series](dict), cache(lambda key: next(iter(with_current_names({key: 0}))))
    for row in rows:
        step = int(row["step"])
        for key, value in row.items():
            if key != "step" and math.isfinite(value):
                metrics[present_name(key)][step] = value
    return dict(metrics)


def read_abandoned(folder: Path, damaged: list[str]) -> list[dict[str, Series]]:
    """For each rollback in order, the metrics of the steps that it gave up."""
    paths = (folder / storage.GUARD_DIR / storage.ABANDONED_DIR).glob("*.jsonl")
    stretches = []
    for path in sorted((path for path in paths if path.stem.isdecimal()), key=lambda path: int(path.stem)):
        with storage.noting_damage(path, folder, damaged):
            stretches.append(series_by_key(map(numbers_in, storage.read_metrics(path))))
            if path.stat().st_size and not stretches[-1]:
                raise ValueError("It has no readable row.")
    return stretches


def worst_status(statuses: Iterable[str]) -> Status:
    present = set(statuses)
    ranked: tuple[Status, ...] = ("error", "warning", "ok")
    return next((status for status in ranked if status in present), "not checked")
