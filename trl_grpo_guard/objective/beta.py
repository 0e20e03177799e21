"""Steers the KL coefficient."""

import math
from dataclasses import replace

from ..monitor.history import History
from ..settings import RunSettings

BETA_FACTOR = 1.5
_EARNED, _EARNED_STEPS = "earned kl", 20


def kl_target(history: History) -> float:
    settings = history.facts.settings
    return max(settings.kl_target, 0.0 if settings.kl_target_is_meant else history.notes.get(_EARNED, 0.0))


def steer(history: History, beta: float, kl: float | None, is_in_doubt: bool) -> float:
    """The next β.

    Learning costs KL, and how much depends on the task. So a target that the user did not give follows the recent KL,
    and stands still while the run `is_in_doubt`. β then pulls back to where the run was last well, and no further.
    """
    settings = history.facts.settings
    follows = not (settings.kl_target_is_meant or is_in_doubt)
    if follows and history["kl"].count:
        history.notes[_EARNED] = history["kl"].median(_EARNED_STEPS)
    return next_beta(beta, kl, replace(settings, kl_target=kl_target(history)), follows)


def next_beta(beta: float, kl: float | None, settings: RunSettings, target_follows: bool = False) -> float:
    """Raise β when the KL is over 1.5 × the target, and lower it when under half, as in PPO's adaptive penalty."""
    if kl is None or not math.isfinite(kl):
        return beta
    target = settings.kl_target
    if kl > 1.5 * target:
        beta *= BETA_FACTOR
    elif kl < 0.5 * target or target_follows:  # The KL never falls far under a target that follows it.
        beta /= BETA_FACTOR
    return min(max(beta, settings.beta_min), settings.beta_max)
