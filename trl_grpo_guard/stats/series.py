"""One value over a whole run, in bounded memory, and two tests that stay valid when they are read at every step."""

import math
import statistics
from array import array
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaln

_MOST_POINTS = 384
_RECENT, _OLDER = 96, 224  # the points that stay as they are, and the most that the rest are merged into
_HUGE = 1e100  # Beyond this, squares overflow.

_ERROR_RATE = 0.01
_POINTS_FOR_DEPENDENCE = 64  # from which to learn how much of a sample each trial is worth
_LARGEST_RHO = 0.9

_STAKES = (0.125, 0.25, 0.5, 1.0, 2.0)
_SURE_WEALTH = 200
_MEMORY = 0.9  # of the values' size, which may change over a run
_INTERVAL_WIDTH = 2.5  # standard errors


class Stretch(NamedTuple):
    """Neighbouring points taken together. With none, the mean is NaN, which passes no comparison."""

    mean: float = math.nan
    weight: float = 0.0
    since: int = 0  # its first step
    steps: int = 0
    points: int = 0

    @property
    def total(self) -> float:
        return self.mean * self.weight if self.weight else 0.0


class Series:
    """Each point is the mean since the point before, weighted by the independent samples behind it.

    So a log with a row every 50 steps is the same series, seen coarsely. Old points are merged, the older the more.
    """

    def __init__(self) -> None:
        self.steps = array("d")
        self.weights = array("d")
        self.values = array("d")
        self.start = 0  # the step before the first point
        # Of all points that were added, merged or not:
        self.count = 0
        self.weight = 0.0
        self.lowest = math.inf
        self.highest = -math.inf

    def __len__(self) -> int:
        return len(self.values)

    @property
    def latest(self) -> float:
        return self.values[-1] if self.values else math.nan

    @property
    def end(self) -> int:
        return int(self.steps[-1]) if self.steps else self.start

    def add(self, step: int, value: float | None, weight: float = 1.0, steps: int = 1) -> None:
        """Add a point, unless its value is missing or not finite. `steps` is how many the first point covers."""
        if value is None or not abs(value) < _HUGE or not weight > 0:
            return
        if not self.count:
            self.start = step - steps
        elif len(self.values) == _MOST_POINTS:
            self._merge_older_points()
        self.steps.append(step)
        self.weights.append(weight)
        self.values.append(value)
        self.count += 1
        self.weight += weight
        if value < self.lowest:
            self.lowest = value
        if value > self.highest:
            self.highest = value

    def between(self, after: float, until: float = math.inf) -> Stretch:
        """Return the points after one step, and up to another."""
        return self._stretch(bisect_right(self.steps, after), bisect_right(self.steps, until))

    def first(self, steps: int) -> Stretch:
        """Return the points of the first so many steps, and at least one. The series must not be empty."""
        return self.between(self.start, max(self.start + steps, self.steps[0]))

    def recent(self, steps: int = 0, weight: float = 0.0) -> Stretch:
        """Return the fewest latest points that cover so many steps and so much weight, or all that there are."""
        if not self.values:
            return Stretch()
        first = min(bisect_right(self.steps, self.end - steps), len(self.values) - 1)
        held = sum(self.weights[first:])
        while first > 0 and held < weight:
            first -= 1
            held += self.weights[first]
        return self._stretch(first, len(self.values))

    def streak(self, holds: Callable[[float], bool]) -> Stretch:
        """Return the latest points of which something holds without a break."""
        first = len(self.values)
        while first and holds(self.values[first - 1]):
            first -= 1
        return self._stretch(first, len(self.values))

    def tail(self, points: int) -> list[float]:
        return self.values[-points:].tolist()

    def median(self, points: int) -> float:
        """Return the median of the latest points."""
        return statistics.median(self.values[-points:]) if self.values else math.nan

    def smoothed(self, points: int) -> np.ndarray:
        """Return the mean of each run of so many points, for a level that was held and not only touched."""
        width = min(points, len(self))
        return np.convolve(self.values, np.full(width, 1 / width), "valid")

    def part(self, after: float = -math.inf, until: float = math.inf) -> "Series":
        """Return the points after one step, and up to another, as a series of their own."""
        first, end = bisect_right(self.steps, after), bisect_right(self.steps, until)
        part = Series()
        part.steps = self.steps[first:end]
        part.weights = self.weights[first:end]
        part.values = self.values[first:end]
        part.start = self._step_before(first)
        part.count = len(part.values)
        part.weight = sum(part.weights)
        part.lowest = min(part.values, default=math.inf)
        part.highest = max(part.values, default=-math.inf)
        return part

    def batches(self, most: int, points: int | None = None) -> tuple[np.ndarray, np.ndarray, float]:
        """Cut the latest `points` points, or all, into at most `most` batches of equal weight. An outlier is clipped.

        Returns the steps that bound the batches, their means, and the weight of each.
        """
        first = max(len(self.values) - points, 0) if points else 0
        values = _clip_outlier(np.frombuffer(self.values[first:]))
        weights = np.frombuffer(self.weights[first:])
        steps = np.frombuffer(array("d", [self._step_before(first)]) + self.steps[first:])
        if len(values) <= most:
            return steps, values, sum(self.weights[first:]) / len(values)
        # A point may straddle two batches, so the running sums are interpolated at the batches' edges.
        running_weight = np.concatenate([[0], weights.cumsum()])
        running_sum = np.concatenate([[0], (weights * (values - values[-1])).cumsum()])
        batch_weight = running_weight[-1] / most
        edges = np.arange(most + 1) * batch_weight
        sums = np.interp(edges, running_weight, running_sum)
        means = values[-1] + (sums[1:] - sums[:-1]) / batch_weight
        return np.interp(edges, running_weight, steps).round(), means, float(batch_weight)

    def state_dict(self) -> np.ndarray:
        """Return a table whose first two rows hold the totals, and each further one a point."""
        totals = [[self.start, self.count, self.weight], [self.lowest, self.highest, 0]]
        return np.vstack([totals, np.column_stack([self.steps, self.weights, self.values])])

    @classmethod
    def from_state(cls, state: np.ndarray) -> "Series":
        table = np.asarray(state, float)
        series = cls()
        start, count, series.weight = table[0].tolist()
        series.start, series.count = int(start), int(count)
        series.lowest, series.highest, _ = table[1].tolist()
        series.steps, series.weights, series.values = (array("d", column) for column in table[2:].T)
        return series

    def _step_before(self, index: int) -> int:
        return int(self.steps[index - 1]) if index else self.start

    def _stretch(self, first: int, end: int) -> Stretch:
        if first >= end:
            return Stretch()
        weights = self.weights[first:end]
        before = self._step_before(first)
        weight = sum(weights)
        mean = sum(map(mul, weights, self.values[first:end])) / weight
        return Stretch(mean, weight, before + 1, int(self.steps[end - 1]) - before, end - first)

    def _merge_older_points(self) -> None:
        """Merge all but the recent points into bins whose weight grows with their age."""
        steps, weights, values = (np.array(column[:-_RECENT]) for column in (self.steps, self.weights, self.values))
        ages = np.log(self.weight - weights.cumsum())
        bins = np.floor((ages[0] - ages) / (ages[0] - ages[-1]) * (_OLDER - 1))
        firsts = np.flatnonzero(np.diff(bins, prepend=-1))
        merged = np.add.reduceat(weights, firsts)
        # Relative to each first value, so that a constant stays exactly that.
        offsets = values - np.repeat(values[firsts], np.diff(firsts, append=len(values)))
        means = values[firsts] + np.add.reduceat(weights * offsets, firsts) / merged
        self.steps[:-_RECENT] = array("d", np.maximum.reduceat(steps, firsts).tobytes())
        self.weights[:-_RECENT] = array("d", merged.tobytes())
        self.values[:-_RECENT] = array("d", means.tobytes())


