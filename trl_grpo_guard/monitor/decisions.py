"""What the monitor can decide, what a user can ask it to stop on, and what a rollback cannot cure."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..settings import LIKELY_TYPO, did_you_mean
from .catalogue import CODES
from .findings import SEVERITIES, Finding, make_finding

COLLAPSE = "progress.collapse"
# An earlier policy would meet the same broken reward, or learn the same hack again.
_INCURABLE = ("reward.outage", "reward.gameable", "hacking.shadow_gap", "hacking.behavior_drift")
_NOT_THE_POLICY = (*_INCURABLE, "tool.failing", "reward.unscored", "group.wrong_rows")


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
        findings: Those that are new at this step. Only `Watch.step` gives them.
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


def as_stops(given: str | Sequence[str] | None, has_own_checks: bool) -> list[str]:
    stop_on = [given] if isinstance(given, str) else list(given or ())
    validate_stop_on(stop_on, has_own_checks)
    return stop_on


def _seen_in_the_run(finding: Finding) -> bool:
    """A hole that only the audit found says nothing of why this policy has collapsed, or of whether it uses it."""
    return finding.is_problem and "from_probes" not in finding.evidence


def is_incurable(finding: Finding) -> bool:
    """A held-out score that falls by itself is hacking or overfitting."""
    falls_by_itself = finding.code == COLLAPSE and finding.subject != ""
    return _seen_in_the_run(finding) and (finding.code in _INCURABLE or falls_by_itself)


def cause_outside_the_policy(still_open: Sequence[Finding]) -> str | None:
    """The code of an open problem that would make the run collapse again after a rollback."""
    codes = {finding.code for finding in still_open if _seen_in_the_run(finding)}
    return next((code for code in _NOT_THE_POLICY if code in codes), None)
