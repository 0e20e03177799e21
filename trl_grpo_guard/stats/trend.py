"""Is a series rising, falling or level? Has it dropped, and where does it stand once its noise is taken out?

The noise of a training curve has a memory, so everything here models it as AR(1), with an unknown autocorrelation ρ.
"""

import math
import statistics
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy.special import xlogy

from .series import Series, Stretch

_RHOS = np.array([0.0, 0.3, 0.55, 0.75, 0.9])
_RHO_PRIOR = np.array([0.5, 0.25, 0.15, 0.07, 0.03])[:, None]  # the prior of each ρ, around a curve that has a shape
_EFFECTS = np.array([10.0, 300.0])[:, None, None]  # g: the prior variance of δ, as a multiple of its sampling variance
# The log odds against more autocorrelation than ρ = 0.9 from step to step leaves in a mean of several steps.
_AGAINST_MORE_MEMORY = 3.0
_ORDER_PENALTY = 3.0  # for having chosen the level and the start
_NOISE_POINTS = 8  # what a known noise counts for

_TREND_BATCHES = 40
_SURE_TREND = 1.2  # a log Bayes factor
_SHAPE_LOG_PRIOR = np.log([0.3] + [0.1] * 5 + [0.02] * 10)  # of each shape: most curves are straight, or slow down
_FAR_OFF = 4.5  # median absolute deviations, which is 3 stds
_ERRORS = 1.65  # for a bound that holds 19 times in 20

_LEVEL_BATCHES, _FEWEST_POINTS = 40, 8
_WALKS = np.geomspace(0.2, 2e5, 10)  # the walk's variance over the whole series, in that of the noise

_JUMP_BATCHES = 20
_SMALLEST_SQUARES = 0.37  # the mean of the smallest three quarters of a standard normal's squares
_SURELY_A_JUMP = 4  # Memory in the noise makes the two errors differ too, but by less than this factor.

_WINDOWS = (12, 24, 48, 96, 192, None)  # in points, and last the whole series
_LONGEST_UNBATCHED, _BATCHES = 96, 48  # A longer window than this is cut into so many batches.
_POSSIBLE, _LIKELY, _SURE = -0.5, 4.0, 6.0  # log Bayes factors
_SHARES_OF_THE_DROP = 0.334, 0.501, 0.751  # Not round, so that no value of a coarse reward lies right on one.
_AT_THE_CEILING, _STAYS_LOW = 0.2, 0.75  # a share of points, and the chance that a low sample follows a low one
_WORTH_A_FIT = 2.5  # standard errors


@dataclass(frozen=True)
class _Fit:
    """One value for each shape."""

    evidence: np.ndarray  # the log Bayes factor against the level curve that fits best, at any ρ
    size: np.ndarray  # δ
    error: np.ndarray  # its standard error, with the uncertainty of ρ in it


class _Regression:
    """Tests whether a curve has one of some shapes, or is level.

    The model is y = μ + δ·shape + e, where e is AR(1) noise of unknown variance. Flat priors on μ and log σ make the
    answer independent of the offset and scale of y. With Zellner's g-prior on δ, the marginal likelihood has a closed
    form (Liang et al., 2008), which is worked out for a few values of ρ at once.

    Args:
        shapes: (shapes, points). All that depends on them alone is worked out once.
    """

    def __init__(self, shapes: np.ndarray) -> None:
        self.shapes = shapes
        points = shapes.shape[1]
        whiten = np.eye(points) - _RHOS[:, None, None] * np.eye(points, k=-1)
        whiten[:, 0, 0] = np.sqrt(1 - _RHOS**2)
        level = whiten.sum(axis=2, keepdims=True)
        length = (level**2).sum(axis=1, keepdims=True)
        self._residuals = whiten - level @ (level.transpose(0, 2, 1) @ whiten) / length
        self._volume = np.log((1 - _RHOS[:, None] ** 2) / length[:, 0]) / 2
        whitened = shapes @ self._residuals.transpose(0, 2, 1)
        self._norms = np.linalg.norm(whitened, axis=2)
        self._directions = whitened / self._norms[..., None]

    def fit(self, values: np.ndarray, steps: float, noise: float = 0.0) -> _Fit:
        """Fit each shape to means over `steps` steps, which are not all equal. `noise` is their std, if known."""
        unit = values.max() - values.min()
        residuals = self._residuals @ ((values - values[-1]) / unit)
        freedom = len(values) - 1 + (_NOISE_POINTS if noise > 0 else 0)
        squares = (residuals**2).sum(axis=1, keepdims=True) + _NOISE_POINTS * (noise / unit) ** 2
        explained = (self._directions @ residuals[..., None])[..., 0]
        level = self._volume + _level_log_prior(round(steps)) - freedom / 2 * np.log(squares)
        left = 1 - explained**2 / squares * (_EFFECTS / (1 + _EFFECTS))
        by_effect = np.exp(level - level.max() - freedom / 2 * np.log(left)) / np.sqrt(1 + _EFFECTS)
        odds = by_effect.sum(axis=0) * _RHO_PRIOR
        total = odds.sum(axis=0)
        sizes = explained / self._norms
        size = (odds * sizes).sum(axis=0) / total
        variances = np.abs(squares - explained**2) / max(freedom - 3, 0.3) / self._norms**2
        error = np.sqrt((odds * (variances + (sizes - size) ** 2)).sum(axis=0) / total)
        return _Fit(np.log(total / len(_EFFECTS)), size * unit, error * unit)


