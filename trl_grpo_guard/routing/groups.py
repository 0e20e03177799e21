"""Routes a group by its own rewards. Shapes: G groups, N rollouts, F reward functions; NaN means unscored."""

from collections.abc import Sequence

import numpy as np

from ..monitor.errors import InputError
from ..monitor.rollouts import is_correct, moments
from ..settings import RunSettings, did_you_mean


def success_column(settings: RunSettings, reward_names: Sequence[str]) -> int | None:
    """The index of the reward function that decides success, or `None` for the weighted sum."""
    name, choices = settings.success_reward, [*reward_names, "total"]
    if name is None and settings.group_routing and len(reward_names) > 1:
        raise InputError(
            f"With several reward functions, routing needs success_reward: one of {', '.join(choices)}. Otherwise "
            "a well-formatted wrong answer could pass as correct."
        )
    if name is not None and name not in choices:
        raise InputError(f"success_reward={name!r} is none of {', '.join(choices)}.{did_you_mean(name, choices)}")
    if reward_names.count(name or "") > 1:
        raise InputError(f"success_reward={name!r} names several reward functions. Give them distinct names.")
    return reward_names.index(name) if name in reward_names else None


def weighted_total(rewards: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """(G, N, F) → (G, N). A rollout that no function scored is NaN."""
    total = np.nansum(rewards * np.asarray(weights), axis=-1)
    return np.where(np.isnan(rewards).all(axis=-1), np.nan, total)


def route_groups(total: np.ndarray, score: np.ndarray, steps_vary: np.ndarray, settings: RunSettings) -> np.ndarray:
    """The route of each group, but for `blocked`, which takes the task's history."""
    count, _, std = moments(total)
    wins, scored = is_correct(score, settings).sum(axis=1), np.isfinite(score).sum(axis=1)
    varies = (std >= settings.min_group_std) & (std > 0)
    routes = np.select(
        [count < 2, varies | steps_vary, (wins == scored) & (scored > 0)], ["unscored", "train", "mastered"], "unsolved"
    )
    return routes.astype(object)
