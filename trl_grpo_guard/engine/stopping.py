"""Which findings stop a run, and what the user is then told."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from ..core.facts import Checkpoints
from ..core.findings import CODES, SEVERITIES, Finding
from ..core.settings import did_you_mean

_LIKELY_TYPO = 0.85  # similarity, as difflib measures it


def validate_stop_on(stop_on: Sequence[str] | None, has_own_checks: bool) -> None:
    known = [*SEVERITIES, *CODES]
    for name in stop_on or ():
        if name in known:
            continue
        if not has_own_checks:
            raise ValueError(f"stop_on has {name!r}, which is no finding code or severity.{did_you_mean(name, known)}")
        if hint := did_you_mean(name, known, _LIKELY_TYPO):
            warnings.warn(f"stop_on has {name!r}, which only a check of your own could find.{hint}", stacklevel=4)


def as_stops(given: str | Sequence[str] | None, has_own_checks: bool) -> list[str] | None:
    stop_on = None if given is None else [given] if isinstance(given, str) else list(given)
    validate_stop_on(stop_on, has_own_checks)
    return stop_on


def calls_for_stop(finding: Finding, stop_on: Sequence[str] | None) -> bool:
    at_least = SEVERITIES[: SEVERITIES.index(finding.severity) + 1]
    return any(name in (finding.code, *at_least) for name in stop_on or ())


def stop_notice(
    cause: Finding,
    step: int,
    last_good_step: int,
    checkpoints: Checkpoints | None,
    saved: Path | None,
    why_no_rollback: str = "",
) -> Finding:
    message, evidence = f"The run should stop, because of {cause.code}.", dict[str, object]()
    if checkpoints is not None:
        kept = checkpoints.newest_until(last_good_step)
        before = (
            f"The last checkpoint from before the trouble is {kept}."
            if kept
            else "There is no checkpoint from before the trouble."
        )
        if saved:
            message = f"The run saves {saved} and stops, because of {cause.code}. {before}"
        else:
            message = f"The run stops because of {cause.code}, and no checkpoint is written. {before}"
        message += f" It does not roll back, as {why_no_rollback}." * bool(why_no_rollback)
        evidence = {"checkpoint": saved, "last_good_checkpoint": kept}
    evidence = {"summary": cause.message, "cause": cause.code, **evidence}
    return Finding("guard.stopped", "info", step, message, evidence, cause.fix, subject=str(step))