@lru_cache(128)
def _level_log_prior(steps: int) -> np.ndarray:
    """Return the log prior of each ρ for a level curve, whose points are means over so many steps."""
    rho = _RHOS[-1]
    steps = max(steps, 1)
    kept = 1 - rho**steps
    # The lag-1 autocorrelation of such means, for the most persistent noise.
    most = rho * kept**2 / (steps * (1 - rho**2) - 2 * rho * kept)
    return -max(_AGAINST_MORE_MEMORY, _AGAINST_MORE_MEMORY / 2 * np.log(steps)) * np.clip(
        (_RHOS[:, None] - most) / 0.2, 0, 1
    )


def _start_of_excess(excess: np.ndarray) -> int:
    """Return the place from which the values, to the end, add up to the most: Page's estimate of a change point."""
    return len(excess) - 1 - int(excess[::-1].cumsum().argmax())


def _order_evidence(is_beyond: np.ndarray, weights: np.ndarray, start: int) -> float:
    """Return a cap on the evidence for a change at `start`, from which side of a level the values lie on.

    A mean of few samples is far from normal: one group's reward is often 0 or 1, and stays so for some steps. This is
    the log likelihood ratio of a sign test, and no more than the lengths of earlier excursions allow.
    """
    weights = np.sqrt(weights)  # The samples behind a mean need not all lie on its side.

    def likelihood(part: slice) -> float:
        count = weights[part].sum()
        if not count:
            return 0.0
        beyond = weights[part] @ is_beyond[part]
        return float(xlogy(beyond, beyond / count) + xlogy(count - beyond, max(1 - beyond / count, 0)))

    evidence = likelihood(slice(start)) + likelihood(slice(start, None)) - likelihood(slice(None))
    earlier = is_beyond[is_beyond.argmin() : start]  # Where the series began is no excursion.
    if earlier.any():
        stays = ((earlier[1:] & earlier[:-1]).sum() + 0.5) / (earlier.sum() + 1)
        evidence = min(evidence, np.log(start) - np.log(stays) * (weights[start:] @ is_beyond[start:]))
    return float(evidence) - _ORDER_PENALTY