def _clip_outlier(values: np.ndarray) -> np.ndarray:
    """One wild value would pass for noise, and hide every change."""
    if len(values) < 5:
        return values
    ordered = np.sort(values)
    room = 3 * (ordered[-2] - ordered[1])
    if room == 0:
        return values
    low, high = ordered[1] - room, ordered[-2] + room
    return values if low <= ordered[0] and ordered[-1] <= high else values.clip(low, high)


def is_surely_above(series: Series, mark: float, after: float = -math.inf) -> bool:
    """Return whether a rate is surely above `mark` after that step. A point is a share of as many trials as it weighs.

    Robbins' beta-binomial mixture: the likelihood under a rate that is uniform above `mark`, over that at `mark`. It is
    a martingale, so by Ville's inequality it passes 100 for at most 1% of series at or under the mark, however often it
    is read. Trials that hang together are counted as fewer, which keeps that rate up to ρ = 0.6, and not at 0.9.
    """
    stretch = series.between(after)
    if not stretch.mean > mark or _share_evidence(stretch.mean, stretch.weight, mark) < -math.log(_ERROR_RATE):
        return False
    dependence = max(_design_effect(series.part(until=after)), _design_effect(series.part(after)))
    if not dependence:  # With nothing to learn it from, the trials of one point count as one.
        dependence = max(stretch.weight / stretch.points, 1.0)
    return _share_evidence(stretch.mean, stretch.weight / dependence, mark) >= -math.log(_ERROR_RATE)


