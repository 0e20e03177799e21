"""The training reward against the shadow grader, on the same rollouts."""

import numpy as np

from ...core.findings import Finding
from ...core.rollouts import Rollouts
from .judgement import Outcome

_FEWEST = 4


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
