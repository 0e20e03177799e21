"""Does a curve have one of some shapes, or is it level, with noise that has a memory?

The model is y = μ + δ·shape + e, where e is AR(1) noise with unknown variance and autocorrelation ρ. Flat priors on μ
and log σ make the answer independent of the offset and scale of y. With Zellner's g-prior on δ, the marginal
likelihood has a closed form (Liang et al., 2008), which is worked out for a few values of ρ at once.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import xlogy

_RHOS = np.array([0.0, 0.3, 0.55, 0.75, 0.9])
_USUAL = np.array([0.5, 0.25, 0.15, 0.07, 0.03])[:, None]  # the prior of each ρ, around a curve that has a shape
_EFFECTS = np.array([10.0, 300.0])[:, None, None]  # g: the prior variance of δ, as a multiple of its sampling variance
_DOUBT = 3.0  # the log odds against more autocorrelation than ρ = 0.9 from step to step leaves in a mean of several
_ORDER_PENALTY = 3.0  # for having chosen the level and the start
_NOISE_POINTS = 8  # what a known noise counts for


@dataclass(frozen=True)
class Fit:
    """One value for each shape."""

    evidence: np.ndarray  # the log Bayes factor against the level curve that fits best, at any ρ
    size: np.ndarray  # δ
    error: np.ndarray  # its standard error, with the doubt about ρ in it


class Regression:
    """Args:
    shapes: (shapes, points). All that depends on them alone is worked out once.
    """

    def __init__(self, shapes: np.ndarray) -> None:
        self.shapes, points = shapes, shapes.shape[1]
        whiten = np.eye(points) - _RHOS[:, None, None] * np.eye(points, k=-1)
        whiten[:, 0, 0] = np.sqrt(1 - _RHOS**2)
        level = whiten.sum(axis=2, keepdims=True)
        length = (level**2).sum(axis=1, keepdims=True)
        self._residuals = whiten - level @ (level.transpose(0, 2, 1) @ whiten) / length
        self._volume = np.log((1 - _RHOS[:, None] ** 2) / length[:, 0]) / 2
        whitened = shapes @ self._residuals.transpose(0, 2, 1)
        self._norms = np.linalg.norm(whitened, axis=2)
        self._directions = whitened / self._norms[..., None]

    def fit(self, values: np.ndarray, steps: float, noise: float = 0.0) -> Fit:
        """`values` are means over `steps` steps each, and not all equal. `noise` is their std, where that is known."""
        unit = values.max() - values.min()
        residuals = self._residuals @ ((values - values[-1]) / unit)
        freedom = len(values) - 1 + _NOISE_POINTS * (noise > 0)
        squares = (residuals**2).sum(axis=1, keepdims=True) + _NOISE_POINTS * (noise / unit) ** 2
        explained = (self._directions @ residuals[..., None])[..., 0]
        level = self._volume + _log_prior(round(steps)) - freedom / 2 * np.log(squares)
        left = 1 - explained**2 / squares * (_EFFECTS / (1 + _EFFECTS))
        odds = (np.exp(level - level.max() - freedom / 2 * np.log(left)) / np.sqrt(1 + _EFFECTS)).sum(axis=0) * _USUAL
        total = odds.sum(axis=0)
        sizes = explained / self._norms
        size = (odds * sizes).sum(axis=0) / total
        variances = np.abs(squares - explained**2) / max(freedom - 3, 0.3) / self._norms**2
        error = np.sqrt((odds * (variances + (sizes - size) ** 2)).sum(axis=0) / total)
        return Fit(np.log(total / len(_EFFECTS)), size * unit, error * unit)


@lru_cache(128)
def _log_prior(steps: int) -> np.ndarray:
    """Of each ρ. `most` is the lag-1 autocorrelation of means over so many steps of the most persistent AR(1)."""
    rho, steps = _RHOS[-1], max(steps, 1)
    kept = 1 - rho**steps
    most = rho * kept**2 / (steps * (1 - rho**2) - 2 * rho * kept)
    return -max(_DOUBT, _DOUBT / 2 * np.log(steps)) * np.clip((_RHOS[:, None] - most) / 0.2, 0, 1)


def start_of_excess(excess: np.ndarray) -> int:
    """The place from which the values, to the end, add up to the most: Page's estimate of a change point."""
    return len(excess) - 1 - int(excess[::-1].cumsum().argmax())


def order_evidence(is_beyond: np.ndarray, weights: np.ndarray, start: int) -> float:
    """A cap on the evidence for a change at `start`, from which side of a level the values lie on.

    A mean of few samples is far from normal: one group's reward is often 0 or 1, and stays so for some steps. This is
    the log likelihood ratio of a sign test, and no more than the lengths of earlier excursions allow.
    """
    weights = np.sqrt(weights)  # The samples behind a mean need not all lie on its side.

    def likelihood(part: slice) -> float:
        beyond, count = weights[part] @ is_beyond[part], weights[part].sum()
        return float(xlogy(beyond, beyond / count) + xlogy(count - beyond, max(1 - beyond / count, 0))) if count else 0

    evidence = likelihood(slice(start)) + likelihood(slice(start, None)) - likelihood(slice(None))
    earlier = is_beyond[is_beyond.argmin() : start]  # Where the series began is no excursion.
    if points := earlier.sum():
        stays = ((earlier[1:] & earlier[:-1]).sum() + 0.5) / (points + 1)
        evidence = min(evidence, np.log(start) - np.log(stays) * (weights[start:] @ is_beyond[start:]))
    return float(evidence) - _ORDER_PENALTY
