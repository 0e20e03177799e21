"""Reads what a run left on disk, whether it finished, crashed or is still going."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..core import storage
from ..core.findings import Finding
from ..core.snapshot import Snapshot, Status, Verdict

T = TypeVar("T")
Series = dict[int, float]

_TRAINER_STATE = "trainer_state.json"
_DAMAGE = (OSError, ValueError, TypeError, KeyError, RecursionError)


@dataclass
class Run:
    """Attributes:
    metrics: For each key, its finite values by step, in order.
    damaged: The files that are there but could not be read.
    """

    folder: Path
    metrics: dict[str, Series] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    snapshot: Snapshot | None = None
    damaged: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        steps = [max(series) for series in self.metrics.values()] + [finding.step for finding in self.findings]
        return max([*steps, self.snapshot.step if self.snapshot else 0])


def load_run(folder: Path) -> Run:
    """Read an output folder. One with none of the guard's metrics is read from transformers' own log."""
    folder = folder.resolve()
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Give the output_dir of a run.")
    if folder.name == storage.GUARD_DIR and (folder / storage.METRICS_FILE).exists():
        folder = folder.parent
    run = Run(folder)
    guard = folder / storage.GUARD_DIR
    run.snapshot = _attempt(run, guard / storage.SNAPSHOT_FILE, lambda p: Snapshot.from_dict(storage.read_json(p)))
    run.findings = _attempt(run, guard / storage.FINDINGS_FILE, lambda _: read_findings(folder)) or []
    run.metrics = _attempt(run, guard / storage.METRICS_FILE, lambda path: _by_key(storage.read_lines(path))) or {}
    for path in [] if run.metrics else _trainer_states(folder):
        run.metrics = _attempt(run, path, lambda path: _by_key(json.loads(path.read_bytes())["log_history"])) or {}
        if run.metrics:
            break
    if not (run.metrics or run.findings or run.snapshot or guard.joinpath(storage.METRICS_FILE).exists()):
        damage = f" Could not read {', '.join(run.damaged)}." if run.damaged else ""
        raise ValueError(
            f"{folder} holds no run: it has neither the guard's files in {storage.GUARD_DIR}/ nor a {_TRAINER_STATE} "
            f"with logged metrics, there or in a checkpoint.{damage}"
        )
    return run


def read_findings(folder: Path) -> list[Finding]:
    path = folder / storage.GUARD_DIR / storage.FINDINGS_FILE
    return [Finding(**record) for record in storage.read_lines(path)] if path.exists() else []


def worst_status(statuses: Iterable[str]) -> Status:
    present = set(statuses)
    ranked: tuple[Status, ...] = ("error", "warning", "ok")
    return next((status for status in ranked if status in present), "not checked")


def overall_status(verdict: Verdict) -> Status:
    return worst_status(link.status for link in verdict.links)


def _attempt(run: Run, path: Path, read: Callable[[Path], T]) -> T | None:
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except storage.NewerFormatError:
        raise
    except _DAMAGE:
        run.damaged.append(path.relative_to(run.folder).as_posix())
        return None


def _trainer_states(folder: Path) -> list[Path]:
    """The folder's own, then those of its checkpoints, newest first."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*") if path.is_dir()}
    newest_first = sorted((path for path in steps if steps[path].isdecimal()), key=lambda path: -int(steps[path]))
    return [place / _TRAINER_STATE for place in (folder, *newest_first)]


def _by_key(lines: Iterable[dict[str, Any]]) -> dict[str, Series]:
    kept: list[dict[str, Any]] = []
    for line in lines:
        # The closing line holds totals of the whole run, not values of its last step.
        if "step" not in line or "train_runtime" in line:
            continue
        # A resumed run goes back to its checkpoint, and the steps after that never happened.
        while kept and kept[-1]["step"] > line["step"]:
            kept.pop()
        kept.append(line)
    metrics: dict[str, Series] = {}
    for line in kept:
        step = int(line["step"])
        for key, value in line.items():
            if key != "step" and isinstance(value, int | float) and math.isfinite(value):
                metrics.setdefault(key, {})[step] = value
    return metrics
