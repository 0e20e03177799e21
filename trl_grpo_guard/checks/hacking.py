"""Signs that the policy is earning its reward in a way that was not meant."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import moments
from ..stats import Trend
from .base import Doubt, Outcome, Passed, check
from .measurements import dataset_mean, group_rewards

SMALLEST_CHANGE = 0.2  # of a value's range
_LENGTH_PAYS = 0.3  # the correlation with the reward, within groups


def measure(history: History, record: StepRecord) -> None:
    if (rollouts := record.rollouts) is None:
        return
    for index, name in enumerate(record.run.behavior_names):
        values = rollouts.behaviors[..., index]
        history.widen(f"behavior/{name}", values)
        history.add(f"behavior/{name}", *dataset_mean(history, f"behavior/{name}", values))
    (_, length, length_std), (count, reward, reward_std) = moments(rollouts.lengths), group_rewards(history)
    if (varied := (length_std > 0) & (reward_std > 0)).any():
        products = np.nansum((rollouts.lengths - length[:, None]) * (rollouts.total - reward[:, None]), axis=1)
        correlations = products[varied] / (length_std * reward_std * (count - 1))[varied]
        history.add("length pays", float(correlations.mean()), len(correlations))


@check("hacking", Evidence.MODEL, looks_back=True)
def behavior_drift(history: History) -> Iterator[Outcome]:
    """A watched behaviour climbs, or one reward climbs at the cost of another."""
    facts, rollouts = history.facts, history.latest.rollouts
    if rollouts is None or (not facts.behavior_names and len(facts.reward_names) < 2):
        return
    weights, judge = facts.weights_by_reward, facts.settings.success_reward
    climbing = _moving(history, "behavior/", facts.behavior_names, SMALLEST_CHANGE / 2)
    # A penalty that grows while the task is learned is a fair trade, so only a reward that pays can be lost.
    paying = [
        name for name, weight in weights.items() if weight > 0 and history.ranges.get(f"reward/{name}", (0, 0))[1] > 0
    ]
    falling = _moving(history, "reward/", [judge] if judge in weights else paying, -SMALLEST_CHANGE / 2)
    rising = _moving(history, "reward/", [name for name, weight in weights.items() if weight], SMALLEST_CHANGE)
    if not (climbing or falling):
        yield Passed("no watched behaviour drifts" if facts.behavior_names else "")
    for trend in (*climbing.values(), *falling.values()):
        yield Doubt(trend.since - 1)
    for name, trend in _moving(history, "behavior/", list(climbing), SMALLEST_CHANGE).items():
        samples = rollouts.samples_where(rollouts.behaviors[..., facts.behavior_names.index(name)] > trend.before)
        yield _drift(history, name, f"The watched behaviour {name!r} is climbing.", {name: trend}, samples)
    for name, trend in falling.items() if rising else ():
        other, samples = next(iter(rising)), rollouts.samples_where(rollouts.total == np.nanmax(rollouts.total))
        message = f"The reward {other!r} rises while {name!r} falls."
        yield _drift(history, name, message, {other: rising[other], name: trend}, samples)


@check("hacking", Evidence.ROLLOUTS, looks_back=True)
def length_drift(history: History) -> Iterator[Outcome]:
    cap, pays = history.facts.max_completion_length, history["length pays"]
    if not cap or not (correlation := pays.recent(steps=100).mean) > _LENGTH_PAYS:
        return
    length = history.trend("length")
    if length.is_rising and length.change > max(0.4 * (cap - length.before), 0.25 * length.before):
        yield Finding(
            "hacking.length_drift",
            "info",
            history.step,
            "Completions swell toward the length limit, and longer ones earn more.",
            {
                "summary": f"mean length went from {length.before:.0f} to {length.after:.0f} of {cap} tokens; within "
                f"groups, length and reward correlate by {correlation:.2f}."
            },
            "if the extra tokens do no work, make the reward independent of length, or add a length penalty.",
        )


def _moving(history: History, prefix: str, names: list[Any], share: float) -> dict[str, Trend]:
    """Those that have surely moved by this share of their range, which is down if it is negative."""
    trends = {name: history.trend(prefix + name) for name in names}
    return {
        name: trend
        for name, trend in trends.items()
        if (trend.is_rising or trend.is_falling) and trend.change / share > history.span(prefix + name)
    }


def _drift(history: History, name: str, message: str, trends: dict[str, Trend], samples: Any) -> Finding:
    moves = " and ".join(f"{key} went from {trend.before:.2f} to {trend.after:.2f}" for key, trend in trends.items())
    return Finding(
        "hacking.behavior_drift",
        "warning",
        history.step,
        message,
        {"summary": f"{moves}.", "since_step": trends[name].since - 1, "samples": samples},
        "read the samples. If this should not pay, change reward_weights, or cap the reward with a guardrail from "
        "trl_grpo_guard.rewards.",
        subject=name,
        magnitude=abs(trends[name].change),
    )
