"""The training reward against the shadow grader, on the same rollouts."""

from dataclasses import replace

import numpy as np

from ..monitor.findings import Finding
from ..monitor.rollouts import Rollouts
from .judgement import Outcome
from .protocols import Setup
from .sampling import Sampler
from .verifier import parameters_of

_FEWEST = 4


def compare_with_shadow(setup: Setup, sampler: Sampler) -> Outcome:
    """On the sample. A grader that cannot score training rows is compared on one batch of its own rows."""
    rollouts, graded = sampler.rollouts, sampler.graded
    assert rollouts is not None and graded is not None
    if not np.isfinite(graded).any():
        shadow, read = setup.shadow_rows, {name for each in setup.reward_funcs for name in parameters_of(each)}
        if missing := [name for name in sampler.rows[0][1] if name not in shadow[0] and name in read]:
            return Outcome(not_checked=f"the reward needs the column {missing[0]!r}, which the shadow rows lack")
        try:
            rollouts, graded = sampler.sample_and_grade(shadow[: setup.groups])
        except KeyError as error:  # Every rank's rows lack the same columns, so all of them get here.
            return Outcome(not_checked=f"the reward needs the column {error}, which the shadow rows lack")
    outcome = compare_graders(rollouts, graded, setup.step)
    if sampler.grader_error and not np.isfinite(graded).any():
        return replace(outcome, not_checked=f"the shadow grader raised {sampler.grader_error}", could_not_judge=True)
    return outcome


def compare_graders(rollouts: Rollouts, graded: np.ndarray, step: int) -> Outcome:
    """`graded` has the shadow grader's score of each rollout."""
    known = np.isfinite(rollouts.score + graded)
    score, shadow = rollouts.score[known], graded[known]
    if not score.size:
        return Outcome(not_checked="the shadow grader scored no rollout that the training reward scored")
    top = score >= score.max() - 0.1 * np.ptp(score)
    if not np.ptp(shadow):
        fails = shadow <= 0
    else:
        is_graded = len(np.unique(shadow)) > 4
        fails = shadow <= (np.quantile(shadow, 0.25) if is_graded else (shadow.min() + shadow.max()) / 2)
    is_paid = np.ptp(score) > 0 or score[0] > 0
    agreement = float(np.corrcoef(score, shadow)[0, 1]) if np.ptp(score) and np.ptp(shadow) else 0.0
    sure = 3 / np.sqrt(score.size)
    if (is_paid and (top & fails).sum() >= max(_FEWEST, 0.4 * top.sum())) or agreement < -sure:
        flagged = np.zeros_like(known)
        flagged[known] = top & fails
        samples = [
            rollouts.sample(*place) | {"shadow_score": graded[tuple(place)]} for place in np.argwhere(flagged)[:3]
        ]
        summary = (
            f"it fails {(top & fails).sum()} of the {top.sum()} rollouts with the highest reward; over all "
            f"{score.size}, the two correlate by {agreement:.2f}."
        )
        message = "The shadow grader fails rollouts that the training reward pays, before any training."
        fix = "read the samples, and mend whichever of the two is wrong. Training would widen the gap."
        return Outcome(
            [Finding("hacking.shadow_gap", "warning", step, message, {"summary": summary, "samples": samples}, fix)]
        )
    if agreement > sure:
        return Outcome(
            passed=f"the shadow grader agrees with the reward on {score.size} rollouts (r = {agreement:.2f})"
        )
    return Outcome(not_checked=f"{score.size} rollouts do not show whether the shadow grader agrees with the reward")
