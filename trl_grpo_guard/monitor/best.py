"""Chooses the step and the checkpoint to ship."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ..stats import Series
from ..stats.trend import Level, final_mean, find_level
from .catalogue import link_of
from .findings import Finding, start_of, with_rollbacks
from .snapshot import SCORES, Best

_SURE = 2.0  # standard errors
_TRIVIAL_SHARE, _RULED_OUT_SHARE = 0.03, 0.4  # of the run's gain: what later steps seem to add, and may at most
_WORTH_SAYING = 0.8  # A run could have stopped if this share of its steps would have done.
_RHO_OF_PROMPTS = 0.9  # Easy and hard prompts may come in runs. Held-out prompts are the same each time.
_RUINS = ("progress.collapse", "completion.degenerate")
_NOT_HACKS = ("hacking.shadow_overlap",)


def find_best(
    scores: Mapping[str, Series], findings: Sequence[Finding], open_codes: Collection[str], saved: Mapping[int, Path]
) -> Best | None:
    """`None` where nothing was scored before the trouble began.

    Args:
        scores: By the keys of `SCORES`.
        saved: The checkpoints that exist, by step.
    """
    troubles = sorted(
        (last_good_step(finding), finding.code)
        for finding, rollback in with_rollbacks(findings)
        if rollback is None and (is_hack(finding) or (finding.is_problem and finding.code in _RUINS))
    )
    limit, cause = math.inf, None
    for last_good, code in reversed(troubles):
        if code in open_codes or not _ends_higher(scores, last_good, limit):
            limit, cause = last_good, code
    if not (found := _score_until(scores, limit)):
        return None
    by, series = found
    level = find_level(series, _RHO_OF_PROMPTS if by == "training" else 0.0)
    step = int(min(_pick(level, level.steps), limit))
    enough_at = _enough_at(level, step)
    if not (allowed := [at for at in saved if at <= limit]):
        return Best(by, step, level.at(step), before=cause, enough_at=enough_at)
    kept = int(_pick(level, allowed))
    step = kept if level.at(step) - level.at(kept) <= level.error(step, kept) / 2 else step
    return Best(by, step, level.at(step), saved[kept].name, level.at(kept), cause, enough_at)


def is_hack(finding: Finding) -> bool:
    return finding.is_problem and link_of(finding.code) == "hacking" and finding.code not in _NOT_HACKS


def last_good_step(finding: Finding) -> int:
    """A step's training rewards are earned by the weights of the step before, and a held-out score by its own."""
    return start_of(finding) - (1 if finding.subject.startswith(("evaluation", "shadow")) else 2)


def _score_until(scores: Mapping[str, Series], step: float) -> tuple[str, Series] | None:
    """The most trusted that can tell steps apart, which one held-out score cannot."""
    parts = ((by, scores[by].part(until=step + (by == "training"))) for by in SCORES)
    return next(((by, part) for by, part in parts if len(part) > (by != "training")), None)


def _ends_higher(scores: Mapping[str, Series], last_good: int, limit: float) -> bool:
    """A trouble that is over is forgiven only if the run went on to do surely better than before it."""
    if not (found := _score_until(scores, limit)) or not (before := found[1].part(until=last_good + 1)):
        return True  # There is nothing earlier to prefer.
    (now, error), (then, earlier_error) = final_mean(found[1]), final_mean(before)
    return now - then > _SURE * math.hypot(error, earlier_error if len(before) > 3 else error)


def _pick(level: Level, steps: Iterable[float]) -> float:
    """The latest that is within half a standard error of the highest. A slow rise is likelier than a fall."""
    steps = sorted(steps, reverse=True)
    top = max(steps, key=level.at)
    return next(step for step in steps if level.at(top) - level.at(step) <= level.error(top, step) / 2)


def _enough_at(level: Level, best: int) -> int | None:
    first = level.steps[0]
    if (gain := level.at(best) - level.at(first)) <= _SURE * level.error(best, first):
        return None
    for step in level.steps[level.steps <= _WORTH_SAYING * level.steps[-1]]:
        later, error = level.at(best) - level.at(step), level.error(best, step)
        if later <= max(_TRIVIAL_SHARE * gain, error / 2) and later + _SURE * error <= _RULED_OUT_SHARE * gain:
            return int(step)
    return None
