"""Has a series dropped, from what, and since when?"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .series import Series, Stretch
from .trend import Regression, order_evidence, start_of_excess

_WINDOWS = (12, 24, 48, 96, 192, None)  # in points, and last the whole series
_LONGEST_UNBATCHED, _BATCHES = 96, 48  # A longer window than this is cut into so many batches.
_POSSIBLE, _LIKELY, _SURE = -0.5, 4.0, 6.0  # log Bayes factors
_SHARES_OF_THE_DROP = 0.334, 0.501, 0.751  # Not round, so that no value of a coarse reward lies right on one.
_AT_THE_CEILING, _STAYS_LOW = 0.2, 0.75  # a share of points, and the chance that a low sample follows a low one
_WORTH_A_FIT = 2.5  # standard errors


@dataclass(frozen=True)
class Fall:
    """A drop of a series that lasts to the present. The names of the fields are stored.

    Attributes:
        since: Its first step.
        steps: For how many steps, and `points` in how many points, over half of it has held.
        evidence: A log Bayes factor, less the log of the chances that noise has had so far.
    """

    before: float
    after: float
    since: int
    steps: int
    points: int
    evidence: float

    @property
    def size(self) -> float:
        return self.before - self.after

    @property
    def is_possible(self) -> bool:
        return self.evidence > _POSSIBLE

    @property
    def is_likely(self) -> bool:
        return self.evidence > _LIKELY

    @property
    def is_sure(self) -> bool:
        return self.evidence > _SURE


def find_fall(series: Series, least: float = 0.0, noise: float = 0.0, longest: int | None = None) -> Fall | None:
    """Return the best-supported drop, sudden or steady, that reaches the present and is larger than `least`.

    Each of several windows of latest points is cut into batch means, and tested for a step or a ramp down. Where few
    samples stand behind a mean it is far from normal, so the evidence is capped by what the order of the means shows.
    Read at every step, about 1% or fewer of level series show a sure fall that lasts 7 steps, for ρ up to 0.9.

    Args:
        noise: The std of one point, where that is known. It lets a few points tell.
        longest: The most points to look back over.
    """
    if len(series) < 3:
        return None
    falls = []
    for points in _WINDOWS:
        if longest and (points is None or points > longest):
            break
        fall = _fall_in(series, points, least, noise)
        if fall is not None:
            falls.append(fall)
        if points and points >= len(series):
            break
    return max(falls, key=lambda fall: fall.evidence, default=None)


def _fall_in(series: Series, points: int | None, least: float, noise: float) -> Fall | None:
    """Return the best-supported drop within the latest points, or within all."""
    if max(series.values[-points:] if points else series.values) - series.latest <= least / 2:
        return None
    steps, values, _ = series.batches(points if points and points <= _LONGEST_UNBATCHED else _BATCHES, points)
    if not _is_worth_a_fit(values, least):
        return None
    # One high point is a level to fall from only if the series began with it.
    regression, starts = _falling_shapes(len(values), 1 if len(values) == series.count else 2)
    fit = regression.fit(values, (steps[-1] - steps[0]) / len(values), noise)
    best = int(np.where(fit.size > least, fit.evidence, -np.inf).argmax())
    start = starts[best]
    latest = max((len(values) - start) // 3, min(len(values) - start, 3))
    # The later half, as the series may have risen. Its highest point may be wild, or be why this looked like a fall.
    held_before = np.sort(values[:start][-max(start // 2, 6) :])
    before = float(held_before[: max(len(held_before) - 1, 1)].mean())
    after = float(values[-latest:].mean())
    third, half, most = (before - (before - after) * share for share in _SHARES_OF_THE_DROP)
    if min(fit.size[best], before - after) <= least or values[-1] >= half:
        return None
    past_a_third, past_half = start_of_excess(third - values), start_of_excess(half - values)
    held = series.between(steps[past_half])
    evidence = _capped_by_order(fit.evidence[best], series, held, third, half, most)
    log_chances = math.log(series.count * min(len(values), 24) / 64)
    since = int(steps[max(past_a_third, min(start, past_half))]) + 1
    return Fall(before, after, since, held.steps, held.points, float(evidence - log_chances))


def _is_worth_a_fit(values: np.ndarray, least: float) -> bool:
    """Take a quick look, as if the noise had no memory. Most steps of most runs end here."""
    weights = _splits(len(values))
    centred = values - values.sum() / len(values)
    sums = centred[:-1].cumsum()  # Each, times its weight, is the mean up to there less the mean from there on.
    drops = sums * weights
    # Of a few points, the fall itself would be most of the variance.
    least_explained = min(_WORTH_A_FIT**2 / len(values), 0.4) * (centred @ centred)
    return bool(((drops > least / 2) & (sums * drops > least_explained)).any())


@lru_cache(128)
def _splits(points: int) -> np.ndarray:
    before = np.arange(1, points)
    return points / before / (points - before)


@lru_cache(128)
def _falling_shapes(points: int, fewest_before: int) -> tuple[Regression, list[int]]:
    """Return a regression on curves that drop by 1 over 1, 2, 4 or more points, and where each one starts to."""
    drops = [
        (start, length)
        for length in (2**power for power in range(points.bit_length()))
        for start in range(fewest_before, points - length // 2, max(min(length // 2, points // 8), 1))
    ]
    places = np.arange(1, points + 1)
    shapes = np.array([np.clip((places - start) / min(length, points - start), 0, 1) for start, length in drops])
    return Regression(-shapes), [start for start, _ in drops]


def _capped_by_order(evidence: float, series: Series, held: Stretch, third: float, half: float, most: float) -> float:
    """Cap the evidence by what the order of the points shows. The last three are levels, that much of the way down."""
    values, weights = (
        np.array(column[-held.points - _LONGEST_UNBATCHED :]) for column in (series.values, series.weights)
    )
    start = len(values) - held.points
    evidence = min(evidence, max(order_evidence(values < level, weights, start) for level in (half, most)))
    earlier = values[(values < third).argmin() : start]
    # A value that sits at its ceiling and now and then drops far hides how long its noise remembers.
    if (earlier < third).any() and np.mean(earlier == earlier.max()) >= _AT_THE_CEILING:
        evidence = min(evidence, 1 - math.log(_STAYS_LOW) * held.weight)
        return min(evidence, max(evidence - 2, _SURE))
    return evidence
