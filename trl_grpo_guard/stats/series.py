"""One value over a whole run, in bounded memory."""

import math
import statistics
from array import array
from bisect import bisect_right
from collections.abc import Callable
from operator import mul
from typing import NamedTuple

import numpy as np

_MOST_POINTS = 384
_RECENT, _OLDER = 96, 224  # the points that stay as they are, and the most that the rest are merged into
_HUGE = 1e100  # Beyond this, squares overflow.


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
        self.steps, self.weights, self.values = array("d"), array("d"), array("d")
        self.start = 0  # the step before the first point
        self.count, self.weight = 0, 0.0  # of all points that were added
        self.lowest, self.highest = math.inf, -math.inf

    def __len__(self) -> int:
        return len(self.values)

    @property
    def latest(self) -> float:
        return self.values[-1] if self.values else math.nan

    @property
    def end(self) -> int:
        return int(self.steps[-1]) if self.steps else self.start

    def add(self, step: int, value: float | None, weight: float = 1.0, steps: int = 1) -> None:
        """`steps` is how many the first point covers. A value that is missing or not finite is left out."""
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
        return self._stretch(bisect_right(self.steps, after), bisect_right(self.steps, until))

    def recent(self, steps: int = 0, weight: float = 0.0) -> Stretch:
        """The fewest latest points that cover so many steps and so much weight, or all that there are."""
        first = min(bisect_right(self.steps, self.end - steps), len(self.values) - 1)
        held = sum(self.weights[first:])
        while first > 0 and held < weight:
            first -= 1
            held += self.weights[first]
        return self._stretch(first, len(self.values))

    def streak(self, holds: Callable[[float], bool]) -> Stretch:
        """The latest points of which something holds without a break."""
        first = len(self.values)
        while first and holds(self.values[first - 1]):
            first -= 1
        return self._stretch(first, len(self.values))

    def tail(self, points: int) -> list[float]:
        return self.values[-points:].tolist()

    def median(self, points: int) -> float:
        """Of the latest points."""
        return statistics.median(self.values[-points:]) if self.values else math.nan

    def smoothed(self, points: int) -> np.ndarray:
        """The mean of each run of so many points, for a level that was held and not only touched."""
        return np.convolve(self.values, np.full(min(points, len(self)), 1 / min(points, len(self))), "valid")

    def part(self, after: float = -math.inf, until: float = math.inf) -> "Series":
        first, end = bisect_right(self.steps, after), bisect_right(self.steps, until)
        part = Series()
        part.steps, part.weights, part.values = self.steps[first:end], self.weights[first:end], self.values[first:end]
        part.start, part.count, part.weight = self._step_before(first), len(part.values), sum(part.weights)
        part.lowest, part.highest = min(part.values, default=math.inf), max(part.values, default=-math.inf)
        return part

    def batches(self, most: int, points: int | None = None) -> tuple[np.ndarray, np.ndarray, float]:
        """The latest `points` points, or all, as at most `most` means of equal weight, with a wild point tamed.

        Returns the steps that bound the batches, their means, and the weight of each.
        """
        first = max(len(self.values) - points, 0) if points else 0
        values, weights = _tamed(np.frombuffer(self.values[first:])), np.frombuffer(self.weights[first:])
        steps = np.frombuffer(array("d", [self._step_before(first)]) + self.steps[first:])
        if len(values) <= most:
            return steps, values, sum(self.weights[first:]) / len(values)
        totals = np.zeros((2, len(steps)))
        np.cumsum([weights, weights * (values - values[-1])], axis=1, out=totals[:, 1:])
        each = totals[0, -1] / most
        edges = np.arange(most + 1) * each
        sums = np.interp(edges, totals[0], totals[1])
        return np.interp(edges, totals[0], steps).round(), values[-1] + (sums[1:] - sums[:-1]) / each, float(each)

    def state_dict(self) -> np.ndarray:
        """The first two rows hold the totals, and each further one a point."""
        totals = [[self.start, self.count, self.weight], [self.lowest, self.highest, 0]]
        return np.vstack([totals, np.column_stack([self.steps, self.weights, self.values])])

    @classmethod
    def from_state(cls, state: np.ndarray) -> "Series":
        series, table = cls(), np.asarray(state, float)
        (start, count, series.weight), (series.lowest, series.highest, _) = table[:2].tolist()
        series.start, series.count = int(start), int(count)
        series.steps, series.weights, series.values = (array("d", column) for column in table[2:].T)
        return series

    def _step_before(self, index: int) -> int:
        return int(self.steps[index - 1]) if index else self.start

    def _stretch(self, first: int, end: int) -> Stretch:
        if not 0 <= first < end:
            return Stretch()
        weights, before = self.weights[first:end], self._step_before(first)
        weight = sum(weights)
        mean = sum(map(mul, weights, self.values[first:end])) / weight
        return Stretch(mean, weight, before + 1, int(self.steps[end - 1]) - before, end - first)

    def _merge_older_points(self) -> None:
        steps, weights, values = (np.array(column[:-_RECENT]) for column in (self.steps, self.weights, self.values))
        ages = np.log(self.weight - weights.cumsum())
        bins = np.floor((ages[0] - ages) / (ages[0] - ages[-1]) * (_OLDER - 1))
        firsts = np.flatnonzero(np.diff(bins, prepend=-1))
        merged = np.add.reduceat(weights, firsts)
        # Relative to each first value, so that a constant stays exactly that.
        offsets = values - np.repeat(values[firsts], np.diff(firsts, append=len(values)))
        means = values[firsts] + np.add.reduceat(weights * offsets, firsts) / merged
        self.steps[:-_RECENT] = array("d", np.maximum.reduceat(steps, firsts).tobytes())
        self.weights[:-_RECENT], self.values[:-_RECENT] = array("d", merged.tobytes()), array("d", means.tobytes())


def _tamed(values: np.ndarray) -> np.ndarray:
    """One wild value would pass for noise, and hide every change."""
    ordered = np.sort(values)
    if len(values) < 5 or (room := 3 * (ordered[-2] - ordered[1])) == 0:
        return values
    low, high = ordered[1] - room, ordered[-2] + room
    return values if low <= ordered[0] and ordered[-1] <= high else values.clip(low, high)
