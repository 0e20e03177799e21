"""Routes a group by its own rewards. Shapes: G groups, N rollouts, F reward functions; NaN means unscored."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ..monitor.errors import InputError
from ..monitor.rollouts import Rollouts, is_correct, moments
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


_STATUSES = ("mastered", "learning", "staged", "resting", "blocked")


class Account:
    """Attributes:
    spent: All but `tokens` count rollouts.
    """

    def __init__(self, spent: Mapping[str, int] | None = None) -> None:
        self.spent = Counter(spent)

    def add_batch(self, rounds: Sequence[Rollouts]) -> None:
        """Its first round is followed by its refills."""
        for number, played in enumerate(rounds):
            self.spent["tokens"] += int(played.lengths.sum())
            for kind, route, size in zip(played.kinds, played.routes, played.present.sum(axis=1).tolist(), strict=True):
                self.spent.update({"rollouts": size, kind: size, "refill": size * (number > 0), route: size})

    def add_left_out(self, stock_rollouts: int, rows_drawn: int, rows_left_out: int) -> None:
        """Count those of a stock batch's rollouts that would have gone to the rows that routing left out.

        Routing may pass over far more rows than a batch holds, and a group for each would overstate the saving.
        """
        self.spent["not generated"] += round(stock_rollouts * rows_left_out / max(rows_left_out + rows_drawn, 1))

    def describe(self, tasks: Mapping[str, int] | None, tokens_of_the_run: int) -> list[str]:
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
            sentences += [
                f"It did not generate about {spent['not generated']:,} that stock TRL would have spent on rows that "
                f"were mastered or out of reach. Tasks: {', '.join(f'{tasks[name]:,} {name}' for name in _STATUSES)}."
            ]
        return sentences
