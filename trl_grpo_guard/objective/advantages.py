"""Advantages from the rewards of whole completions, and from those of their steps (DeepSeekMath, section 4.1.3).

TRL works out the first kind itself, unless routing has built the batch. Shapes: G groups, N rollouts, F functions.
"""

import math
import numbers
import statistics
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ..monitor.errors import InputError
from ..monitor.rollouts import moments
from ..monitor.text import quoted

STD_EPSILON = 1e-4  # as in TRL

Steps = list[tuple[int, float]]
StepRewardFunc = Callable[..., Any]
StepScorer = Callable[..., float | None]

_NOT_COLUMNS = ("trainer_state", "log_extra", "log_metric")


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
        rewards = (rewards - mean[:, None]) / (std[:, None] + STD_EPSILON)
        scale = "batch"
    total = np.where(unscored, np.nan, np.nansum(rewards * np.asarray(weights), axis=-1) - penalty)
    _, mean, std = moments(total)
    advantages = total - mean[:, None]
    if scale == "batch":
        _, _, std = moments(total.reshape(1, -1))
    if scale != "none":
        advantages = advantages / (std[:, None] + STD_EPSILON)
    return np.nan_to_num(advantages, nan=0.0)


def checked_steps(output: Any, name: str, masks: Sequence[Sequence[int]]) -> list[Steps]:
    """Validate what a step reward function returned, and drop unscored steps. `masks` marks the model's tokens."""
    if not isinstance(output, list | tuple) or len(output) != len(masks):
        got = f"{len(output)} items" if isinstance(output, list | tuple) else type(output).__name__
        raise InputError(
            f"Step reward function {name!r} must return one list for each of {len(masks)} rows, not {got}."
        )
    checked = []
    for row, (steps, mask) in enumerate(zip(output, masks, strict=True)):
        try:
            checked.append(_checked_row([] if steps is None else steps, mask))
        except ValueError as error:
            raise InputError(f"Step reward function {name!r}, row {row}: {error}") from None
    return checked


def _checked_row(steps: Any, mask: Sequence[int]) -> Steps:
    if not isinstance(steps, list | tuple):
        raise InputError(f"expected a list of (index, reward) pairs, got {quoted(steps)}.")
    scored: Steps = []
    for step in steps:
        if not isinstance(step, list | tuple) or len(step) != 2:
            raise InputError(f"expected an (index, reward) pair, got {quoted(step)}.")
        index, reward = step
        if isinstance(index, bool) or not isinstance(index, numbers.Integral) or not 0 <= int(index) < len(mask):
            raise InputError(f"index {quoted(index)} is not a token of this completion, which has {len(mask)} tokens.")
        if reward is None:
            continue
        if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
            raise InputError(f"the reward at index {index} must be a finite number or None, not {quoted(reward)}.")
        if not mask[int(index)]:
            raise InputError(f"index {index} is in a tool reply. A step ends on one of the model's own tokens.")
        scored.append((int(index), float(reward)))
    return scored


def step_statistics(steps: Sequence[Steps], group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the std of each group's step rewards. Both are 0 where all its rollouts have the same."""
    mean, std = np.zeros((2, len(steps) // group_size))
    for group, start in enumerate(range(0, len(steps), group_size)):
        by_rollout = [[reward for _, reward in sorted(each)] for each in steps[start : start + group_size]]
        rewards = [reward for each in by_rollout for reward in each]
        if len(rewards) > 1 and any(each != by_rollout[0] for each in by_rollout):
            mean[group] = sum(map(sum, by_rollout)) / len(rewards)
            std[group] = statistics.stdev(rewards)
    return mean, std


def step_advantages(steps: Steps, mean: float, std: float, width: int) -> np.ndarray:
    """A token's advantage is the sum of the normalised rewards of the steps that end at or after it."""
    ends = np.zeros(width)
    for index, reward in steps:
        ends[index] += (reward - mean) / (std + STD_EPSILON)
    return ends[::-1].cumsum()[::-1]


def steps_by_turn(score_step: StepScorer) -> StepRewardFunc:
    """Build a step reward function with one step for each turn of the model.

    `score_step(step, earlier, **row)` gets the step's text, the texts of the steps before it, and the row's columns
    with its `prompt` and `completion`. It returns a reward, or `None` to leave the step unscored.
    """
    return _step_reward_func(score_step, lambda ids, tokenizer: [len(ids) - 1])


def steps_by_delimiter(score_step: StepScorer, delimiter: str = "\n") -> StepRewardFunc:
    """As `steps_by_turn`, but a step also ends on each token that completes `delimiter`."""
    if not delimiter:
        raise InputError("steps_by_delimiter needs a delimiter that is not empty.")

    def ends(ids: list[int], tokenizer: Any) -> list[int]:
        # Tokens need not decode one by one to the pieces of the text, so search over decoded prefixes.
        def delimiters_through(index: int) -> int:
            return tokenizer.decode(ids[: index + 1]).count(delimiter)

        places = range(len(ids))
        counts = range(1, delimiters_through(places[-1]) + 1)
        return sorted({places[-1], *(bisect_left(places, count, key=delimiters_through) for count in counts)})

    return _step_reward_func(score_step, ends)


def _step_reward_func(score_step: StepScorer, ends: Callable[[list[int], Any], list[int]]) -> StepRewardFunc:
    """Build a step reward function. `ends(ids, tokenizer)` returns the last token of each step of one turn."""

    def step_rewards(completion_ids: Any, model_masks: Any, tokenizer: Any, **batch: Any) -> list[list[Any]]:
        singular = {"prompts": "prompt", "completions": "completion", "environments": "environment"}
        output = []
        for index, (ids, mask) in enumerate(zip(completion_ids, model_masks, strict=True)):
            row = {singular.get(key, key): values[index] for key, values in batch.items() if key not in _NOT_COLUMNS}
            earlier: list[str] = []
            steps = []
            turns = [list(places) for is_own, places in groupby(range(len(mask)), key=mask.__getitem__) if is_own]
            for turn in turns:
                start = turn[0]
                cuts = [start + end + 1 for end in ends([ids[place] for place in turn], tokenizer)]
                for first, last in zip([start, *cuts], cuts, strict=False):
                    text = tokenizer.decode(ids[first:last], skip_special_tokens=True)
                    if text.strip():  # A lone end-of-sequence token is no step.
                        steps.append((last - 1, score_step(text, list(earlier), **row)))
                        earlier.append(text)
            output.append(steps)
        return output

    step_rewards.__name__ = getattr(score_step, "__name__", step_rewards.__name__)
    return step_rewards
