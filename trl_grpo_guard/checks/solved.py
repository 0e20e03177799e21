"""Whether the task is solved. A solved task ties its groups and lowers its entropy, just as a dead one does.

With no `success_threshold`, full marks are what usually wins in a group whose rewards differ. So a few rows that pay
more, or one wild reward, do not make the rest look unsolved.
"""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History, once_a_step
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import finite_mean, is_correct, successes
from .base import Outcome, Passed, check
from .measurements import group_rewards

_CONTESTS = 64  # the latest groups whose rewards differ
SOLVED_HEIGHT, _MOSTLY_TIED = 0.85, 0.7
_SATURATED_GROUPS = 32


def measure(history: History, record: StepRecord) -> None:
    """`height` runs from 0 for a usual loser to 1 for full marks."""
    rollouts, settings = record.rollouts, record.run.settings
    if rollouts is None:
        return
    if settings.success_is_defined:
        history.add("height", finite_mean(successes(rollouts.score, settings)))
        return
    groups = _by_task(history)
    for task, rewards in groups:
        if len(rewards) > 1:
            task["contests"] = [*task["contests"][1 - _CONTESTS :], rewards[:1] + rewards[1:][-7:]]
        elif rewards:
            task["ties"] = [min(task["ties"] + rewards), max(task["ties"] + rewards)]
    for task in {id(task): task for task, _ in groups if task["contests"]}.values():
        low, top = (median(rewards[end] for rewards in task["contests"]) for end in (0, -1))
        is_settled = task["marks"] and len(task["contests"]) > _CONTESTS // 4
        task["marks"] = [min(low, task["marks"][0]), max(top, task["marks"][1])] if is_settled else [low, top]
    means = group_rewards(history)[1].tolist()
    heights = [_height(history, task, mean) for (task, rewards), mean in zip(groups, means, strict=True) if rewards]
    history.add("height", sum(heights) / len(heights) if heights else None)


@once_a_step
def solved_groups(history: History) -> np.ndarray:
    """Those of the latest step that tie at full marks."""
    rollouts, settings = history.latest.rollouts, history.facts.settings
    assert rollouts is not None
    if settings.success_is_defined:
        return is_correct(np.fmin.reduce(rollouts.score, axis=1), settings)
    return np.array([len(each) == 1 and _is_full(history, task, each[0]) for task, each in _by_task(history)])


def height(history: History) -> float:
    return history["height"].recent(steps=10, weight=32).mean


@once_a_step
def is_solved(history: History) -> bool:
    """From logs, only as far as means can show: most groups tie, and those that do not earn less."""
    if history.has(Evidence.ROLLOUTS):
        return height(history) > SOLVED_HEIGHT
    means, spreads = history["training"], history["spread/training"]
    if not history["tied"].recent(steps=30, weight=32).mean > _MOSTLY_TIED or not 3 < spreads.count == means.count:
        return False
    if means.lowest < means.highest and means.median(32) == means.highest:
        return True
    both = np.array([means.tail(96), spreads.tail(96)])
    sure = max(0.4, 2.5 / both.shape[1] ** 0.5)
    return bool(np.ptp(both, axis=1).all() and np.corrcoef(both)[0, 1] < -sure)


@check("signal", Evidence.ROLLOUTS, looks_back=True)
def saturation(history: History) -> Iterator[Outcome]:
    """Where nothing has ever differed, only `success_threshold` can say that the one score is a success."""
    settings, series, rollouts = history.facts.settings, history["training"], history.latest.rollouts
    name = "score" if settings.success_is_defined else "total"
    if (
        name not in history.ranges
        or history.span(name)
        or series.start
        or (series.lowest < series.highest and name == "total")
    ):
        yield Passed()
    elif is_correct(score := history.ranges[name][0], settings) and series.weight >= (
        2 if history.final else _SATURATED_GROUPS
    ):
        yield Finding(
            "reward.saturated",
            "warning" if series.weight >= _SATURATED_GROUPS else "info",
            history.step,
            "Every rollout has had the same high score from the start, so there is nothing to learn.",
            {
                "summary": f"all rollouts of {series.weight:,.0f} groups got {score:.3g}, which reaches "
                f"success_threshold={settings.success_threshold:g}.",
                "samples": [rollouts.sample(0)] if rollouts else [],
            },
            "score a wrong answer by hand: the verifier may pass what it cannot read. If it fails that, the prompts "
            "are too easy for this model.",
        )


@once_a_step
def _by_task(history: History) -> list[tuple[dict[str, Any], list[float]]]:
    """For each group, its distinct rewards, and what is known of groups that the same functions score."""
    tasks, rollouts = history.notes.setdefault("tasks", {}), history.latest.rollouts
    assert rollouts is not None
    keys = ("".join(map(str, row)) for row in np.isfinite(rollouts.rewards).any(axis=1).astype(int).tolist())
    return [
        (tasks.setdefault(key, {"contests": [], "marks": [], "ties": []}), sorted({x for x in rewards if x == x}))
        for key, rewards in zip(keys, rollouts.total.tolist(), strict=True)
    ]


def _height(history: History, task: dict[str, Any], reward: float) -> float:
    low, top = task["marks"] or task["ties"]
    if top > low:
        return min(max((reward - low) / (top - low), 0.0), 1.0)
    return float(is_correct(reward, history.facts.settings))


def _is_full(history: History, task: dict[str, Any], reward: float) -> bool:
    """Partial credit wins against nothing too, but it also loses now and then, and full marks do not."""
    if _height(history, task, reward) < 0.95:
        return False
    low, top = task["marks"] or (0.0, 0.0)
    near = (top - low) / 50
    return (
        sum(row[-1] > reward + 10 * near and any(abs(reward - x) <= near for x in row) for row in task["contests"]) <= 1
    )
