"""The engine's one way in: a record goes in, and a decision comes out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from ..core.checks import Check, CheckFunc
from ..core.containment import attempt
from ..core.decision import Decision, Rollback
from ..core.errors import InputError
from ..core.facts import RunFacts
from ..core.findings import Finding
from ..core.logged import Logged
from ..core.records import StepRecord
from ..core.snapshot import Link, Verdict
from ..objective.beta import next_beta
from .checklist import Checklist, Found, Gather, internal_error
from .decider import Decider
from .log import FindingLog
from .verdict import form_verdict, passing_link

T = TypeVar("T")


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
        self._decider = Decider(facts, self.log, gather)
        self._checklist = Checklist(self.log, own_checks)
        self._gather, self._isolated = gather, isolated
        self._is_falling = False
        self._had_last_look, self._decides = False, True
        self._between_steps: list[Finding] = []

    @property
    def has_own_checks(self) -> bool:
        return self._checklist.has_own_checks

    @property
    def stopped_by(self) -> Finding | None:
        return self._decider.stopped_by

    @property
    def rollbacks(self) -> list[Rollback]:
        """Those that were carried out."""
        return self._decider.rollbacks

    @property
    def is_in_trouble(self) -> bool:
        """Whether an earlier checkpoint may be better than the latest."""
        return self.stopped_by is not None or self._before_the_trouble() is not None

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
        self.step, self.facts.planned_steps = step, planned_steps
        sources = self.log.sources_of_open()
        self._decider.begin(step, {case for case, source in sources.items() if self._checklist.sums_over_steps(source)})

    def recall(self, record: StepRecord) -> None:
        """Take a step from before a resume, of which the checkpoint holds no memory of the guard's."""
        self._checklist.recall(record)

    def observe(self, record: StepRecord) -> Decision:
        known = len(self.log.findings)
        self.step, self._had_last_look = record.step, record.final
        found = self._run_checks(lambda: self._checklist.run_builtin(record))
        if self.has_own_checks:
            found += self._run_checks(lambda: self._run_own(record))
        kl, settings = record.loss and record.loss.kl, self.facts.settings
        if settings.max_rollbacks:
            abandoned = sum(rollback.from_step - rollback.to_step for rollback in self.rollbacks)
            record.metrics |= {"rollback/count": len(self.rollbacks), "rollback/steps_run": self.step + abandoned}
        decision = self._decide(record, found, known)
        return (
            replace(decision, beta=next_beta(kl.beta, kl.value, settings))
            if kl and settings.adaptive_beta
            else decision
        )

    def evaluated(self, logged: Logged) -> Decision:
        """An evaluation is no step, so only the checks that sum over steps see it."""
        known = len(self.log.findings)
        record = StepRecord(self.step, self._had_last_look, {}, None, self.facts, logged)
        return self._decide(record, self._run_checks(lambda: self._checklist.run_builtin(record, True)), known)

    def finish(self) -> None:
        """Checks that sum over steps get a last look at a run that ended sooner than planned."""
        if self.step and not self._had_last_look:
            self._had_last_look = True
            last = StepRecord(self.step, True, {}, None, self.facts)
            self._run_checks(lambda: self._checklist.run_builtin(last, periodic_only=True))

    def note(self, source: str, findings: Sequence[Finding]) -> None:
        """Take what every rank has found outside of a step as all that `source` now finds."""
        self.log.replace(source, findings)
        self._between_steps += findings

    def is_off(self, part: str) -> bool:
        return part in self._checklist.switched_off

    def switch_off(self, part: str, error: str) -> None:
        self._checklist.switch_off(part, self.step + 1, error)

    def contain(
        self,
        part: str,
        action: Callable[[], T],
        on_all_ranks: bool = False,
        lets_through: Callable[[Exception], bool] = lambda error: False,
    ) -> T | None:
        """The result of `action`, or `None` and a finding. `part` ends the sentence "The guard failed while ..."."""
        result, error = attempt(action, lambda error: isinstance(error, InputError) or lets_through(error))
        if error:
            self.part_failed(part, error, self.step, on_all_ranks)
        return result

    def part_failed(self, part: str, error: str, step: int, on_all_ranks: bool, consequence: str = "") -> None:
        message = f"The guard failed while {part}. Training goes on. {consequence}".strip()
        self.log.add(internal_error(part, step, error, message), source="guard" if on_all_ranks else "reporting")

    def stop_instead(self, rollback: Rollback, how_to_go_on: str) -> None:
        """For an adapter that cannot carry out a rollback."""
        self._decider.stop_instead(rollback, how_to_go_on)

    @property
    def saves_as_it_stops(self) -> bool:
        return self._decider.saves

    def step_to_keep(self) -> int | None:
        """The newest checkpoint up to this step should outlive rotation."""
        settings = self.facts.settings
        if not (settings.keep_last_good or settings.max_rollbacks):
            return None
        if self.stopped_by is not None:
            return self._decider.good_until
        if (step := self._before_the_trouble()) is not None:
            return step
        # The update just before a save may be the one that does the harm, and no reward has shown that yet.
        return min(self._last_good_steps().values(), default=self.step - 1 if settings.max_rollbacks else None)

    def verdict(self, has_ended: bool, notes: Sequence[str] = ()) -> Verdict:
        def form() -> Verdict:
            passing = {name: passing_link(name, found) for name, found in self._checklist.notes_by_link().items()}
            return form_verdict(self.step, self.log.findings, self.log.open, passing, has_ended, notes)

        failed = Link("guard", "warning", "guard.internal_error")
        return self.contain("forming the verdict", form) or Verdict(self.step, "none could be formed.", [failed])

    def state_dict(self) -> dict[str, Any]:
        return {"log": self.log.state_dict(), **self._checklist.state_dict(), **self._decider.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.log.load_state_dict(state["log"])
        for source in ("guard", "reporting"):  # What went wrong with the guard before a restart is over.
            self.log.replace(source, [])
        self._checklist.load_state_dict(state)
        self._decider.load_state_dict(state)

    def _run_checks(self, run: Callable[[], list[Found]]) -> list[Found]:
        return self.contain("running the checks", run, on_all_ranks=True) or []

    def _run_own(self, record: StepRecord) -> list[Found]:
        with self._isolated():
            return self._checklist.run_own(record, self._gather or (lambda results: [results]))

    def _last_good_steps(self) -> dict[str, int]:
        return self.contain("finding the last good step", self._checklist.last_good_steps, True) or {}

    def _decide(self, record: StepRecord, found: list[Found], known: int) -> Decision:
        found, self._between_steps = [*found, *self._between_steps, *self._own_troubles()], []
        self._is_falling = record.standing.is_falling

        def decide() -> Decision:
            return self._decider.decide(record, found, self._before_the_trouble() if found else None)

        decided = self.contain("deciding whether to go on", decide, on_all_ranks=True) if self._decides else None
        decision = decided or Decision()
        return replace(decision, findings=tuple(new)) if (new := self.log.findings[known:]) else decision

    def _before_the_trouble(self) -> int | None:
        """The last good step, by the checks that have more than a hint to go on."""
        sure = self.log.sources_of_problems() | ({"progress"} if self._is_falling else set())
        return min((step for name, step in self._last_good_steps().items() if name in sure), default=None)

    def _own_troubles(self) -> list[Finding]:
        # With several ranks, what fails while reporting is known to one of them only, so it cannot stop the run.
        return self.log.open_from("guard") + ([] if self._gather else self.log.open_from("reporting"))
