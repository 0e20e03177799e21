"""Statistics of scores in which NaN means unscored."""

import math
from typing import Any

import numpy as np

from .rollouts import Rollouts
from .settings import RunSettings


def moments(values: np.ndarray, axis: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and std (with Bessel's correction, as in TRL) of the finite values. Undefined ones are NaN."""
    scored = np.isfinite(values)
    count = scored.sum(axis=axis, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(scored, values, 0.0).sum(axis=axis, keepdims=True) / count
        variance = (np.where(scored, values - mean, 0.0) ** 2).sum(axis=axis, keepdims=True) / (count - 1)
    std = np.where(count > 1, np.sqrt(np.abs(variance)), np.nan)
    return count.squeeze(axis), mean.squeeze(axis), std.squeeze(axis)


def finite(values: np.ndarray) -> list[float]:
    """For the few numbers of one step, plain lists are quicker than numpy."""
    return values[np.isfinite(values)].tolist()


def mean_and_std(values: list[float]) -> tuple[float, float]:
    """The std of equal values is exactly 0."""
    mean = math.fsum(values) / len(values)
    return mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values)) if min(values) < max(values) else 0.0


def finite_mean(values: np.ndarray) -> float | None:
    scored = values[np.isfinite(values)]
    return float(scored.mean()) if scored.size else None


def live_groups(rollouts: Rollouts) -> np.ndarray:
    """Those with something to learn from. No scale is assumed, so only a tie counts as dead."""
    highest, lowest = np.fmax.reduce(rollouts.total, axis=1), np.fmin.reduce(rollouts.total, axis=1)
    return (highest - lowest > 2e-6 * np.abs(highest)) | rollouts.steps_vary


def is_correct(score: Any, settings: RunSettings) -> Any:
    # Rewards pass through float32, where 0.9 comes out just under the threshold 0.9.
    return score >= settings.success_threshold - 1e-6 * abs(settings.success_threshold)


def successes(score: np.ndarray, settings: RunSettings) -> np.ndarray:
    """1 for a correct rollout, 0 for a wrong one and NaN for an unscored one."""
    return np.where(np.isfinite(score), is_correct(score, settings), np.nan)
