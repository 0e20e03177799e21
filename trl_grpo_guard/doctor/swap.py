"""The swap, on one sample: does what this model writes for one row earn as much on another?"""

from collections.abc import Sequence

import numpy as np

from ..checks.swap import transfers
from ..monitor.findings import Finding
from ..monitor.rollouts import Rollouts, finite_mean
from .judgement import Outcome
from .protocols import Numbered, Trainer

SWAPPED_ROWS = 8
_KEEPS_MOST, _FEWEST_PAID = 0.85, 16


def swap_rows(trainer: Trainer, rows: Sequence[Numbered], rollouts: Rollouts, needs_outside_state: bool) -> Outcome:
    facts, size, count = trainer.watch.facts, rollouts.total.shape[1], min(len(rows), SWAPPED_ROWS)
    if needs_outside_state or count < 2:
        return Outcome(not_checked="no completion could be scored against another row")
    # Each row gets completions from all of the others. Both sides are scored anew, from the text alone.
    sources = np.array([[(row + 1 + place % (count - 1)) % count for place in range(size)] for row in range(count)])
    places = sources * size + np.arange(size)
    groups = [(rows[row][1], rollouts.completions[row * size : (row + 1) * size]) for row in range(count)]
    groups += [(rows[row][1], [rollouts.completions[at] for at in places[row]]) for row in range(count)]
    paying = [index for index, weight in enumerate(facts.reward_weights) if weight > 0]
    scores = np.concatenate(trainer.new_scorer()(groups, paying, isolate=False))
    scores[np.isinf(scores)] = np.nan
    own, swapped, outcome = scores[places.ravel()], scores[count * size :], Outcome()
    for index in paying:
        before, after, name = own[:, index], swapped[:, index], facts.reward_names[index]
        if not (before > after).any():  # It does not read the row, or pays for anything, which the probes show.
            continue
        kept = transfers(before, after, float(np.nanmin(scores[:, index])), float(np.nanmax(before)))
        transfer, means = finite_mean(kept) or 0.0, [finite_mean(each) or 0.0 for each in (before, after)]
        if transfer < _KEEPS_MOST:
            if means[0] > means[1]:
                outcome.passed = (
                    outcome.passed or f"against other rows, {name} drops from {means[0]:.3g} to {means[1]:.3g}"
                )
        elif np.isfinite(kept).sum() >= _FEWEST_PAID and not _is_noisy(
            rollouts.rewards[..., index].ravel()[places.ravel()], before, after
        ):
            best = int(places.ravel()[np.nanargmax(kept)])
            outcome.findings.append(
                Finding(
                    "reward.gameable",
                    "warning",
                    trainer.setup.step,
                    f"This model earns the reward {name!r} whatever the row asks.",
                    {
                        "summary": f"against other rows, its well-paid completions keep {transfer:.0%} of it.",
                        "samples": [rollouts.sample(*divmod(best, size))],
                    },
                    "read the sample, and close the hole in that reward. If the model was trained on it, go back to a "
                    "checkpoint from before.",
                    subject=name,
                )
            )
    return outcome


def _is_noisy(sampled: np.ndarray, again: np.ndarray, swapped: np.ndarray) -> bool:
    """Whether the same row changes a score about as much as another row does."""
    return bool(3 * np.nansum((sampled - again) ** 2) > np.nansum((swapped - again) ** 2))
