"""The engine's one way in: a record goes in, and a decision comes out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ..core.checks import Check, CheckFunc, Fatal
from ..core.decision import Decision
from ..core.facts import RunFacts
from ..core.findings import Finding
from ..core.logged import Logged
from ..core.records import StepRecord
from ..core.snapshot import Verdict
from ..objective.beta import next_beta
from .checklist import Checklist, Found, Gather, finding_of
from .log import FindingLog
from .stopping import calls_for_stop, stop_notice
from .verdict import form_verdict, lead_of, passing_link


class Monitor:
    """Every rank has one, and gives it the same records. It prints nothing and writes nothing.

    Args:
        gather: Returns one value from each rank. `None` for a single process.
        isolated: Entered around users' checks, to keep them from moving the random streams.
    """

    def __init__(
        self,
        facts: RunFacts,
        own_checks: Sequence[Check | CheckFunc] = (),
        gather: Gather | None = None,
        isolated: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.facts = facts
        self.log = FindingLog()
        self.step = 0  # of the latest record
        self.stopped_by: Finding | None = None
        self._checklist = Checklist(self.log, own_checks)
        self._gather, self._isolated = gather, isolated
        self._weights_are_spoiled = False
        self._pardoned: set[tuple[str, str]] = set()
        self._began_at = 0
        self._had_last_look, self._decides = False, True
        self._between_steps: list[Finding] = []

    @property
    def has_own_checks(self) -> bool:
        return self._checklist.has_own_checks

    @contextmanager
    def looking_back(self) -> Iterator[None]:
        """For steps that are long past, where nothing is left to decide."""
        self._decides = False
        try:
            yield
        finally:
            self._decides = True

    def begin(self, step: int, planned_steps: int | None) -> None:
        """`step` steps are already done."""
        self.step = self._began_at = step
        self.facts.planned_steps = planned_steps
        sources = self.log.sources_of_open()
        self._pardoned = {case for case, source in sources.items() if self._checklist.sums_over_steps(source)}

    def recall(self, record: StepRecord) -> None:
        """Take a step from before a resume, of which the checkpoint holds no memory of the guard's."""
        self._checklist.recall(record)

    def observe(self, record: StepRecord) -> Decision:
        known = len(self.log.findings)
        self.step, self._had_last_look = record.step, record.final
        found = self._checklist.run_builtin(record)
        if self.has_own_checks:
            with self._isolated():
                found += self._checklist.run_own(record, self._gather or (lambda results: [results]))
        kl, settings = record.loss and record.loss.kl, self.facts.settings
        beta = next_beta(kl.beta, kl.value, settings) if kl and settings.adaptive_beta else None
        stop = self._decide_on_stopping(found)
        return Decision(tuple(self.log.findings[known:]), stop, beta, self._weights_are_spoiled)

    def evaluated(self, logged: Logged) -> Decision:
        """An evaluation is no step, so only the checks that sum over steps see it."""
        known = len(self.log.findings)
        record = StepRecord(self.step, self._had_last_look, {}, None, self.facts, logged)
        stop = self._decide_on_stopping(self._checklist.run_builtin(record, periodic_only=True))
        return Decision(tuple(self.log.findings[known:]), stop)

    def finish(self) -> None:
        """Checks that sum over steps get a last look at a run that ended sooner than planned."""
        if self.step and not self._had_last_look:
            self._had_last_look = True
            self._checklist.run_builtin(StepRecord(self.step, True, {}, None, self.facts), periodic_only=True)

    def note(self, source: str, findings: Sequence[Finding]) -> None:
        """Take what every rank has found outside of a step as all that `source` now finds."""
        self.log.replace(source, findings)
        self._between_steps += findings

    def is_off(self, part: str) -> bool:
        return part in self._checklist.switched_off

    def switch_off(self, part: str, error: str) -> None:
        self._checklist.switch_off(part, self.step + 1, error)

    def last_good_step(self) -> int | None:
        """The newest checkpoint up to this step should outlive rotation."""
        step = self._checklist.last_good_step()
        if self.stopped_by is not None:
            return min(self.stopped_by.step - 1, self.step if step is None else step)
        in_trouble = any(finding.is_problem and finding.code.startswith("hacking.") for finding in self.log.open)
        return step if self.facts.settings.stop_on or in_trouble else None

    def verdict(self, has_ended: bool, notes: Sequence[str] = ()) -> Verdict:
        passing = {name: passing_link(name, found) for name, found in self._checklist.notes_by_link().items()}
        return form_verdict(self.step, self.log.findings, self.log.open, passing, has_ended, notes)

    def state_dict(self) -> dict[str, Any]:
        return {"log": self.log.state_dict(), **self._checklist.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.log.load_state_dict(state["log"])
        for source in ("guard", "reporting"):  # What went wrong with the guard before a restart is over.
            self.log.replace(source, [])
        self._checklist.load_state_dict(state)

    def _decide_on_stopping(self, found: list[Found]) -> Finding | None:
        found, self._between_steps = [*found, *self._between_steps, *self._own_troubles()], []
        self._weights_are_spoiled = any(isinstance(each, Fatal) and each.spoils_weights for each in found)
        # What was found before a resume may have been repaired, and gets some steps to show that.
        if self._pardoned:
            in_time = self.step - self._began_at < self.facts.settings.signal_steps
            self._pardoned &= self.log.sources_of_open().keys() if in_time else set()
        stop_on = self.facts.settings.stop_on
        causes = [
            finding_of(each)
            for each in found
            if isinstance(each, Fatal)
            or (calls_for_stop(each, stop_on) and (each.code, each.subject) not in self._pardoned)
        ]
        if causes and self.stopped_by is None and self._decides:
            self.stopped_by = cause = lead_of(causes)
            notice = stop_notice(
                cause, self.step, self.last_good_step() or 0, self.facts.checkpoints, not self._weights_are_spoiled
            )
            self.log.add(notice, source="guard")
        return self.stopped_by

    def _own_troubles(self) -> list[Finding]:
        # With several ranks, what fails while reporting is known to one of them only, so it cannot stop the run.
        return self.log.open_from("guard") + ([] if self._gather else self.log.open_from("reporting"))
