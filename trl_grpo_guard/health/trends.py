"""How per-rollout values have moved since the start of a run, with their sampling error."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.records import StepRecord
from ..core.scores import moments

_WINDOW_GROUPS = 48
_WINDOW_STEPS = 3
_STRATA = {"mastered": ("mastered",), "unsolved": ("unsolved", "blocked")}


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.mean - other.mean, math.hypot(self.error, other.error))

    def __truediv__(self, scale: float) -> "Estimate":
        return Estimate(self.mean / scale, self.error / abs(scale))

    def exceeds(self, size: float, errors: float) -> bool:
        """Whether it is above `size`, and that many standard errors above 0."""
        return self.mean > max(size, errors * self.error)


@dataclass
class Trend:
    """One value over the rows of the training set, at the start and lately.

    Routing draws a biased sample: it passes over mastered and unsolved rows, and adds stages and reviews. So only
    fresh groups count, and each row passed over stands in with the recent value of groups like it.
    """

    first: list[list[float]] = field(default_factory=list)  # for each step: rows, their sum, groups, sum, squares
    latest: list[list[float]] = field(default_factory=list)
    typical: dict[str, float] = field(default_factory=dict)
    bounds: list[float] = field(default_factory=list)

    def observe(self, values: np.ndarray, record: StepRecord) -> None:
        """`values` is (groups, rollouts)."""
        rollouts = record.rollouts
        assert rollouts is not None
        means = moments(values)[1]
        real = ~np.isin(rollouts.kinds, ("stage", "predicted")) & np.isfinite(means)
        if not real.any():
            return
        seen = [*self.bounds, float(np.nanmin(values[real])), float(np.nanmax(values[real]))]
        self.bounds = [min(seen), max(seen)]
        rows, total = _over_the_dataset(means, record, self.typical)
        if not rows:
            return
        entry = [rows, total, float(real.sum()), float(means[real].sum()), float((means[real] ** 2).sum())]
        if not _is_full(self.first):
            self.first.append(entry)
        self.latest.append(entry)
        while _is_full(self.latest[1:]):
            del self.latest[0]

    @property
    def scale(self) -> float:
        """The range of the value, so that limits hold for rewards of any size."""
        return (self.bounds[1] - self.bounds[0] if self.bounds else 0.0) or 1.0

    @property
    def start(self) -> Estimate:
        return self._estimate(self.first)

    @property
    def now(self) -> Estimate:
        return self._estimate(self.latest)

    @property
    def change(self) -> Estimate:
        """Since the start, as a share of the range."""
        return (self.now - self.start) / self.scale

    def _estimate(self, window: list[list[float]]) -> Estimate:
        if not window:
            return Estimate(0.0, math.inf)
        rows, total, groups, group_sum, squares = np.sum(window, axis=0).tolist()
        # A few equal groups do not prove that there is no spread, so the spread starts from a third of the range.
        variance = (max(squares - group_sum**2 / groups, 0.0) + (self.scale / 3) ** 2) / groups
        return Estimate(total / rows, math.sqrt(variance / groups))


def dataset_mean(values: np.ndarray, record: StepRecord, typical: dict[str, float]) -> float | None:
    """What the step's mean would be over rows taken as they come. `typical` is its memory, and is updated."""
    rows, total = _over_the_dataset(moments(values)[1], record, typical)
    return total / rows if rows else None


def _over_the_dataset(means: np.ndarray, record: StepRecord, typical: dict[str, float]) -> tuple[float, float]:
    rollouts = record.rollouts
    assert rollouts is not None
    real = (rollouts.kinds != "stage") & np.isfinite(means)
    fresh = means[real & (rollouts.kinds == "fresh")]
    rows, total = float(len(fresh)), float(fresh.sum())
    for stratum, routes in _STRATA.items() if record.run.settings.group_routing else ():
        alike = np.isin(rollouts.routes, routes) & (rollouts.kinds != "review")
        alike |= (rollouts.kinds == "review") & (stratum == "mastered")
        for value in means[real & alike].tolist():
            typical[stratum] = 0.8 * typical.get(stratum, value) + 0.2 * value
        if stratum in typical:
            rows += record.passed_over.get(stratum, 0)
            total += record.passed_over.get(stratum, 0) * typical[stratum]
    return rows, total


def _is_full(window: list[list[float]]) -> bool:
    groups = sum(entry[2] for entry in window)
    return (groups >= _WINDOW_GROUPS and len(window) >= _WINDOW_STEPS) or len(window) >= 8


def trends_from(state: dict[str, Any]) -> dict[str, Trend]:
    return {name: Trend(**trend) for name, trend in state.items()}