@dataclass(frozen=True)
class Trend:
    """How a series has changed from its start to its end.

    Attributes:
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
        return self.evidence > _SURE_TREND and self.change > 0

    @property
    def is_falling(self) -> bool:
        return self.evidence > _SURE_TREND and self.change < 0

    @property
    def interval(self) -> tuple[float, float]:
        """The interval of `gain`. Each end holds with 95% confidence, as an equivalence test asks."""
        return self.gain - _ERRORS * self.error, self.gain + _ERRORS * self.error

    @property
    def largest_rise(self) -> float:
        """The largest rise that the noise could hide. A line that happens to point down does not make it smaller."""
        return max(self.gain, 0.0) + _ERRORS * self.error

    def rules_out(self, rise: float) -> bool:
        """Return whether a rise of this size lies outside the interval. A lack of evidence for one is not enough."""
        return not self.is_rising and self.largest_rise <= rise


def find_trend(series: Series, noise: float = 0.0) -> Trend:
    """Test batch means of the whole series for the shapes that a learning curve takes.

    Under 3% of level series are said to rise at their end, for ρ up to 0.9. `noise` is the std of one point, if known.
    """
    if len(series) < (2 if noise else 4):
        return Trend()
    steps, values, weight = series.batches(_TREND_BATCHES)
    if series.lowest == series.highest or not np.ptp(values):
        return Trend(values[0], values[0], error=noise)
    regression = _rising_shapes(len(values))
    width = (steps[-1] - steps[0]) / len(values)
    fit = regression.fit(values, width, noise)
    smoother = _without_dips(values, regression, fit)
    if smoother is not values:
        values = smoother
        fit = regression.fit(values, width, noise)
    best = int(fit.evidence.argmax())
    shape, size = regression.shapes[best], fit.size[best]
    evidence = np.logaddexp.reduce((fit.evidence + _SHAPE_LOG_PRIOR)[fit.size * size >= 0])
    # The means at both ends, and not the fitted curve's, which can leave the range of the values.
    before = values[shape <= 0.1].mean()
    last_points = max(min((shape >= 0.9).sum(), len(values) // 5), 1)
    after = values[-last_points:].mean()
    change = after - before

    def first_step_with(share: float) -> int:
        return int(steps[_start_of_excess(np.sign(size) * (values - before - change * share))]) + 1

    if size and change / size > 0.5:
        is_beyond = (values - before) * size > change * size * 0.501
        start = max(_start_of_excess(is_beyond - 0.5), 1)
        evidence = min(evidence, _order_evidence(is_beyond, np.full(len(values), weight), start) - 1)
    else:  # The series has not kept the change that the shape shows.
        evidence = -math.inf
    return Trend(
        before=float(before),
        after=float(after),
        since=first_step_with(0.2),
        arrived=first_step_with(0.9),
        evidence=float(evidence),
        gain=float(fit.size[0]),
        error=float(fit.error[0]),
    )


def _without_dips(values: np.ndarray, regression: _Regression, fit: _Fit) -> np.ndarray:
    """Clip the far residuals, as in one step of Huber's method, or return `values` itself where there are none.

    A dip that the run got over would else pass for noise, and hide its trend.
    """
    best = int(fit.evidence.argmax())
    rest = values - fit.size[best] * regression.shapes[best]
    rest -= statistics.median(rest.tolist())  # Of so few values, numpy's takes ten times as long.
    limit = _FAR_OFF * statistics.median(np.abs(rest).tolist())
    if len(values) < _TREND_BATCHES or not 0 < limit < np.abs(rest[:-2]).max():
        return values
    return values - np.append((rest - rest.clip(-limit, limit))[:-2], (0, 0))


@cache
def _rising_shapes(points: int) -> _Regression:
    """Return a regression on curves that go from 0 to 1. The first is the straight line."""
    time = np.linspace(0, 1, points)
    slowing = [1 - np.exp(-rate * time) for rate in (2, 4, 8, 16, 32)]
    late = [np.tanh((time - middle) * rate) for middle in (0.15, 0.3, 0.5, 0.7, 0.85) for rate in (6, 20)]
    shapes = np.array([time, *slowing, *late])
    return _Regression((shapes - shapes[:, :1]) / (shapes[:, -1:] - shapes[:, :1]))


@dataclass(frozen=True)
class Level:
    """At some steps, spread over the series: the estimates, and their covariance."""

    steps: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    def at(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.means))

    def error(self, step: float, other: float) -> float:
        """Return the standard error of the difference between the levels at two steps."""
        weights = self._weights(step) - self._weights(other)
        return float(np.sqrt(max(weights @ self.covariance @ weights, 0.0)))

    def _weights(self, step: float) -> np.ndarray:
        places = np.arange(len(self.steps))
        return np.clip(1 - np.abs(places - np.interp(step, self.steps, places)), 0, 1)


def find_level(series: Series, largest_rho: float) -> Level:
    """Estimate where a series of at least one point stands at each step, once its noise is taken out.

    The curve is a random walk of its level or of its slope, with steps that stay as large or shrink, as those of
    learning do. With flat priors on the offset and on log σ, each kind and size of walk and each ρ has a likelihood in
    closed form, and the answer is their weighted average. So the data choose how much to smooth, and the error includes
    the uncertainty of that choice.

    Args:
        largest_rho: The most that the noise may correlate from step to step.
    """
    bounds, values, _ = series.batches(_LEVEL_BATCHES)
    steps = bounds[1:]
    if len(values) < len(series):  # Each batch stands at its middle, but for the last.
        steps = np.append((bounds[:-2] + bounds[1:-1]) // 2, bounds[-1])
    unit = np.ptp(values)
    if not unit:
        return Level(steps, values, np.zeros((len(values), len(values))))
    apart = (bounds[-1] - bounds[0]) / len(values)  # Means over so many steps are about as alike as steps 2/3 as far.
    scaled = (values - values[-1]) / unit
    precisions, volumes, to_noise, covariances = _walk_models(len(values), round(largest_rho ** (apart * 2 / 3), 1))
    squares = precisions @ scaled @ scaled
    evidence = volumes - (len(values) - 1) / 2 * np.log(squares)
    odds = np.exp(evidence - evidence.max())
    odds /= odds.sum()
    fits = scaled - to_noise @ scaled
    disagreement = fits - odds @ fits
    within_models = np.tensordot(odds * squares / max(len(values) - 3, 0.3), covariances, 1)
    covariance = within_models + disagreement.T * odds @ disagreement
    return Level(steps, values[-1] + unit * (odds @ fits), unit**2 * covariance)


def final_mean(series: Series) -> tuple[float, float]:
    """Return the mean over the last fifth of the steps, and its standard error, which is infinite under four points.

    The noise is read from the error of a line's gain, which is √12 times that of a mean. The last half tells it
    better than the fifth alone does, unless the series changed course in that half.
    """
    length = series.end - series.start
    fifth = series.recent(length // 5)

    def error_from(steps: int) -> float:
        part = series.part(min(series.end - steps, series.steps[-_FEWEST_POINTS:][0] - 1))
        return find_trend(part).error * math.sqrt(part.weight / fifth.weight / 12)

    error = min(error_from(length // 2), 2 * error_from(length // 5))
    if len(series) < _JUMP_BATCHES:
        return fifth.mean, error
    # To a line, a late jump is noise. Differences of batches, less the largest quarter, do not see it.
    differences = np.diff(series.batches(_JUMP_BATCHES)[1][-13:])
    smallest = np.sort((differences - np.median(differences)) ** 2)[:9]
    local = math.sqrt(smallest.mean() / _SMALLEST_SQUARES / 2 / (_JUMP_BATCHES / 5))
    return fifth.mean, local if error > _SURELY_A_JUMP * local else error


@lru_cache(4)
def _walk_models(points: int, largest_rho: float) -> tuple[np.ndarray, ...]:
    """For each model: the precision of the centred values, its log volume, and the noise's estimator and variance."""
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
        longest: The most points to look back over, where only a sudden drop counts.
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
    if falls and not longest:
        # A rise before the fall would pass for noise, so one more window starts at the peak.
        from_the_peak = len(series) - int(series.smoothed(3).argmax())
        if from_the_peak < min(len(series), _LONGEST_UNBATCHED):
            falls += filter(None, [_fall_in(series, from_the_peak, least, noise)])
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
    past_a_third, past_half = _start_of_excess(third - values), _start_of_excess(half - values)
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
def _falling_shapes(points: int, fewest_before: int) -> tuple[_Regression, list[int]]:
    """Return a regression on curves that drop by 1 over 1, 2, 4 or more points, and where each one starts to."""
    drops = [
        (start, length)
        for length in (2**power for power in range(points.bit_length()))
        for start in range(fewest_before, points - length // 2, max(min(length // 2, points // 8), 1))
    ]
    starts, lengths = np.array(drops).T[..., None]
    shapes = np.clip((np.arange(1, points + 1) - starts) / np.minimum(lengths, points - starts), 0, 1)
    return _Regression(-shapes), starts.ravel().tolist()


def _capped_by_order(evidence: float, series: Series, held: Stretch, third: float, half: float, most: float) -> float:
    """Cap the evidence by what the order of the points shows. The last three are levels, that much of the way down."""
    values, weights = (
        np.array(column[-held.points - _LONGEST_UNBATCHED :]) for column in (series.values, series.weights)
    )
    start = len(values) - held.points
    evidence = min(evidence, max(_order_evidence(values < level, weights, start) for level in (half, most)))
    earlier = values[(values < third).argmin() : start]
    # A value that sits at its ceiling and now and then drops far hides how long its noise remembers.
    if (earlier < third).any() and np.mean(earlier == earlier.max()) >= _AT_THE_CEILING:
        evidence = min(evidence, 1 - math.log(_STAYS_LOW) * held.weight)
        return min(evidence, max(evidence - 2, _SURE))
    return evidence
