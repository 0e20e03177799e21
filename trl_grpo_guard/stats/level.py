"""Where does a series stand at each step, once its noise is taken out?

The curve is a random walk of its level or of its slope, with steps that stay as large or shrink, as those of learning
do. It is seen through AR(1) noise. With flat priors on the offset and on log σ, each kind and size of walk and each ρ
has a likelihood in closed form, and the answer is their weighted average. So the data choose how much to smooth, and
the error includes the doubt about that.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .series import Series
from .trend import find_trend

_BATCHES, _FEWEST_POINTS = 40, 8
_WALKS = np.geomspace(0.2, 2e5, 10)  # the walk's variance over the whole series, in that of the noise


@dataclass(frozen=True)
class Level:
    """At some steps, spread over the series: the estimates, and their covariance."""

    steps: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    def at(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.means))

    def error(self, step: float, other: float) -> float:
        """The standard error of the difference between the levels at two steps."""
        weights = self._weights(step) - self._weights(other)
        return float(np.sqrt(max(weights @ self.covariance @ weights, 0.0)))

    def _weights(self, step: float) -> np.ndarray:
        places = np.arange(len(self.steps))
        return np.clip(1 - np.abs(places - np.interp(step, self.steps, places)), 0, 1)


def find_level(series: Series, largest_rho: float) -> Level:
    """`series` has at least one point. `largest_rho` is the most that its noise may correlate from step to step."""
    bounds, values, _ = series.batches(_BATCHES)
    steps = bounds[1:] if len(values) == len(series) else np.append((bounds[:-2] + bounds[1:-1]) // 2, bounds[-1])
    if not (unit := np.ptp(values)):
        return Level(steps, values, np.zeros((len(values), len(values))))
    apart = (bounds[-1] - bounds[0]) / len(values)  # Means over so many steps are about as alike as steps 2/3 as far.
    scaled = (values - values[-1]) / unit
    precisions, volumes, to_noise, covariances = _models(len(values), round(largest_rho ** (apart * 2 / 3), 1))
    squares = precisions @ scaled @ scaled
    evidence = volumes - (len(values) - 1) / 2 * np.log(squares)
    odds = np.exp(evidence - evidence.max())
    odds /= odds.sum()
    fits = scaled - to_noise @ scaled
    doubt = fits - odds @ fits
    covariance = np.tensordot(odds * squares / max(len(values) - 3, 0.3), covariances, 1) + doubt.T * odds @ doubt
    return Level(steps, values[-1] + unit * (odds @ fits), unit**2 * covariance)


def final_mean(series: Series) -> tuple[float, float]:
    """The mean over the last fifth of the steps, and its standard error, which is infinite under four points.

    The noise is read from the error of a line's gain, which is √12 times that of a mean. The last half tells it
    better than the fifth alone does, unless the series changed course in that half.
    """
    length = series.end - series.start
    fifth = series.recent(length // 5)

    def error_from(steps: int) -> float:
        part = series.part(min(series.end - steps, series.steps[-_FEWEST_POINTS:][0] - 1))
        return find_trend(part).error * math.sqrt(part.weight / fifth.weight / 12)

    return fifth.mean, min(error_from(length // 2), 2 * error_from(length // 5))


@lru_cache(4)
def _models(points: int, largest_rho: float) -> tuple[np.ndarray, ...]:
    """For each model: the precision of the centred values, its log volume, and the noise's estimator and doubt."""
    places = np.arange(points)
    jumps, bends = np.tri(points), np.minimum(places, places[:, None])  # Each column is one change of the walk.
    shapes = [changes / (places + 1) ** slowing for changes in (jumps, bends) for slowing in (0, 1)]
    walks = np.array([size * shape @ shape.T / np.ptp(shape @ shape.T) for shape in shapes for size in _WALKS])
    rhos = np.linspace(0, largest_rho, 4).repeat(len(walks))
    noise = rhos[:, None, None] ** np.abs(places - places[:, None])
    inverse = np.linalg.inv(noise + np.tile(walks, (4, 1, 1)))
    sums, total = inverse.sum(axis=1, keepdims=True), inverse.sum(axis=(1, 2), keepdims=True)
    precision = inverse - sums.transpose(0, 2, 1) @ sums / total
    volume = (np.linalg.slogdet(inverse)[1] - np.log(total.ravel())) / 2
    return precision, volume, noise @ precision, noise - noise @ precision @ noise
