"""A score over a whole run, in bounded memory, with its own noise.

The noise is read from the differences between neighbouring points, which a trend hardly changes. So nothing need be
known of the batch size, of how often the trainer logs, or of the reward's scale.
"""

from itertools import pairwise
from typing import Any

import numpy as np

# A row holds sums from the start of the run, so any stretch is a difference of two rows, and any row can be dropped.
_STEP, _POINTS, _SUM, _JITTER, _GUESS, _SPREAD = range(6)
_MOST_ROWS, _RECENT_ROWS, _OLD_ROWS = 160, 48, 64
_GUESS_WEIGHT = 3  # in points
_RUN_NOISE_WEIGHT = 8
_OUTLIER = 4  # scales away from both neighbours


class Curve:
    """Places are indices of rows: a stretch (`start`, `end`) holds the points after row `start`, up to row `end`.

    Args:
        knows_noise: Whether the variance given with each point is exact, and not a guess.
    """

    def __init__(self, knows_noise: bool = False) -> None:
        self._rows = np.zeros((_MOST_ROWS + 1, 6))
        self.knows_noise = knows_noise
        self._latest: list[float] = []  # the last two points
        self._scale_before = 0.0  # the latest point
        self.end = 0
        self.groups_per_point = 1.0  # at the least

    @property
    def points(self) -> int:
        return int(self._rows[self.end, _POINTS])

    @property
    def latest(self) -> float:
        return self._latest[-1]

    @property
    def steps(self) -> np.ndarray:
        """The step at which each row ends."""
        return self._rows[: self.end + 1, _STEP]

    @property
    def counts(self) -> np.ndarray:
        return self._rows[: self.end + 1, _POINTS]

    @property
    def sums(self) -> np.ndarray:
        return self._rows[: self.end + 1, _SUM]

    def add(self, step: int, steps: int, value: float, variance: float, spread: float, scale: float) -> None:
        """Add the mean over `steps` steps. `spread` is the std of single rollouts, and `scale` the score's range."""
        if not self.end:
            self._rows[0, _STEP] = step - steps
        self._tame_outlier(value)
        self._scale_before = scale
        jitter = (value - self._latest[-1]) ** 2 / 2 if self._latest else 0.0
        if self.end == _MOST_ROWS:
            self._thin()
        row = self._rows[self.end + 1]
        np.add(self._rows[self.end], (0, 1, value, jitter, variance, spread), out=row)
        row[_STEP] = step
        self.end += 1
        self._latest = [*self._latest[-1:], value]

    def place_of(self, step: float) -> int:
        """The last row that ends at or before `step`."""
        return max(int(self.steps.searchsorted(step, side="right")) - 1, 0)

    def mean(self, start: Any, end: Any) -> Any:
        rows = self._rows
        return (rows[end, _SUM] - rows[start, _SUM]) / (rows[end, _POINTS] - rows[start, _POINTS])

    def size(self, start: Any, end: Any) -> Any:
        return self._rows[end, _POINTS] - self._rows[start, _POINTS]

    @property
    def noise(self) -> float:
        """The variance of one point, over the whole run."""
        _, points, _, jitter, guess, _ = self._rows[self.end].tolist()
        return (
            guess / points
            if self.knows_noise
            else (jitter + _GUESS_WEIGHT * guess / points) / (points - 1 + _GUESS_WEIGHT)
        )

    def guess_in(self, start: Any, end: Any) -> Any:
        return (self._rows[end, _GUESS] - self._rows[start, _GUESS]) / self.size(start, end)

    def noise_in(self, start: Any, end: Any) -> Any:
        """The variance of one point in a stretch. The jump into the stretch is no part of it."""
        if self.knows_noise:
            return self.guess_in(start, end)
        jitter = self._rows[end, _JITTER] - self._rows[start + 1, _JITTER]
        return (jitter + _RUN_NOISE_WEIGHT * self.noise) / (self.size(start + 1, end) + _RUN_NOISE_WEIGHT)

    def scale(self) -> float:
        """What a change is measured against: the range that the score has shown, rare outliers aside."""
        edges = np.linspace(0, self.end, min(max(self.end // 5, 1), 8) + 1).astype(int)
        spreads = (np.diff(self._rows[: self.end + 1, _SPREAD]) / np.diff(self.counts)).tolist()
        typical = max(sorted(spreads[a:b])[(b - a - 1) // 2] for a, b in pairwise(edges))
        return max(2 * typical, 2 * self.noise**0.5, float(np.ptp(self.mean(edges[:-1], edges[1:]))))

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": self._rows[: self.end + 1].tolist(),
            "latest": self._latest,
            "groups": self.groups_per_point,
            "scale": self._scale_before,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.end, self._latest = len(state["rows"]) - 1, state["latest"]
        self.groups_per_point, self._scale_before = state["groups"], state["scale"]
        self._rows[: self.end + 1] = state["rows"]

    def _tame_outlier(self, following: float) -> None:
        """One wild point would pass for noise for the rest of the run, and hide every change."""
        if len(self._latest) < 2 or not (scale := self._scale_before):
            return
        before, point = self._latest
        low, high = min(before, following), max(before, following)
        if not low - _OUTLIER * scale <= point <= high + _OUTLIER * scale:
            self._latest[1] = point = min(max(point, low), high)
            changes = 0, 1, point, (point - before) ** 2 / 2, self._rows[self.end - 1, _GUESS] / (self.points - 1), 0
            self._rows[self.end, 1:] = (self._rows[self.end - 1] + changes)[1:]

    def _thin(self) -> None:
        old = self.end - _RECENT_ROWS
        buckets = self.counts[: old + 1] * _OLD_ROWS // self.counts[old]
        kept = np.r_[0, np.flatnonzero(np.diff(buckets)) + 1, np.arange(old + 1, self.end + 1)]
        self.end = len(kept) - 1
        self._rows[: self.end + 1] = self._rows[kept]
