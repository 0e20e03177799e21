"""Decides whether a run goes on, stops or rolls back. Whoever runs the loop carries that out."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..checks.base import Fatal
from ..settings import LIKELY_TYPO, did_you_mean
from .catalogue import CODES, link_of
from .checklist import Found, Gather, finding_of
from .findings import SEVERITIES, Finding, FindingLog, make_finding
from .history import History
from .records import RunFacts
from .storage import from_stored
from .verdict import effects_of, lead_of


@dataclass(frozen=True)
class Rollback:
    """A return to an earlier checkpoint.

    Attributes:
        cause: The code of the finding that set it off.
        factor: What it does to the learning rate.
        findings: Those of the abandoned steps, as stored, with no quoted text.
        rate_by_hand: The `resume_learning_rate` that the abandoned steps had.
    """

    from_step: int
    to_step: int
    checkpoint: str
    cause: str
    factor: float
    findings: list[dict[str, Any]]
    rate_by_hand: float | None = None

    def notice(self, count: int, allowed: int, rate: float) -> Finding:
        """`rate` is the peak learning rate from here on."""
        evidence = {
            "from_step": self.from_step,
            "to_step": self.to_step,
            "steps_lost": self.from_step - self.to_step,
            "checkpoint": self.checkpoint,
            "cause": self.cause,
            "learning_rate": rate,
        }
        return make_finding(
            "guard.rolled_back",
            self.to_step,
            evidence=evidence,
            subject=str(count),
            factor=self.factor,
            allowed=max(allowed, count),
        )


@dataclass(frozen=True)
class Decision:
    """What to do after a step.

    Attributes:
        findings: Those that are new at this step.
        stop: The finding for which to save a checkpoint and stop, or `None` to go on.
        beta: The KL coefficient for the next step, where the guard steers it.
        roll_back: The checkpoint to go back to, and why.
        weights_are_spoiled: Whether they hold inf or NaN, so that no checkpoint should be saved of them.
        learning_rate: The peak of the schedule from the next step on, where the guard steers it.
    """

    findings: tuple[Finding, ...] = ()
    stop: Finding | None = None
    beta: float | None = None
    roll_back: Rollback | None = None
    weights_are_spoiled: bool = False
    learning_rate: float | None = None


def validate_stop_on(stop_on: Sequence[str] | None, has_own_checks: bool) -> None:
    known = [*SEVERITIES, *CODES]
    for name in stop_on or ():
        if name in known:
            continue
        if not has_own_checks:
            raise ValueError(f"stop_on has {name!r}, which is no finding code or severity.{did_you_mean(name, known)}")
        hint = did_you_mean(name, known, LIKELY_TYPO)
        if hint:
            warnings.warn(f"stop_on has {name!r}, which only a check of your own could find.{hint}", stacklevel=4)


def as_stops(given: str | Sequence[str] | None, has_own_checks: bool) -> list[str] | None:
    stop_on = None if given is None else [given] if isinstance(given, str) else list(given)
    validate_stop_on(stop_on, has_own_checks)
    return stop_on


_STEPS_TO_SHOW_A_REPAIR = 20
_COLLAPSE = "progress.collapse"
# An earlier policy would meet the same broken reward, or learn the same hack again.
_INCURABLE = ("reward.outage", "reward.gameable", "hacking.shadow_gap", "hacking.behavior_drift")
_NOT_THE_POLICY = (*_INCURABLE, "tool.failing", "reward.unscored", "group.wrong_rows")


def _seen_in_the_run(finding: Finding) -> bool:
    """A hole that only the audit found says nothing of why this policy has collapsed, or of whether it uses it."""
    marks_of_the_audit = {"from_probes", "reward_code"}  # The second is in states up to format 4.
    return finding.is_problem and marks_of_the_audit.isdisjoint(finding.evidence)


def _is_incurable(finding: Finding) -> bool:
    """A held-out score that falls by itself is hacking or overfitting."""
    falls_by_itself = finding.code == _COLLAPSE and finding.subject != ""
    return _seen_in_the_run(finding) and (finding.code in _INCURABLE or falls_by_itself)


class Decider:
    """Turns what the checks find into a `Decision`.

    Attributes:
        good_until: Once it has stopped the run, the last step whose weights were good.
        saves: Whether the run saves a checkpoint as it stops.
    """

    def __init__(self, facts: RunFacts, log: FindingLog, gather: Gather | None) -> None:
        self._facts, self._log, self._gather = facts, log, gather
        self.stopped_by: Finding | None = None
        self.rollbacks: list[Rollback] = []
        self.good_until, self.saves = 0, True
        self._began_at = 0
        self._open_at_resume: set[tuple[str, str]] = set()

    def begin(self, step: int, slow_to_clear: Sequence[Finding]) -> None:
        """What was found before a resume may have been repaired, and gets some steps to show that."""
        self._began_at = step
        self._open_at_resume = {finding.key for finding in slow_to_clear}

    def decide(
        self, history: History, found: Sequence[Found], last_good_step: int | None, is_falling: bool
    ) -> Decision:
        settings, step, update = self._facts.settings, history.step, history.latest.update
        if self.stopped_by is not None:
            return Decision(stop=self.stopped_by)
        if step - self._began_at >= settings.signal_steps:
            self._open_at_resume.clear()
        if self._open_at_resume:
            self._open_at_resume &= {finding.key for finding in self._log.open}
        if not found:
            return Decision()
        findings = [finding_of(each) for each in found]
        fresh = [finding for finding in findings if finding.key not in self._open_at_resume]
        causes = [each.finding for each in found if isinstance(each, Fatal)]
        causes += [finding for finding in fresh if finding.is_named_by(settings.stop_on or ())]
        spoiled = bool(update and update.non_finite_weights)
        good_until = step - 1 if last_good_step is None else min(step - 1, last_good_step)

        why_no_rollback = ""
        if settings.max_rollbacks:
            curable = [
                finding
                for finding in (findings if step - self._began_at >= _STEPS_TO_SHOW_A_REPAIR else fresh)
                if (finding.code, finding.subject) == (_COLLAPSE, "")
                or (spoiled and finding.code == "update.non_finite")
            ]
            if curable:
                way_back = self._way_back(curable[-1], step, good_until)
                if isinstance(way_back, Rollback):
                    return Decision(roll_back=way_back, weights_are_spoiled=spoiled)
                causes += [finding for finding in curable if finding in fresh]
                why_no_rollback = way_back
            elif is_falling:  # Its effects may show before a collapse is sure.
                causes = [finding for finding in causes if not effects_of(_COLLAPSE, [finding.code])]
            if any(map(_is_incurable, fresh)):
                causes += filter(_is_incurable, fresh)
                why_no_rollback = "going back would not cure that"
        if not causes:
            return Decision()

        cause, checkpoints = lead_of(causes), self._facts.checkpoints
        self.stopped_by, self.good_until = cause, good_until
        blames_weights = any(each.code == _COLLAPSE or link_of(each.code) == "hacking" for each in causes)
        # An outage is told from a collapse by evidence that the policy is intact.
        is_sound = cause.code == "reward.outage" or (good_until == step - 1 and not blames_weights)
        saved = checkpoints.plan_last_save(step, good_until, is_sound) if checkpoints and not spoiled else None
        self.saves = saved is not None
        self._log.add(self._stop_notice(cause, step, saved, why_no_rollback), source="guard")
        return Decision(stop=cause, weights_are_spoiled=spoiled)

    def stop_instead(self, rollback: Rollback, how_to_go_on: str) -> None:
        cause = next(finding for finding in reversed(self._log.findings) if finding.code == rollback.cause)
        self.stopped_by, self.good_until = cause, rollback.to_step
        notice = self._stop_notice(cause, rollback.from_step, None, "this engine cannot reload in place")
        fix = f"to go back to it, at {rollback.factor:g} times the learning rate, {how_to_go_on}"
        self._log.add(replace(notice, fix=fix), source="guard")

    def state_dict(self) -> dict[str, Any]:
        return {"rollbacks": [asdict(rollback) for rollback in self.rollbacks]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rollbacks = [from_stored(Rollback, stored) for stored in state.get("rollbacks", [])]

    def _way_back(self, cause: Finding, step: int, good_until: int) -> Rollback | str:
        """The rollback to make, or why there is none."""
        settings, checkpoints = self._facts.settings, self._facts.checkpoints
        problems = {finding.code for finding in self._log.open if _seen_in_the_run(finding)}
        for code in _NOT_THE_POLICY:
            if code in problems:
                return f"going back would not cure {code}"
        if len(self.rollbacks) >= settings.max_rollbacks:
            return f"all {settings.max_rollbacks} of max_rollbacks are used"
        target = checkpoints.whole_until(good_until) if checkpoints else None
        if self._gather:
            target = self._gather(target)[0]
        if target is None:
            return "it has no checkpoint to go to"
        to_step, path = target
        findings = self._log.findings
        since = max((index + 1 for index, finding in enumerate(findings) if finding.step <= to_step), default=0)
        abandoned = [finding.without_text().to_dict() for finding in findings[since:]]
        return Rollback(step, to_step, str(path), cause.code, settings.rollback_lr_factor, abandoned)

    def _stop_notice(self, cause: Finding, step: int, saved: Path | None, why_no_rollback: str) -> Finding:
        cases: list[str | None] = []
        evidence: dict[str, Any] = {"cause": cause.code}
        if self._facts.checkpoints is not None:
            kept = self._facts.checkpoints.newest_until(self.good_until)
            evidence |= {"checkpoint": saved, "last_good_checkpoint": kept}
            cases = [
                "saved" if saved else "not_saved",
                "good_checkpoint" if kept else None,
                "no_rollback" if why_no_rollback else None,
            ]
        texts = {"subject": str(step), "summary": cause.message, "fix": cause.fix, "reason": why_no_rollback}
        return make_finding("guard.stopped", step, *cases, evidence=evidence, **texts)
