"""Routes each group by its own rewards, and counts a run's rollouts by route. It needs no torch.

Shapes: G groups, N rollouts, F reward functions. NaN means unscored.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ..monitor.errors import InputError
from ..monitor.rollouts import Rollouts, is_correct, moments
from ..settings import RunSettings, did_you_mean


def success_column(settings: RunSettings, reward_names: Sequence[str]) -> int | None:
    """Return the index of the reward function that decides success, or `None` for the weighted sum."""
    name = settings.success_reward
    choices = [*reward_names, "total"]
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
    """Sum (G, N, F) rewards to (G, N). A rollout that no function scored is NaN."""
    total = np.nansum(rewards * np.asarray(weights), axis=-1)
    return np.where(np.isnan(rewards).all(axis=-1), np.nan, total)


def route_groups(total: np.ndarray, score: np.ndarray, steps_vary: np.ndarray, settings: RunSettings) -> np.ndarray:
    """Return the route of each group. None is "blocked" yet, as that takes the task's history.

    Args:
        total: (G, N), the weighted sum of the rewards.
        score: (G, N), the reward that decides success.
        steps_vary: (G,), whether the step rewards differ within the group.
    """
    count, _, std = moments(total)
    scored = np.isfinite(score).sum(axis=1)
    all_correct = (scored > 0) & (is_correct(score, settings).sum(axis=1) == scored)
    has_signal = ((std >= settings.min_group_std) & (std > 0)) | steps_vary
    routes = np.select([count < 2, has_signal, all_correct], ["unscored", "train", "mastered"], "unsolved")
    return routes.astype(object)


class Account:
    """What routing has spent and saved over a run, for the final verdict.

    Attributes:
        spent: The number of tokens, and of rollouts in all, by kind and by route. It is stored.
    """

    def __init__(self, spent: Mapping[str, int] | None = None) -> None:
        self.spent = Counter(spent)

    def add_batch(self, rounds: Sequence[Rollouts]) -> None:
        """Count a batch's first round, and the refills that follow it."""
        for number, rollouts in enumerate(rounds):
            self.spent["tokens"] += int(rollouts.lengths.sum())
            sizes = rollouts.present.sum(axis=1).tolist()
            self.spent["rollouts"] += sum(sizes)
            self.spent["refill"] += sum(sizes) if number > 0 else 0
            for kind, route, size in zip(rollouts.kinds, rollouts.routes, sizes, strict=True):
                self.spent[kind] += size
                self.spent[route] += size

    def add_left_out(self, stock_rollouts: int, rows_drawn: int, rows_left_out: int) -> None:
        """Count those of a stock batch's rollouts that would have gone to the rows that routing left out.

        Routing may pass over far more rows than a batch holds, and a group for each would overstate the saving.
        """
        self.spent["not generated"] += round(stock_rollouts * rows_left_out / max(rows_left_out + rows_drawn, 1))

    def describe(self, tasks: Mapping[str, int] | None, tokens_of_the_run: int) -> list[str]:
        """Return sentences for the verdict. `tasks` are the ledger's counts by status, where there is a ledger."""
        spent = self.spent
        if not spent["rollouts"]:
            return []
        since = "" if spent["tokens"] == tokens_of_the_run else " since the resume"  # Its checkpoint kept no account.
        sentences = [
            f"Routing generated {spent['rollouts']:,} rollouts ({spent['tokens']:,} tokens){since}: {spent['stage']:,} "
            f"on stages, {spent['review']:,} on reviews and {spent['refill']:,} in refills. {spent['train']:,} had "
            "signal to train on."
        ]
        if tasks is not None:
            statuses = ("mastered", "learning", "staged", "resting", "blocked")
            counts = ", ".join(f"{tasks[status]:,} {status}" for status in statuses)
            sentences.append(
                f"It did not generate about {spent['not generated']:,} that stock TRL would have spent on rows that "
                f"were mastered or out of reach. Tasks: {counts}."
            )
        return sentences
