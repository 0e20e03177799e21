"""Checks on what the reward functions return."""

from collections.abc import Iterator

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import TIMING, History
from ..monitor.records import Evidence, StepRecord
from .base import Outcome, Passed, check

_WORTH_A_NOTE = 0.15  # seconds a step


def measure(history: History, record: StepRecord) -> None:
    for name, seconds in zip(["", *record.run.weights_by_reward], record.seconds or (), strict=False):
        history.add(TIMING + name, seconds, 1)


@check("signal", Evidence.ROLLOUTS)
def non_finite_reward(history: History) -> Iterator[Outcome]:
    if (rollouts := history.latest.rollouts) is None:
        return
    yield Passed()
    for index in np.flatnonzero(rollouts.non_finite.any(axis=(0, 1))):
        name, bad = history.facts.reward_names[index], rollouts.non_finite[..., index]
        yield Finding(
            "reward.non_finite",
            "warning",
            history.step,
            f"The reward function {name!r} returned inf or NaN, which is treated as unscored.",
            {
                "summary": f"{bad.sum()} of {rollouts.present.sum()} rewards were not finite.",
                "samples": rollouts.samples_where(bad),
            },
            "look for a division by zero or the log of 0. If it is a judge that can fail, wrap it in "
            "rewards.resilient, which tries again.",
            subject=name,
        )


@check("signal", Evidence.MODEL)
def partial_none(history: History) -> Iterator[Outcome]:
    """In a sum of rewards, None counts as 0. Over a whole group that cancels out; over a part it ranks the rollouts."""
    run, rollouts = history.facts, history.latest.rollouts
    if rollouts is None or run.objective.multi_objective_aggregation != "sum_then_normalize":
        return
    yield Passed()
    if not np.isnan(rollouts.rewards).any():
        return
    counted_as_zero = np.isnan(rollouts.rewards) & ~rollouts.non_finite & np.isfinite(rollouts.total)[..., None]
    others_scored = (np.nan_to_num(rollouts.rewards) != 0).any(axis=1, keepdims=True)
    flagged = counted_as_zero & others_scored & (np.asarray(run.reward_weights) != 0)
    for index in np.flatnonzero(flagged.any(axis=(0, 1))):
        name, missing, scores = run.reward_names[index], flagged[..., index], rollouts.rewards[..., index]
        yield Finding(
            "reward.partial_none",
            "warning",
            history.step,
            f"The reward function {name!r} returned None for part of a group, and that counts as 0.",
            {
                "summary": f"{missing.sum()} rollouts got 0, beside real scores from {np.nanmin(scores):.3g} to "
                f"{np.nanmax(scores):.3g}.",
                "samples": rollouts.samples_where(missing),
            },
            "return the score that such a completion deserves. If it is a judge that failed, return NaN and "
            "wrap it in rewards.resilient, which tries again and then leaves the rollout out.",
            subject=name,
        )


@check("signal", Evidence.MODEL)
def slow_reward(history: History) -> Iterator[Outcome]:
    if not history[TIMING].count >= (1 if history.final else 5):
        return
    whole = history[TIMING].recent(steps=20).mean
    for name in history.facts.weights_by_reward:
        if (seconds := history[TIMING + name].recent(steps=20).mean) > max(whole / 2, _WORTH_A_NOTE):
            yield Finding(
                "reward.slow",
                "info",
                history.step,
                f"The reward {name!r} takes most of each step, while the accelerator waits.",
                {"summary": f"it takes {seconds:.2g} of {whole:.2g} seconds."},
                "score the completions of a batch in parallel. Async rewards also run beside each other.",
                subject=name,
            )
