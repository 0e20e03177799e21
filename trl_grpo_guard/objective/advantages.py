"""Advantages from rewards, for batches that TRL did not see whole. Shapes: G groups, N rollouts, F functions."""

from collections.abc import Sequence

import numpy as np

from ..monitor.rollouts import moments

STD_EPSILON = 1e-4  # as in TRL


def outcome_advantages(
    rewards: np.ndarray, weights: Sequence[float], penalty: np.ndarray | float, scale: str, aggregation: str
) -> np.ndarray:
    """A = (r − the group's mean) / std (DeepSeekMath, arXiv 2402.03300, section 4.1.2), in each of TRL's modes.

    Args:
        rewards: (G, N, F). NaN is unscored; a rollout with no score at all gets 0.
        penalty: (G, N), subtracted from the summed reward.
        scale: TRL's `scale_rewards`.
        aggregation: TRL's `multi_objective_aggregation`.
    """
    unscored = np.isnan(rewards).all(axis=-1)
    if aggregation == "normalize_then_sum":
        _, mean, std = moments(rewards)
        rewards, scale = (rewards - mean[:, None]) / (std[:, None] + STD_EPSILON), "batch"
    total = np.where(unscored, np.nan, np.nansum(rewards * np.asarray(weights), axis=-1) - penalty)
    _, mean, std = moments(total)
    advantages = total - mean[:, None]
    if scale == "batch":
        std = moments(total.reshape(1, -1))[2]
    if scale != "none":
        advantages = advantages / (std[:, None] + STD_EPSILON)
    return np.nan_to_num(advantages, nan=0.0)
