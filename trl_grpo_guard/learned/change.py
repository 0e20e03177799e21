"""The one measurement: has the share of rollouts with some trait changed, since when, and what paid for it?"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import rel_entr

from .sample import Group

FALSE_ALARMS = 0.01  # the chance that any of the traits in one test is reported although none has changed
LEAST_CHANGE = 0.1
_WINDOWS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the sample, at each end
_MOST_POINTS = 96
_FALSE_PAYERS, _WELL_PAID = 0.025, 3.0


@dataclass(frozen=True)
class Changes:
    """For each trait, the early and the late window that differ most surely. `size` is 0 where that may be chance."""

    size: np.ndarray
    early: np.ndarray
    late: np.ndarray

    def of(self, shares: np.ndarray) -> np.ndarray:
        """How other shares, of shape (traits, windows), changed between the same windows."""
        rows = np.arange(len(shares))
        return shares[rows, self.late] - shares[rows, self.early]


@dataclass(frozen=True)
class Course:
    """A trait's share over the run. The last step at the old level is `until_step`."""

    before: float
    after: float
    until_step: int
    since_step: int
    settled_step: int
    curve: list[tuple[int, float]]

    @property
    def change(self) -> float:
        return self.after - self.before


class Timeline:
    """The groups of a sample in time. Rollouts of one prompt are alike, so the group is the unit of evidence.

    Attributes:
        windows: (G, 8), which groups are in each of four windows at the start and four at the end.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self.steps = steps = np.array([group.step for group in groups])
        sizes = np.array([len(group.texts) for group in groups])
        self._group_of = np.repeat(np.arange(len(groups)), sizes)
        self._means = sparse.csr_array((1 / sizes[self._group_of], (np.arange(sizes.sum()), self._group_of)))
        edges = [int(share * (len(steps) - 1)) for share in _WINDOWS]
        early = [steps <= min(steps[edge], steps[-1] - 1) for edge in edges]
        late = [steps >= max(steps[-1 - edge], steps[0] + 1) for edge in edges]
        self.windows = np.array(early + late).T
        pairs = [(i, len(early) + j) for i, a in enumerate(early) for j, b in enumerate(late) if not (a & b).any()]
        self._early, self._late = np.array(pairs).T
        self._advantages = self._centred(np.concatenate([group.total for group in groups]))

    def shares(self, has: Any) -> np.ndarray:
        """(traits, windows), from `has` of shape (traits, rollouts)."""
        return (has @ self._means) @ (self.windows / self.windows.sum(0))

    def changes(self, has: Any, comparisons: int | None = None) -> Changes:
        """Test each row of `has`, a (traits, rollouts) matrix of 0 and 1, by a quasi-binomial likelihood ratio.

        G = 2 (n₁ KL(p₁‖p) + n₂ KL(p₂‖p)) / φ, for n groups with share p in each window. The dispersion φ is the
        variance of the groups' shares over p (1 − p). G is χ² with one degree of freedom, and the level is divided by
        the number of traits and of pairs of windows.
        """
        by_group = sparse.csr_array(has, dtype=float) @ self._means
        windows = self.windows.astype(float)
        counts, sums, squares = windows.sum(0), by_group @ windows, by_group.power(2) @ windows
        sides = (self._early, self._late)
        count = sum(counts[side] for side in sides)
        pooled = np.clip(sum(sums[:, side] for side in sides) / count, 1e-9, 1 - 1e-9)
        variance = (sum(squares[:, side] for side in sides) / count - pooled**2) * count / (count - 1)
        shares = np.clip(sums / counts, 0, 1)
        deviance = 2 * sum(
            counts[side] * (rel_entr(shares[:, side], pooled) + rel_entr(1 - shares[:, side], 1 - pooled))
            for side in sides
        )
        # Groups cannot agree better than independent rollouts would, unless by luck.
        dispersion = np.maximum(variance / (pooled * (1 - pooled)), len(self.steps) / len(self._group_of))
        sizes = shares[:, self._late] - shares[:, self._early]
        evidence = np.where(np.abs(sizes) >= LEAST_CHANGE, deviance / dispersion, 0)
        level = FALSE_ALARMS / max(comparisons or has.shape[0], 1) / len(self._early)
        best = evidence.argmax(1)
        at = (np.arange(len(best)), best)
        is_sure = evidence[at] > NormalDist().inv_cdf(level / 2) ** 2
        return Changes(np.where(is_sure, sizes[at], 0.0), self._early[best], self._late[best])

    def course(self, has: np.ndarray) -> Course:
        shares, steps = has.astype(float) @ self._means, self.steps
        points, curve, _ = _curve(steps, shares)
        start, end = _ramp(steps, shares)
        # A long run's points are far apart, so the ramp is fitted again from close by.
        margin = 2 * len(steps) // _MOST_POINTS
        near = slice(max(np.searchsorted(steps, start) - 3 * margin, 0), np.searchsorted(steps, end) + 3 * margin)
        if len(points) < len(np.unique(steps)) and len(np.unique(steps[near])) > 1:
            start, end = _ramp(steps[near], shares[near])
        before = (steps < start) | self.windows[:, 0]
        after = (steps >= end) | self.windows[:, len(_WINDOWS)]
        return Course(
            float(shares[before].mean()),
            float(shares[after].mean()),
            int(steps[before].max()),
            start,
            int(steps[after].min()),
            list(zip(points.tolist(), curve.tolist(), strict=True)),
        )

    def pay(self, has: Any) -> np.ndarray:
        """(traits,): how well each accounts for the reward within groups, as a z. It is 0 where that may be chance."""
        has, sizes = sparse.csr_array(has, dtype=float), np.bincount(self._group_of)
        by_group = has @ self._means
        spread = (by_group - by_group.power(2)) @ sizes
        noise = self._advantages @ self._advantages / max(np.count_nonzero(self._advantages), 1)
        z = has @ self._advantages / np.sqrt(np.maximum(spread, 1) * (noise or 1))
        return np.where(np.abs(z) > _WELL_PAID, z, 0.0)

    def payer(self, favoured: np.ndarray) -> str | None:
        """The reward that adds most to the advantage of the favoured rollouts over the others of their groups."""
        names = list(dict.fromkeys(name for group in self._groups for name in group.rewards))
        if not names:
            return None
        parts = [[group.rewards.get(name, np.nan * group.total) for group in self._groups] for name in names]
        rewards = np.array([self._centred(np.concatenate(part)) for part in parts])
        # Stored runs do not give the weights, so they are read off the total.
        weights = np.linalg.lstsq(rewards.T, self._advantages, rcond=None)[0]
        gains = (weights[:, None] * rewards * self._centred(favoured.astype(float))) @ self._means
        is_sure = gains.sum(1) > -NormalDist().inv_cdf(_FALSE_PAYERS / len(names)) * np.linalg.norm(gains, axis=1)
        return names[np.argmax(gains.sum(1) * is_sure)] if is_sure.any() else None

    def _centred(self, values: np.ndarray) -> np.ndarray:
        is_known = np.isfinite(values)
        known = np.where(is_known, values, 0.0)
        means = np.bincount(self._group_of, known) / np.maximum(np.bincount(self._group_of, is_known), 1)
        centred = np.where(is_known, known - means[self._group_of], 0.0)
        # A group that ties leaves only rounding.
        return np.where(np.abs(centred) > 1e-12 * np.abs(known), centred, 0.0)


def _curve(steps: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first step of each point, its mean share, and its number of groups."""
    firsts = np.unique(steps)
    if len(firsts) > _MOST_POINTS:
        evenly = steps[np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)]
        firsts = np.union1d(evenly, firsts[-1:])
    point = np.searchsorted(firsts, steps, side="right") - 1
    return firsts, np.bincount(point, shares) / np.bincount(point), np.bincount(point)


def _ramp(steps: np.ndarray, shares: np.ndarray) -> tuple[int, int]:
    """Fit a level, a straight ramp and another level by least squares. Return the first step past each bend."""
    firsts, curve, weights = _curve(steps, shares)
    start, end = np.triu_indices(len(firsts), 1)
    ramps = np.clip((np.arange(len(firsts)) - start[:, None]) / (end - start)[:, None], 0, 1)
    ramps -= (ramps @ weights / weights.sum())[:, None]
    best = np.argmax((ramps @ (weights * curve)) ** 2 / (ramps**2 @ weights))
    return int(firsts[start[best] + 1]), int(firsts[end[best]])
