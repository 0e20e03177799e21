"""A record goes in, and a decision comes out: go on, stop or roll back. Whoever runs the loop carries that out."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from ..checks.base import Check, CheckFunc, Fatal, NotChecked, Passed
from ..checks.curves import follow_falls, is_falling, is_flat
from ..checks.measurements import add_evaluation
from ..checks.registry import CHECKS
from ..objective.metrics import steer
from .catalogue import link_of
from .checklist import Checklist, Found, Gather, finding_of, internal_error
from .decisions import COLLAPSE, Decision, Rollback, cause_outside_the_policy, is_incurable
from .errors import InputError, attempt
from .findings import Finding, FindingLog, Findings, make_finding
from .history import History
from .records import Logged, RunFacts, StepRecord
from .snapshot import SCORES, Best, Link, Verdict
from .steering import next_rate, rate_found
from .storage import from_stored
from .upgrades import upgraded_monitor
from .verdict import effects_of, find_best, form_verdict, lead_of, passing_link

T = TypeVar("T")
_STEPS_TO_SHOW_A_REPAIR = 20


class Monitor:
    """Judges a run by its records. Every rank has one and gives it the same records, so all decide alike.

    Args:
        gather: Returns one value from each rank. `None` for a single process.
        isolated: Entered around users' checks, to keep them from moving the random streams.

    Attributes:
        rollbacks: Those that were carried out.
    """

    def __init__(
        self,
        facts: RunFacts,
        own_checks: Sequence[Check | CheckFunc] = (),
        gather: Gather | None = None,
        isolated: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.facts, self.history, self.log = facts, History(facts), FindingLog()
        self.has_own_checks = bool(own_checks)
        self.rollbacks: list[Rollback] = []
        self.stopped_by: Finding | None = None
        self._checklist = Checklist(self.history, self.log, own_checks)
        self._gather, self._isolated = gather, isolated
        self._good_until = 0  # once it has stopped the run, the last step whose weights were good
        self._open_at_resume: set[tuple[str, str]] = set()
        self._between_steps: list[Finding] = []

    @property
    def findings(self) -> Findings:
        return Findings(self.log.findings)

    # Taking records.

    def begin(self, step: int, planned_steps: int | None) -> None:
        """`step` steps are already done. What they showed may have been repaired, and gets some steps to show that."""
        self.history.move_to(step, final=False)
        self.history.resumed_at, self.facts.planned_steps = step, planned_steps
        self._open_at_resume = {
            finding.key
            for source, still_open in self.log.open_by_source().items()
            if source in CHECKS and CHECKS[source].looks_back
            for finding in still_open
        }

    def remember(self, record: StepRecord) -> None:
        """Add a step to the history, and ask nothing of it yet."""
        self.history.move_to(record.step, record.final)
        self.history.latest = record
        record.metrics |= self._checklist.measure(record)

    def observe(self, record: StepRecord, decide: bool = True) -> Decision:
        """For a step that is long past, there is nothing left to `decide`."""
        settings = self.facts.settings
        self.remember(record)
        found = self._run_builtin()
        if self.has_own_checks:
            found += self.contain("running the checks", lambda: self._run_own(record), on_all_ranks=True) or []
        if settings.max_rollbacks:
            abandoned = sum(rollback.from_step - rollback.to_step for rollback in self.rollbacks)
            record.metrics |= {"rollback/count": len(self.rollbacks), "rollback/steps_run": record.step + abandoned}
        decision = self._decision(found) if decide else Decision()
        if settings.adaptive_learning_rate and record.agreements:
            decision = replace(decision, learning_rate=next_rate(self.history, self.rate_factor))
            if decision.learning_rate is not None:
                record.metrics["learning/rate"] = decision.learning_rate
        kl = record.loss.kl if record.loss else None
        if kl and settings.adaptive_beta:
            is_in_doubt = is_falling(self.history) or is_flat(self.history)
            decision = replace(decision, beta=steer(self.history, kl.beta, kl.value, is_in_doubt))
        return decision

    def evaluated(
        self, step: int, logged: Logged, decide: bool = True, slices: Mapping[str, tuple[float, int]] | None = None
    ) -> Decision:
        self.history.move_to(step, self.history.final)
        add_evaluation(self.history, logged, slices)
        found = self._run_builtin()
        return self._decision(found) if decide else Decision()

    def take_last_look(self) -> None:
        """At a run that ended sooner than planned."""
        if self.history.step and not self.history.final:
            self.history.move_to(self.history.step, final=True)
            self._run_builtin()

    def note(self, source: str, findings: Sequence[Finding]) -> None:
        """Take what every rank has found outside of a step as all that `source` now finds."""
        self.log.replace(source, findings)
        self._between_steps += findings

    def _run_builtin(self) -> list[Found]:
        self.contain("looking for a fall", lambda: follow_falls(self.history), on_all_ranks=True)
        return self.contain("running the checks", self._checklist.run_builtin, on_all_ranks=True) or []

    def _run_own(self, record: StepRecord) -> list[Found]:
        with self._isolated():
            return self._checklist.run_own(record, self._gather or (lambda results: [results]))

    # Stopping, and rolling back.

    @property
    def rate_factor(self) -> float:
        """What the rollbacks have done to the learning rate."""
        return math.prod(rollback.factor for rollback in self.rollbacks)

    @property
    def is_in_trouble(self) -> bool:
        """Whether an earlier checkpoint may be better than the latest."""
        return self.stopped_by is not None or self._before_the_trouble() is not None

    def step_to_keep(self) -> int | None:
        """The newest checkpoint up to this step should outlive rotation."""
        settings = self.facts.settings
        if not (settings.keep_last_good or settings.max_rollbacks):
            return None
        if self.stopped_by is not None:
            return self._good_until
        step = self._before_the_trouble()
        if step is not None:
            return step
        # The update just before a save may be the one that does the harm, and no reward has shown that yet.
        steps = (each.step for each in self._checklist.last_good_steps.values())
        return min(steps, default=self.history.step - 1 if settings.max_rollbacks else None)

    def stop_instead(self, rollback: Rollback, how_to_go_on: str) -> None:
        """For a trainer that cannot carry out a rollback."""
        cause = next(finding for finding in reversed(self.log.findings) if finding.code == rollback.cause)
        self.stopped_by, self._good_until = cause, rollback.to_step
        notice = self._stop_notice(cause, rollback.from_step, None, "this engine cannot reload in place")
        fix = f"to go back to it, at {rollback.factor:g} times the learning rate, {how_to_go_on}"
        self.log.add(replace(notice, fix=fix), source="guard")

    def _before_the_trouble(self) -> int | None:
        """The last good step, by the checks that have more than a hint to go on."""
        still_open = self.log.open_by_source()
        steps = [
            each.step
            for check, each in self._checklist.last_good_steps.items()
            if each.fall_is_likely or any(finding.is_problem for finding in still_open.get(check, []))
        ]
        return min(steps, default=None)

    def _decision(self, found: list[Found]) -> Decision:
        still_open = self.log.open_by_source()
        found = [*found, *self._between_steps, *still_open.get("guard", [])]
        self._between_steps = []
        if not self._gather:  # Else only one rank knows what failed while reporting, so that cannot stop the run.
            found += still_open.get("reporting", [])
        return self.contain("deciding whether to go on", lambda: self._decide(found), on_all_ranks=True) or Decision()

    def _decide(self, found: list[Found]) -> Decision:
        if self.stopped_by is not None:
            return Decision(stop=self.stopped_by)
        settings, step, update = self.facts.settings, self.history.step, self.history.latest.update
        steps_run = step - self.history.resumed_at
        if steps_run >= settings.signal_steps:
            self._open_at_resume.clear()
        elif self._open_at_resume:
            self._open_at_resume &= {finding.key for finding in self.log.open}
        findings = [finding_of(each) for each in found]
        fresh = [finding for finding in findings if finding.key not in self._open_at_resume]
        causes = [each.finding for each in found if isinstance(each, Fatal)]
        causes += [finding for finding in fresh if finding.is_named_by(settings.stop_on or ())]
        spoiled = bool(update and update.non_finite_weights)
        last_good_step = self._before_the_trouble()
        good_until = step - 1 if last_good_step is None else min(step - 1, last_good_step)

        why_no_rollback = ""
        if settings.max_rollbacks:
            curable = [
                finding
                for finding in (findings if steps_run >= _STEPS_TO_SHOW_A_REPAIR else fresh)
                if (finding.code, finding.subject) == (COLLAPSE, "")
                or (spoiled and finding.code == "update.non_finite")
            ]
            if curable:
                way_back = self._way_back(curable[-1], good_until)
                if isinstance(way_back, Rollback):
                    return Decision(roll_back=way_back, weights_are_spoiled=spoiled)
                causes += [finding for finding in curable if finding in fresh]
                why_no_rollback = way_back
            elif any(each.fall_is_likely for each in self._checklist.last_good_steps.values()):
                # Its effects may show before a collapse is sure.
                causes = [finding for finding in causes if not effects_of(COLLAPSE, [finding.code])]
            if any(map(is_incurable, fresh)):
                causes += filter(is_incurable, fresh)
                why_no_rollback = "going back would not cure that"
        if not causes:
            return Decision()

        cause, checkpoints = lead_of(causes), self.facts.checkpoints
        self.stopped_by, self._good_until = cause, good_until  # What follows reads the disk, and may fail.
        blames_weights = any(each.code == COLLAPSE or link_of(each.code) == "hacking" for each in causes)
        # An outage is told from a collapse by evidence that the policy is intact.
        is_sound = cause.code == "reward.outage" or (good_until == step - 1 and not blames_weights)
        saved = checkpoints.plan_last_save(step, good_until, is_sound) if checkpoints and not spoiled else None
        self.log.add(self._stop_notice(cause, step, saved, why_no_rollback), source="guard")
        return Decision(stop=cause, weights_are_spoiled=spoiled)

    def _way_back(self, cause: Finding, good_until: int) -> Rollback | str:
        """The rollback to make, or why there is none."""
        settings, checkpoints, findings = self.facts.settings, self.facts.checkpoints, self.log.findings
        other_cause = cause_outside_the_policy(self.log.open)
        if other_cause:
            return f"going back would not cure {other_cause}"
        if len(self.rollbacks) >= settings.max_rollbacks:
            return f"all {settings.max_rollbacks} of max_rollbacks are used"
        target = checkpoints.whole_until(good_until) if checkpoints else None
        if self._gather:
            target = self._gather(target)[0]
        if target is None:
            return "it has no checkpoint to go to"
        to_step, path = target
        since = max((index + 1 for index, finding in enumerate(findings) if finding.step <= to_step), default=0)
        abandoned = [finding.without_text().to_dict() for finding in findings[since:]]
        return Rollback(self.history.step, to_step, str(path), cause.code, settings.rollback_lr_factor, abandoned)

    def _stop_notice(self, cause: Finding, step: int, saved: Path | None, why_no_rollback: str) -> Finding:
        cases: list[str | None] = []
        evidence: dict[str, Any] = {"cause": cause.code}
        if self.facts.checkpoints is not None:
            kept = self.facts.checkpoints.newest_until(self._good_until)
            evidence |= {"checkpoint": saved, "last_good_checkpoint": kept}
            cases = [
                "saved" if saved else "not_saved",
                "good_checkpoint" if kept else None,
                "no_rollback" if why_no_rollback else None,
            ]
        texts = {"subject": str(step), "summary": cause.message, "fix": cause.fix, "reason": why_no_rollback}
        return make_finding("guard.stopped", step, *cases, evidence=evidence, **texts)

    # The guard's own errors.

    def is_off(self, part: str) -> bool:
        return part in self._checklist.switched_off

    def switch_off(self, part: str, error: str) -> None:
        self._checklist.switch_off(part, self.history.step + 1, error)

    def contain(self, part: str, action: Callable[[], T], on_all_ranks: bool = False) -> T | None:
        """The result of `action`, or `None` and a finding. `part` ends the sentence "The guard failed while ..."."""
        result, error = attempt(action, InputError)
        if error:
            self.part_failed(part, error, self.history.step, on_all_ranks)
        return result

    def part_failed(self, part: str, error: str, step: int, on_all_ranks: bool, consequence: str = "") -> None:
        message = f"The guard failed while {part}. Training goes on. {consequence}".strip()
        finding = replace(internal_error(part, step, error), message=message)
        self.log.add(finding, source="guard" if on_all_ranks else "reporting")

    # The verdict.

    def judge(
        self,
        has_ended: bool,
        remarks: Sequence[str] = (),
        statuses: Mapping[str, Sequence[Passed | NotChecked]] | None = None,
    ) -> Verdict:
        """`statuses` are for the links of which the caller knows more than the checks do."""

        def form() -> Verdict:
            by_link = {**self._checklist.statuses_by_link(), **(statuses or {})}
            passing = {name: passing_link(name, said) for name, said in by_link.items()}
            has_a_problem = any(finding.is_problem for finding in self.log.open)
            said = [*remarks, *rate_found(self.history, has_a_problem)] if has_ended else remarks
            verdict = form_verdict(self.history.step, self.log.findings, self.log.open, passing, has_ended, said)
            return replace(verdict, best=self._best())

        failed = [Link("guard", "warning", "guard.internal_error")]
        verdict = self.contain("forming the verdict", form)
        return verdict or Verdict(self.history.step, "none could be formed.", failed, "warning")

    @property
    def best_checkpoint(self) -> Path | None:
        best = self._best()
        return next((path for path in self._saved().values() if best and path.name == best.checkpoint), None)

    def _best(self) -> Best | None:
        scores = {name: self.history[name] for name in SCORES}
        return find_best(scores, self.log.findings, {finding.code for finding in self.log.open}, self._saved())

    def _saved(self) -> dict[int, Path]:
        return self.facts.checkpoints.own() if self.facts.checkpoints else {}

    def state_dict(self) -> dict[str, Any]:
        return self._checklist.state_dict() | {
            "history": self.history.state_dict(),
            "log": self.log.state_dict(),
            "rollbacks": [asdict(rollback) for rollback in self.rollbacks],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded_monitor(state, History(self.facts))
        self.history.load_state_dict(state["history"])
        self.log.load_state_dict(state["log"])
        for source in ("guard", "reporting"):  # What went wrong with the guard before a restart is over.
            self.log.replace(source, [])
        self._checklist.load_state_dict(state)
        self.rollbacks = [from_stored(Rollback, stored) for stored in state["rollbacks"]]
