"""Is a rate surely above a mark? For one below a mark, ask about its complement."""

import math

import numpy as np
from scipy.special import betainc, betaln

from .series import Series

_ERROR_RATE = 0.01
_CONTEXT = 64  # points from which to learn how much of a sample each trial is worth
_LARGEST_RHO = 0.9


def is_surely_above(series: Series, mark: float, after: float = -math.inf) -> bool:
    """Of the points after that step, each a share of as many trials as its weight.

    Robbins' beta-binomial mixture: the likelihood under a rate that is uniform above `mark`, over that at `mark`. It is
    a martingale, so by Ville's inequality it passes 100 for at most 1% of series at or under the mark, however often it
    is read. Trials that hang together are counted as fewer, which keeps that rate up to ρ = 0.6, and not at 0.9.
    """
    stretch = series.between(after)
    if not stretch.mean > mark or _evidence(stretch.mean, stretch.weight, mark) < -math.log(_ERROR_RATE):
        return False
    earlier, later = series.part(until=after), series.part(after)
    dependence = max(_design_effect(earlier), _design_effect(later))
    # With nothing to learn it from, the trials of one point count as one.
    dependence = dependence or max(stretch.weight / stretch.points, 1.0)
    return _evidence(stretch.mean, stretch.weight / dependence, mark) >= -math.log(_ERROR_RATE)


def _evidence(share: float, trials: float, mark: float) -> float:
    hits, misses = share * trials, max(1 - share, 0.0) * trials
    mixture = betaln(hits + 1, misses + 1) + math.log(betainc(misses + 1, hits + 1, 1 - mark) / (1 - mark))
    return mixture - hits * math.log(mark) - misses * math.log(1 - mark)


def _design_effect(series: Series) -> float:
    """How many times the binomial variance the mean has, from overdispersion and autocorrelation (Kish), or 0."""
    if len(series) < 4 or series.lowest == series.highest:
        return 0.0
    _, shares, trials = series.batches(_CONTEXT, _CONTEXT)
    time, mean = np.linspace(-1, 1, len(shares)), shares.mean()
    rest = shares - mean - time * (shares @ time) / (time @ time)
    if not 0 < mean < 1 or (squares := rest @ rest) < 1e-12:
        return 1.0
    rho = rest[1:] @ rest[:-1] / squares
    rho = min(max(rho + (2 + 4 * rho) / len(rest), 0.0), _LARGEST_RHO)  # The estimate is too low in a short series.
    return max(squares / (len(rest) - 2) * trials / (mean * (1 - mean)) * (1 + rho) / (1 - rho), 1.0)
