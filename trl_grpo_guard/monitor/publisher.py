"""Hands a run's findings, metrics and snapshots to the console, the run's files and a listener."""

import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..learned.sample import Sample
from ..learned.table import Pattern, learned
from ..report import console
from ..report.console import top_patterns
from ..report.files import RunFiles
from ..report.rollout_files import refill
from .findings import Finding, FindingLog, make_finding
from .history import History
from .records import RunFacts
from .rollouts import Rollouts
from .snapshot import RunState, Snapshot, Verdict
from .upgrades import upgraded_finding

_SECONDS_BETWEEN_SNAPSHOTS = 10


T = TypeVar("T")


class Watched(Protocol):
    """What is needed of a `Watch`."""

    history: History
    log: FindingLog

    @property
    def stopped_by(self) -> Finding | None: ...

    def contain(self, part: str, action: Callable[[], T]) -> T | None: ...

    def take_last_look(self) -> None: ...

    def judge(self, has_ended: bool, remarks: Sequence[str] = ()) -> Verdict: ...


class Listener(Protocol):
    def on_finding(self, finding: Finding) -> None: ...

    def on_snapshot(self, snapshot: Snapshot, learned: Callable[[], list[Pattern]]) -> None: ...


class Publisher:
    """Every rank has one, and only the main one prints and writes.

    Args:
        notes: Sentences to put under the verdict. It is told whether the run has ended.
        details: Adds to a snapshot what only the adapter has.
    """

    def __init__(
        self,
        watch: Watched,
        output_dir: Path | None,
        is_main: bool = True,
        listener: Listener | None = None,
        notes: Callable[[bool], Sequence[str]] = lambda ended: (),
        details: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> None:
        self._watch, self._is_main, self._listener = watch, is_main, listener
        self._files = (
            RunFiles(output_dir, watch.history.facts.settings.rollout_log_mb)
            if is_main and output_dir is not None
            else None
        )
        self._output_dir, self._notes, self._details = output_dir, notes, details
        self._announced, self._sample = 0, Sample()
        self._last_snapshot = -math.inf
        self._write_failed = self._details_failed = self._has_stepped = self._has_ended = False

    @property
    def verdict(self) -> Verdict | None:
        return self._verdict() if self._has_stepped or self._has_ended else None

    def patterns(self) -> list[Pattern]:
        """What has changed in the text so far. It is worked out when asked, and only the main rank has any."""
        return learned(self._sample)

    def begin(self, restored: int = 0, rollback: int | None = None) -> None:
        """The first `restored` findings are from before a restart, and are not said again.

        `rollback` is the number of the one that this start completes.
        """
        log, self._announced = self._watch.log, restored

        def restore_text(files: RunFiles) -> None:
            log.restore_text([upgraded_finding(finding) for finding in files.stored_findings()])

        if restored:
            self._write("reading earlier findings", restore_text)
        self._write(
            "opening its files", lambda files: files.begin(self._watch.history.step, log.findings[:restored], rollback)
        )
        self._sample = Sample()
        if self._watch.history.step:
            self._write("reading earlier rollouts", lambda files: refill(self._sample, files.folder.parent))
        if hasattr((facts := self._watch.history.facts).args, "to_dict"):
            self._write("storing the settings", lambda files: files.write_settings(_settings_in_force(facts)))
        self.announce()

    def announce(self) -> bool:
        """Pass on the findings that are new, and say whether there were any."""
        log = self._watch.log
        if self._files and self._files.error and not self._write_failed:
            self._write_failed = True
            log.add(_write_failure(self._watch.history.step, self._files), source="reporting")
        new, self._announced = log.findings[self._announced :], len(log.findings)
        if self._files and (new or self._files.error):
            self._files.error = None
            self._write("storing the findings", lambda files: files.write_findings(log.findings))
        for finding in new:
            self.show(finding)
            if self._listener:
                self._listener.on_finding(finding)
        return bool(new)

    def step_ended(self, logs: bool = True, rollouts: Rollouts | None = None) -> None:
        """`logs` is whether the trainer logs at this step."""
        if rollouts is not None:
            step, names, findings = (
                self._watch.history.step,
                self._watch.history.facts.reward_names,
                self._watch.log.findings,
            )
            self._write("storing the rollouts", lambda files: files.add_rollouts(step, rollouts, names, findings))
            if self._is_main:
                self._watch.contain("sampling the text", partial(self._sample.add, step, rollouts, names))
        had_news, is_first, self._has_stepped = self.announce(), not self._has_stepped, True
        if had_news or is_first or (logs and time.monotonic() - self._last_snapshot > _SECONDS_BETWEEN_SNAPSHOTS):
            self._snapshot("running")

    def logged(self, step: int, logs: Mapping[str, Any]) -> None:
        self._write("storing the metrics", lambda files: files.add_metrics(step, logs))

    def finish(self) -> Verdict:
        self._watch.take_last_look()
        self._has_ended = True
        self.announce()
        self._snapshot("stopped" if self._watch.stopped_by else "finished")
        self.announce()
        verdict = self._verdict()
        patterns = top_patterns(self._watch.contain("reading the text", self.patterns) or [])
        how = f"\n  {console.how_to_open(self._output_dir)}" if self._output_dir else ""
        self.show(f"{verdict}{patterns}{how}")
        self.announce()
        return verdict

    def crashed(self, error: BaseException, checkpoint: Path | None) -> None:
        """`checkpoint` is the newest that there is."""
        self._watch.log.add(_crash(self._watch.history.step + 1, error, checkpoint), source="guard")
        self._has_stepped = True
        try:
            self.announce()
        finally:  # The listener may be what crashed the run.
            self._snapshot("crashed")

    def _snapshot(self, state: RunState) -> None:
        if not self._is_main or (verdict := self.verdict) is None:
            return
        self._last_snapshot, watch = time.monotonic(), self._watch
        plain = Snapshot(watch.history.step, watch.history.facts.planned_steps or 0, state, time.time(), verdict)
        detailed = None if self._details_failed else watch.contain("taking a snapshot", partial(self._details, plain))
        snapshot, self._details_failed = detailed or plain, detailed is None
        self._write("storing a snapshot", lambda files: files.write_snapshot(snapshot))
        if self._listener:
            self._listener.on_snapshot(snapshot, self.patterns)

    def _verdict(self) -> Verdict:
        notes = self._watch.contain("noting what to expect", partial(self._notes, self._has_ended))
        return self._watch.judge(self._has_ended, notes or ())

    def show(self, message: object) -> None:
        if self._is_main:
            self._watch.contain("printing", lambda: console.show(message))

    def _write(self, part: str, write: Callable[[RunFiles], None]) -> None:
        if self._files:
            self._watch.contain(part, partial(write, self._files))


def finding_counts(findings: Sequence[Finding]) -> dict[str, float]:
    severities = [finding.severity for finding in findings]
    return {f"findings/{severity}s": severities.count(severity) for severity in ("warning", "error")}


def _settings_in_force(facts: RunFacts) -> dict[str, Any]:
    settings = facts.args.to_dict() | ({"model_name_or_path": facts.model_name} if facts.model_name else {})
    return settings | ({"refill_rounds": facts.settings.refill_rounds} if "refill_rounds" in settings else {})


def _crash(step: int, error: BaseException, checkpoint: Path | None) -> Finding:
    evidence: dict[str, Any] = {"checkpoint": checkpoint}
    if isinstance(error, KeyboardInterrupt):
        return make_finding(
            "guard.crashed", step, "interrupted", "can_go_on" if checkpoint else None, evidence=evidence
        )
    # An exception's message may quote a prompt, so it is kept with the evidence that stays local.
    evidence["samples"] = [{"error": str(error)[:2000]}] if str(error) else []
    evidence["traceback"] = "".join(traceback.format_exception(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return make_finding(
        "guard.crashed",
        step,
        "checkpoint" if checkpoint else None,
        evidence=evidence,
        exception=type(error).__name__,
        frame=frame,
        file=Path(frame.filename).name,
    )


def _write_failure(step: int, files: RunFiles) -> Finding:
    return make_finding("guard.write_failed", step, folder=files.folder, error=files.error)
