"""Is a series rising, falling, surely level, or is that not known?"""

import math
import statistics
from dataclasses import dataclass
from functools import cache

import numpy as np

from .regression import Fit, Regression, order_evidence, start_of_excess
from .series import Series

_BATCHES = 40
_SURE = 1.2  # a log Bayes factor
_LOG_PRIOR = np.log([0.3] + [0.1] * 5 + [0.02] * 10)  # of each shape: most curves are straight, or slow down
_FAR_OFF = 4.5  # median absolute deviations, which is 3 stds
_ERRORS = 1.65  # for a bound that holds 19 times in 20


@dataclass(frozen=True)
class Trend:
    """Attributes:
    before: Where the series began, and `after` where it is now.
    since: The first step with a fifth of the change, and `arrived` that with nine tenths.
    evidence: The log Bayes factor for a change in the direction from `before` to `after`.
    gain: What a straight line gains from end to end, and `error` the standard error of that.
    """

    before: float = math.nan
    after: float = math.nan
    since: int = 0
    arrived: int = 0
    evidence: float = -math.inf
    gain: float = 0.0
    error: float = math.inf

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def is_rising(self) -> bool:
        return self.evidence > _SURE and self.change > 0

    @property
    def is_falling(self) -> bool:
        return self.evidence > _SURE and self.change < 0

    @property
    def interval(self) -> tuple[float, float]:
        """Of `gain`. Each end holds with 95% confidence, as an equivalence test asks."""
        return self.gain - _ERRORS * self.error, self.gain + _ERRORS * self.error

    @property
    def largest_rise(self) -> float:
        """That the noise could hide. A line that happens to point down does not make it smaller."""
        return max(self.gain, 0.0) + _ERRORS * self.error

    def rules_out(self, rise: float) -> bool:
        """No evidence of a rise is not enough: one of this size must lie outside the interval."""
        return not self.is_rising and self.largest_rise <= rise


def find_trend(series: Series, noise: float = 0.0) -> Trend:
    """Tests batch means of the whole series for the shapes that a learning curve takes.

    Under 3% of level series are said to rise at their end, for ρ up to 0.9. `noise` is the std of one point, if known.
    """
    if len(series) < (2 if noise else 4):
        return Trend()
    steps, values, weight = series.batches(_BATCHES)
    if series.lowest == series.highest or not np.ptp(values):
        return Trend(values[0], values[0], error=noise)
    regression = _rises(len(values))
    fit = regression.fit(values, width := (steps[-1] - steps[0]) / len(values), noise)
    if (kept := _without_dips(values, regression, fit)) is not values:
        fit = regression.fit(values := kept, width, noise)
    best = int(fit.evidence.argmax())
    shape, size = regression.shapes[best], fit.size[best]
    evidence = np.logaddexp.reduce((fit.evidence + _LOG_PRIOR)[fit.size * size >= 0])
    # The means at both ends, and not the fitted curve's, which can leave the range of the values.
    before, after = values[shape <= 0.1].mean(), values[-max(min((shape >= 0.9).sum(), len(values) // 5), 1) :].mean()
    since, arrived = (
        int(steps[start_of_excess(np.sign(size) * (values - before - (after - before) * share))]) + 1
        for share in (0.2, 0.9)
    )
    is_beyond = (values - before) * size > (after - before) * size * 0.501
    order = order_evidence(is_beyond, np.full(len(values), weight), max(start_of_excess(is_beyond - 0.5), 1))
    evidence = min(evidence, order - 1)
    is_kept = (after - before) / size > 0.5 if size else False
    return Trend(
        float(before),
        float(after),
        since,
        arrived,
        float(evidence if is_kept else -math.inf),
        float(fit.size[0]),
        float(fit.error[0]),
    )


def _without_dips(values: np.ndarray, regression: Regression, fit: Fit) -> np.ndarray:
    """One step of Huber's method. A dip that the run got over would else pass for noise, and hide its trend."""
    best = int(fit.evidence.argmax())
    rest = values - fit.size[best] * regression.shapes[best]
    rest -= statistics.median(rest.tolist())  # Of so few values, numpy's takes ten times as long.
    limit = _FAR_OFF * statistics.median(np.abs(rest).tolist())
    if len(values) < _BATCHES or not 0 < limit < np.abs(rest[:-2]).max():
        return values
    return values - np.append((rest - rest.clip(-limit, limit))[:-2], (0, 0))


@cache
def _rises(points: int) -> Regression:
    """From 0 to 1. The first is the straight line."""
    time = np.linspace(0, 1, points)
    slowing = [1 - np.exp(-rate * time) for rate in (2, 4, 8, 16, 32)]
    late = [np.tanh((time - middle) * rate) for middle in (0.15, 0.3, 0.5, 0.7, 0.85) for rate in (6, 20)]
    shapes = np.array([time, *slowing, *late])
    return Regression((shapes - shapes[:, :1]) / (shapes[:, -1:] - shapes[:, :1]))