def _share_evidence(share: float, trials: float, mark: float) -> float:
    hits, misses = share * trials, max(1 - share, 0.0) * trials
    mixture = betaln(hits + 1, misses + 1) + math.log(betainc(misses + 1, hits + 1, 1 - mark) / (1 - mark))
    return mixture - hits * math.log(mark) - misses * math.log(1 - mark)


def _design_effect(series: Series) -> float:
    """Return Kish's design effect: the mean's variance over a binomial's. It is 0 where the series cannot show it."""
    if len(series) < 4 or series.lowest == series.highest:
        return 0.0
    _, shares, trials = series.batches(_POINTS_FOR_DEPENDENCE, _POINTS_FOR_DEPENDENCE)
    time = np.linspace(-1, 1, len(shares))
    mean = shares.mean()
    rest = shares - mean - time * (shares @ time) / (time @ time)
    squares = rest @ rest
    if not 0 < mean < 1 or squares < 1e-12:
        return 1.0
    rho = rest[1:] @ rest[:-1] / squares
    rho = min(max(rho + (2 + 4 * rho) / len(rest), 0.0), _LARGEST_RHO)  # The estimate is too low in a short series.
    return max(squares / (len(rest) - 2) * trials / (mean * (1 - mean)) * (1 + rho) / (1 - rho), 1.0)


@dataclass
class Running:
    """A mean in which older values count less, by `memory` each time."""

    memory: float = 1.0
    weight: float = 0.0
    squared_weights: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.weight = self.memory * self.weight + 1
        self.squared_weights = self.memory**2 * self.squared_weights + 1
        self.total = self.memory * self.total + value
        self.squares = self.memory * self.squares + value * value

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0

    @property
    def size(self) -> float:
        """The root mean square."""
        return math.sqrt(self.squares / self.weight) if self.weight else 0.0

    @property
    def std(self) -> float:
        """The std, on the high side: it counts one more value, as far from the mean as the values are from 0."""
        around_the_mean = max(self.squares - self.total * self.mean, 0.0)
        return math.sqrt((around_the_mean + self.size**2) / self.weight) if self.weight else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        half = _INTERVAL_WIDTH * self.std * math.sqrt(self.squared_weights) / self.weight if self.weight else math.inf
        return self.mean - half, self.mean + half


@dataclass
class SignTest:
    """Tests whether values are above 0 on the whole, or below. Each must be drawn after all earlier ones are known.

    It is a test by betting: a gambler stakes a share of their wealth on each value's sign, and wins by its tanh.
    Where values are as likely to be x as -x, wealth is a martingale, so by Ville's inequality it grows 200-fold in at
    most 1 series of 200, however often it is read. The mean over several stakes keeps that, and suits any signal.
    """

    positive: int = 0
    is_above: bool = False
    is_below: bool = False
    latest: float = 0.0  # as a multiple of the usual size
    sizes: Running = field(default_factory=lambda: Running(_MEMORY))
    scaled: Running = field(default_factory=Running)
    for_above: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))  # the log of each stake's wealth
    for_below: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))

    def add(self, value: float, may_be_above: float = 0.0, may_be_below: float = 0.0) -> None:
        """Add a value. The margins are how far from 0 the mean may be for other reasons, in standard deviations."""
        noise = self.scaled.std or 1.0
        self.sizes.add(value)
        self.latest = scaled = value / self.sizes.size
        self.scaled.add(scaled)
        self.positive += value > 0
        self.is_above |= _bet(self.for_above, scaled - may_be_above * noise)
        self.is_below |= _bet(self.for_below, -scaled - may_be_below * noise)

    @property
    def count(self) -> int:
        return int(self.scaled.weight)

    @property
    def odds(self) -> float:
        """The wealth from betting on "above". Chance takes it to x in at most 1 series of x."""
        return _wealth(self.for_above)

    @property
    def evidence(self) -> float:
        """A z score: about normal where there is nothing to find, and at most the root of the count."""
        return self.scaled.total / math.sqrt(self.scaled.squares or 1.0)


def _bet(log_wealth: list[float], outcome: float) -> bool:
    """Settle the bet at each stake, and return whether the mean wealth has grown enough to be sure."""
    for index, stake in enumerate(_STAKES):
        log_wealth[index] += math.log1p(math.tanh(max(stake * outcome, -15.0)))
    return _wealth(log_wealth) >= _SURE_WEALTH


def _wealth(log_wealth: list[float]) -> float:
    return statistics.fmean(math.exp(min(each, 100.0)) for each in log_wealth)
