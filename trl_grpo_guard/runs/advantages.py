"""What stored advantages imply about the groups and the reward weights, neither of which TRL stores.

Shapes: R rows, F reward functions.
"""

from collections import Counter

import numpy as np

_ROUNDING = 1e-3
_NO_MISFIT = 1e-6
_GROUPS_FOR_PROOF = 4


def find_groups(new_prompt: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    """Number each row's group, given the rows (R,) at which the step or the prompt changes.

    Neighbouring groups may share a prompt. They are told apart by their advantages, which sum to 0 in each.
    """
    stretches = np.split(advantages, np.flatnonzero(new_prompt)[1:])
    size = _group_size(stretches)
    sizes = []
    for stretch in stretches:
        sizes += [size] * (len(stretch) // size) if len(stretch) > size and _splits(stretch, size) else [len(stretch)]
    return np.repeat(np.arange(len(sizes)), sizes)


def _group_size(stretches: list[np.ndarray]) -> int:
    lengths = Counter(map(len, stretches))
    usual = max(lengths, key=lambda length: length * lengths[length])
    telling = [stretch for stretch in stretches if len(stretch) == usual and stretch.any()]
    for size in (size for size in range(2, usual) if usual % size == 0):
        # The halves of one or two groups may sum to 0 by chance.
        is_plausible = size in lengths or len(telling) * usual // size >= _GROUPS_FOR_PROOF
        if is_plausible and all(_splits(stretch, size) for stretch in telling):
            return size
    return usual


def _splits(advantages: np.ndarray, size: int) -> bool:
    if len(advantages) % size:
        return False
    groups = advantages.reshape(-1, size)
    return bool((np.abs(groups.sum(1)) <= _ROUNDING * np.abs(groups).sum(1)).all())


def total_reward(rewards: np.ndarray, advantages: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The weighted sum (R,) of `rewards` (R, F). As in TRL, it is NaN only where no function gave a score."""
    scored = ~np.isnan(rewards).all(1)
    filled = np.where(np.isnan(rewards), 0.0, rewards)
    weights = _implied_weights(filled[scored], advantages[scored], groups[scored])
    return np.where(scored, (filled * weights).sum(1), np.nan)


def _implied_weights(rewards: np.ndarray, advantages: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The weights (F,) that make each group's centred reward a multiple of its advantages, or else ones.

    Advantages are scaled, so only the ratios can be known: the largest weight is taken to be 1.
    """

    def group_sum(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values)[groups]

    weights = np.ones(rewards.shape[1])
    if len(weights) < 2 or not len(rewards):
        return weights
    # An evaluation can overwrite the first rows of a group, and the rest then no longer sum to 0.
    is_whole = np.abs(group_sum(advantages)) < _ROUNDING * group_sum(np.abs(advantages))
    centred = rewards - np.column_stack([group_sum(column) for column in rewards.T]) / np.bincount(groups)[groups, None]
    slopes = np.column_stack([group_sum(column * advantages) / group_sum(advantages**2) for column in centred.T])
    misfit = centred - slopes * advantages[:, None]
    usable = is_whole & np.isfinite(group_sum((centred**2 + misfit**2).sum(1)))
    spread = np.linalg.norm(centred[usable], axis=0)
    varies = spread > _NO_MISFIT
    scaled = misfit[usable][:, varies] / spread[varies]
    errors, directions = np.linalg.eigh(scaled.T @ scaled)
    if (errors < _NO_MISFIT).sum() == 1:
        found = directions[:, 0] / spread[varies]
        found *= np.sign(advantages[usable] @ centred[usable][:, varies] @ found) or 1
        weights[varies] = np.round(found / np.abs(found).max(), 5)
    return weights
