"""A run as the page shows it, and the guard's own files that it is read from."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..learned.table import Pattern
from ..monitor import storage
from ..monitor.findings import Finding, stored_finding
from ..monitor.logged import numbers_in, with_current_names
from ..monitor.snapshot import Snapshot, Status, Verdict
from .rollout_files import StepKey

Series = dict[int, float]

ROLLED_BACK = "guard.rolled_back"


class Rollback(NamedTuple):
    number: int  # counted from 1
    to_step: int


class Retreat(NamedTuple):
    """A rollback in steps: where the trouble began, where it was found, and where the run went back to."""

    began: int
    found: int
    returned: int
    cause: str  # the message of the finding that set it off

    def told_with(self, headline: str, leads: bool = False) -> str:
        story = f"{self.cause} At step {self.found} the run was rolled back to step {self.returned}."
        story = story[:1].lower() + story[1:]
        if story in headline:
            return headline
        return f"{story} {headline[:1].upper()}{headline[1:]}" if leads else f"{headline} Earlier, {story}"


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
    with storage.noting_damage(guard / storage.SNAPSHOT_FILE, folder, run.damaged):
        run.snapshot = Snapshot.from_dict(storage.read_json(guard / storage.SNAPSHOT_FILE))
    run.findings = read_findings(folder, run.damaged)
    return run


def has_ended(snapshot: Snapshot) -> bool:
    return snapshot.state in ("finished", "stopped")


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def start_of(finding: Finding) -> int:
    """The step at which the change began, where the finding says, or else its own."""
    since = finding.evidence.get("since_step")
    return since if type(since) is int else finding.step


def with_rollbacks(findings: Sequence[Finding]) -> list[tuple[Finding, Rollback | None]]:
    """Each finding, with the rollback that later abandoned its step."""
    places = [place for place, finding in enumerate(findings) if finding.code == ROLLED_BACK]
    rollbacks = {place: Rollback(number, findings[place].step) for number, place in enumerate(places, start=1)}
    return [
        (finding, next((r for at, r in rollbacks.items() if at > place and r.to_step < finding.step), None))
        for place, finding in enumerate(findings)
    ]


def retreats(findings: Sequence[Finding]) -> list[Retreat]:
    """One for each rollback, in order."""
    found = []
    for place, notice in enumerate(findings):
        if notice.code == ROLLED_BACK:
            cause = next((f for f in reversed(findings[:place]) if f.code == notice.evidence.get("cause")), None)
            cause = cause or next((f for f in reversed(findings[:place]) if f.severity == "error"), notice)
            found.append(Retreat(start_of(cause), cause.step, notice.step, str(cause.message)))
    return found


def has_cleared(finding: Finding, verdict: Verdict | None) -> bool:
    if verdict is None or not finding.is_problem or finding.step > verdict.step:
        return False
    if verdict.still_open is not None:
        return finding.key not in verdict.still_open
    # An older verdict lists the open codes in its failing links, each of which has the status of the worst.
    failing = [link for link in verdict.links if link.status in ("error", finding.severity)]
    return not any(finding.code in link.detail for link in failing)


def series_by_key(rows: Iterable[Mapping[str, float]]) -> dict[str, Series]:
    """Under the keys that TRL logs today."""
    metrics, present_name = defaultdict[str, Series](dict), cache(lambda key: next(iter(with_current_names({key: 0}))))
    for row in rows:
        step = int(row["step"])
        for key, value in row.items():
            if key != "step" and math.isfinite(value):
                metrics[present_name(key)][step] = value
    return dict(metrics)


def read_findings(folder: Path, damaged: list[str]) -> list[Finding]:
    """Those that can be read. A line that a kill cut short is no damage."""
    path, findings = folder / storage.GUARD_DIR / storage.FINDINGS_FILE, []
    with storage.noting_damage(path, folder, damaged):
        for record in filter(None, map(storage.load_json, path.read_bytes().splitlines())):
            with storage.noting_damage(path, folder, damaged):
                findings.append(stored_finding(storage.checked_version(record, path)))
    return findings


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
