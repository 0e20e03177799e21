"""Hands findings, metrics and snapshots to the console, the run's files and the callbacks."""

import math
import time
from pathlib import Path
from typing import Any, Literal

from ...audit.tokens import GAP_EDGES, RATIO_EDGES
from ...core.findings import Finding
from ...core.records import StepRecord
from ...core.snapshot import Snapshot, Verdict
from ...engine.runner import attempt
from ...reporting import console
from ...reporting.files import RunFiles
from .guard import Guard
from .loss import reshapes_kl
from .token_views import gap_profile, token_rows

_SECONDS_BETWEEN_SNAPSHOTS = 10
_TASKS_IN_SNAPSHOT = 200
_LOGGED_AS_LARGEST = ("ratio/sampler_gap_max", "kl/max")
_LOGGED_AS_LATEST = ("tokens/", "tasks/", "findings/", "shadow/")
_EXPECTED_ZEROS = "Each batch gets one update, so a loss near 0 and a clip ratio of 0 are expected."


def verdict_of(guard: Guard, step: int, final: bool = False) -> Verdict:
    notes = [] if guard.run.reuses_batches else [_EXPECTED_ZEROS]
    if final and guard.scheduler is not None and guard.extensions.has_dataset:
        notes.append(guard.scheduler.feed.coverage())
    return guard.monitor.verdict(step, notes)


class Publisher:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._trainer = guard, guard.trainer
        self._files = RunFiles(Path(guard.trainer.args.output_dir)) if guard.ranks.index == 0 else None
        self._announced = 0
        self._last_snapshot = -math.inf
        self._write_failed = False
        self.verdict: Verdict | None = None

    def begin(self, step: int, already_announced: int) -> None:
        self._announced = already_announced
        if self._files:
            if already_announced:
                self._guard.monitor.log.restore_text(self._files.stored_findings())
            self._files.begin(step, self._guard.monitor.log.findings[:already_announced])
        self.announce()

    def announce(self) -> bool:
        """Pass on the findings that are new, and say whether there were any."""
        log = self._guard.monitor.log
        if self._files and self._files.error and not self._write_failed:
            self._write_failed = True
            log.add(_write_failure(self._guard.step, self._files), source="guard")
        new, self._announced = log.findings[self._announced :], len(log.findings)
        if self._files and (new or self._files.error):
            self._files.error = None
            self._files.write_findings(log.findings)
        for finding in new:
            if self._files:
                console.show(finding)
            self._call("on_finding", finding=finding)
        return bool(new)

    def step_ended(self, record: StepRecord, is_first: bool, will_log: bool) -> None:
        self._log_metrics(record)
        had_news = self.announce()
        self.verdict = verdict_of(self._guard, record.step)
        if is_first and self._files and not record.final:
            console.show(self.verdict)
        if had_news or is_first or (will_log and time.monotonic() - self._last_snapshot > _SECONDS_BETWEEN_SNAPSHOTS):
            self._snapshot("running")

    def logged(self, step: int, logs: dict[str, Any]) -> None:
        if self._files:
            self._files.add_metrics(step, logs)

    def finish(self, step: int, stopped: bool) -> None:
        self.announce()
        self.verdict = verdict_of(self._guard, step, final=True)
        self._snapshot("stopped" if stopped else "finished")
        self.announce()
        if self._files:
            console.show(self.verdict)

    def _log_metrics(self, record: StepRecord) -> None:
        """TRL logs the mean of each list at the next logging step."""
        settings, logged = self._guard.run.settings, self._trainer._metrics["train"]
        if "kl/value" in record.metrics and reshapes_kl(self._trainer.importance_sampling_level, settings):
            logged["kl"] = [*logged["guard/kl/value"], record.metrics["kl/value"]]  # TRL's own is missing or off.
        severities = [finding.severity for finding in self._guard.monitor.log.findings]
        counts = {f"findings/{severity}s": severities.count(severity) for severity in ("warning", "error")}
        for name, value in (record.metrics | counts).items():
            values = logged[f"guard/{name}"]
            if name in _LOGGED_AS_LARGEST:
                values[:] = [max([*values, float(value)])]
            elif name.startswith(_LOGGED_AS_LATEST):
                values[:] = [value]
            else:
                values.append(float(value))

    def _snapshot(self, state: Literal["running", "finished", "stopped"]) -> None:
        if not self._files or "snapshot" in self._guard.monitor.switched_off:
            return
        self._last_snapshot = time.monotonic()
        snapshot, error = attempt(lambda: self._take_snapshot(state))
        if error:
            self._guard.fail("snapshot", error)
            return
        self._files.write_snapshot(snapshot)
        self._call("on_snapshot", snapshot=snapshot)

    def _take_snapshot(self, state: Literal["running", "finished", "stopped"]) -> Snapshot:
        guard, progress, details = self._guard, self._trainer.state, dict[str, Any]()
        if guard.audited is not None:
            batch, totals = guard.audited
            details["gap_histogram"] = {"edges": GAP_EDGES.tolist(), "counts": totals["gap_bins"].tolist()}
            details["ratio_histogram"] = {"edges": RATIO_EDGES.tolist(), "counts": totals["ratio_bins"].tolist()}
            details["token_rows"] = token_rows(batch, self._trainer._tokenizer)
            details["worst_tokens"] = gap_profile(batch, self._trainer._tokenizer)[1]
        if (ledger := self._trainer.ledger) is not None:
            details |= {"task_counts": ledger.counts(), "tasks": ledger.most_urgent(_TASKS_IN_SNAPSHOT)}
        assert self.verdict is not None
        steps = progress.global_step, progress.max_steps
        return Snapshot(*steps, state, time.time(), self.verdict, routes=dict(guard.routes), **details)

    def _call(self, event: str, **payload: Any) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if handler := getattr(callback, event, None):
                handler(trainer.args, trainer.state, trainer.control, **payload)


def _write_failure(step: int, files: RunFiles) -> Finding:
    return Finding(
        "guard.write_failed",
        "warning",
        step,
        f"The guard could not write to {files.folder}. Training goes on.",
        {"summary": f"{files.error}."},
        "free some space, or check the folder's permissions. Findings are kept, and written once that is possible.",
    )
