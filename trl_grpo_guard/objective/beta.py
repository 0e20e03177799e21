"""Steers the KL coefficient."""

import math

from ..core.settings import RunSettings

BETA_FACTOR = 1.5


def next_beta(beta: float, kl: float | None, settings: RunSettings) -> float:
    """Raise β when the KL is over 1.5 × the target, and lower it when under half, as in PPO's adaptive penalty."""
    if kl is None or not math.isfinite(kl):
        return beta
    if kl > 1.5 * settings.kl_target:
        beta *= BETA_FACTOR
    elif kl < 0.5 * settings.kl_target:
        beta /= BETA_FACTOR
    return min(max(beta, settings.beta_min), settings.beta_max)
