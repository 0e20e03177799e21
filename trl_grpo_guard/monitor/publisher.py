"""Hands a run's findings, metrics and snapshots to the console, the run's files and the trackers."""

import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any

from ..learned.sample import Sample
from ..learned.table import Pattern, learned
from ..report import console
from ..report.files import RunFiles, RunFolder, read_findings
from ..report.rollout_log import refill
from ..report.trackers import Trackers, shares_text
from .findings import Finding, make_finding
from .monitor import Monitor
from .records import RunFacts
from .rollouts import Rollouts
from .snapshot import RunState, Snapshot, Verdict
from .upgrades import upgraded_finding

_SECONDS_BETWEEN_SNAPSHOTS = 10


def _on_the_main_rank(method: Callable[..., None]) -> Callable[..., None]:
    """Skip a method of `Publisher` on the other ranks, and turn an error in it into a finding."""

    @wraps(method)
    def contained(self: "Publisher", *args: Any, **kwargs: Any) -> None:
        if self._is_main:
            self._monitor.contain("reporting", partial(method, self, *args, **kwargs))

    return contained


class Publisher:
    """Every rank has one, and only the main one prints, writes and sends.

    Args:
        folder: Where the run's files go, if it has any.
        callbacks: The trainer's callbacks, where they are known.
        on_finding: Called on every rank. What it raises ends the run.
        remarks: Gives sentences to put under the verdict. It is told whether the run has ended.
        details: Adds to a snapshot what only the trainer has.
    """

    def __init__(
        self,
        monitor: Monitor,
        folder: RunFolder | None,
        is_main: bool = True,
        callbacks: Sequence[Any] = (),
        on_finding: Callable[[Finding], None] = lambda finding: None,
        remarks: Callable[[bool], Sequence[str]] = lambda has_ended: (),
        details: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> None:
        self._monitor, self._folder, self._is_main = monitor, folder, is_main
        self._on_finding, self._remarks, self._details = on_finding, remarks, details
        self._trackers = Trackers(monitor.facts.args if is_main else None, callbacks)
        self.files = RunFiles(folder, monitor.facts.settings.rollout_log_mb) if is_main and folder else None
        self._sample = Sample()
        self._announced = 0  # findings
        self._last_snapshot = -math.inf
        self._has_stepped = self._has_ended = False
        console.keep_trls_warnings_private()  # An evaluation or a diagnosis may come before training.

    @property
    def verdict(self) -> Verdict | None:
        return self._verdict() if self._has_stepped or self._has_ended else None

    def patterns(self) -> list[Pattern]:
        """What has changed in the text so far. It is worked out when asked, and only the main rank has any."""
        return learned(self._sample)

    def begin(self, already_said: int = 0, rollback: int | None = None) -> None:
        """Open the run's files and trackers.

        Args:
            already_said: How many of the findings are from before a restart.
            rollback: The number of the rollback that this start completes.
        """
        self._announced = already_said
        self._open(already_said, rollback)
        self.announce()

    def announce(self) -> bool:
        """Pass on the findings that are new, and return whether there were any."""
        log, files, already_said = self._monitor.log, self.files, self._announced
        if files and files.error:
            failure = make_finding(
                "guard.write_failed", self._monitor.history.step, folder=files.folder, error=files.error
            )
            log.add(failure, source="reporting")
        new = log.findings[already_said:]
        self._announced = len(log.findings)
        self._report(already_said)
        for finding in new:
            self._on_finding(finding)
        return bool(new)

    def step_ended(self, is_logged: bool = True, rollouts: Rollouts | None = None) -> None:
        if rollouts is not None:
            self._keep(rollouts)
        is_first, self._has_stepped = not self._has_stepped, True
        had_news = self.announce()
        is_due = is_logged and time.monotonic() - self._last_snapshot > _SECONDS_BETWEEN_SNAPSHOTS
        if had_news or is_first or is_due:
            self._snapshot("running")

    @_on_the_main_rank
    def logged(self, step: int, logs: Mapping[str, Any], unsent: Mapping[str, float] | None = None) -> None:
        """`unsent` are the guard's metrics that the trainer has not sent to its trackers with `logs`."""
        if self.files:
            self.files.add_metrics(step, {**logs, **(unsent or {})})
        self._trackers.logged(step, logs, unsent or {})

    def finish(self) -> Verdict:
        self._monitor.take_last_look()
        self._has_ended = True
        self.announce()
        self._snapshot("stopped" if self._monitor.stopped_by else "finished")
        self.announce()  # That write may have failed.
        verdict = self._verdict()
        self._show_verdict(verdict)
        self.announce()
        self._close()
        return verdict

    def crashed(self, error: BaseException, checkpoint: Path | None) -> None:
        """`checkpoint` is the one to resume from."""
        self._monitor.log.add(_crash(self._monitor.history.step + 1, error, checkpoint), source="guard")
        self._has_stepped = True
        try:
            self.announce()
        finally:  # The user's `on_finding` may be what crashed the run.
            self._snapshot("crashed")
            self._close()

    @_on_the_main_rank
    def say(self, sentence: str) -> None:
        console.show(sentence)

    @_on_the_main_rank
    def _open(self, already_said: int, rollback: int | None) -> None:
        log, step, facts = self._monitor.log, self._monitor.history.step, self._monitor.facts
        if self.files and self._folder:
            if already_said:
                log.restore_text([upgraded_finding(finding) for finding in read_findings(self.files.output_dir, [])])
            self.files.begin(step, log.findings[:already_said], rollback)
            if step:
                refill(self._sample, self.files.output_dir)
            if hasattr(facts.args, "to_dict"):
                self.files.write_settings(_settings_in_force(facts))
            if self._folder.path != self._folder.output_dir and not rollback:
                self.say(
                    f"Another run is at work in {self._folder.output_dir}, so this one uses {self._folder.path}. To "
                    "resume it later, make that its output_dir."
                )
        self._trackers.findings(step, log.findings[:already_said], already_said)

    def _close(self) -> None:
        if self._folder:
            self._folder.release()

    @_on_the_main_rank
    def _report(self, already_said: int) -> None:
        findings = self._monitor.log.findings
        new = findings[already_said:]
        for finding in filter(console.is_news, new):
            self._show(str(finding), without_quotes=str(finding.without_text()))
        if new:
            self._trackers.findings(self._monitor.history.step, findings, already_said)
        if self.files and (new or self.files.error):
            self.files.error = None
            self.files.write_findings(findings)

    @_on_the_main_rank
    def _keep(self, rollouts: Rollouts) -> None:
        step, names = self._monitor.history.step, self._monitor.facts.reward_names
        self._sample.add(step, rollouts, names)
        if self.files:
            self.files.add_rollouts(step, rollouts, names, self._monitor.log.findings)

    @_on_the_main_rank
    def _snapshot(self, state: RunState) -> None:
        monitor = self._monitor
        self._last_snapshot = time.monotonic()
        snapshot = Snapshot(monitor.history.step, monitor.facts.planned_steps or 0, state, time.time(), self._verdict())
        snapshot = monitor.contain("reporting", partial(self._details, snapshot)) or snapshot
        if self.files:
            self.files.write_snapshot(snapshot)
        self._trackers.snapshot(snapshot, self.patterns)

    def _verdict(self) -> Verdict:
        remarks = self._monitor.contain("reporting", partial(self._remarks, self._has_ended))
        return self._monitor.judge(self._has_ended, remarks or ())

    @_on_the_main_rank
    def _show_verdict(self, verdict: Verdict) -> None:
        how_to_open = f"\n  {console.how_to_open(self.files.output_dir)}" if self.files else ""
        patterns = console.top_patterns(self._monitor.contain("reporting", self.patterns) or [])
        for note in console.notes_that_explain(self._monitor.log.open, verdict):
            self._show(str(note), without_quotes=str(note.without_text()))
        brief = console.in_brief(verdict)
        self._show(f"{brief}{patterns}{how_to_open}", without_quotes=f"{brief}{how_to_open}")

    def _show(self, text: str, without_quotes: str) -> None:
        if shares_text(self._monitor.facts.args):
            console.show(text)
        else:
            console.show_privately(text, without_quotes)


def finding_counts(findings: Sequence[Finding]) -> dict[str, float]:
    severities = [finding.severity for finding in findings]
    return {f"findings/{severity}s": severities.count(severity) for severity in ("warning", "error")}


def _settings_in_force(facts: RunFacts) -> dict[str, Any]:
    """The config, with the values that the run chose for what the user did not give."""
    settings = facts.args.to_dict() | {"beta": facts.objective.beta}
    if facts.model_name:
        settings["model_name_or_path"] = facts.model_name
    if "refill_rounds" in settings:
        settings["refill_rounds"] = facts.settings.refill_rounds
    return settings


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
