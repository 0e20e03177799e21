"""What is measured of a step for many checks: its metrics and means, the rewards, and whether the task is solved.

A solved task ties its groups and lowers its entropy, just as a dead one does. With no `success_threshold`, full marks
are what usually wins in a group whose rewards differ. So a few rows that pay more, or one wild reward, do not make the
rest look unsolved.
"""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import median
from typing import TypedDict

import numpy as np
from scipy.special import entr

from ..monitor import keys
from ..monitor.history import History, once_a_step, slice_key
from ..monitor.records import Evidence, Logged, RunFacts, StepRecord
from ..monitor.rollouts import (
    ROUTES,
    Rollouts,
    finite,
    finite_mean,
    is_correct,
    live_groups,
    mean_and_std,
    moments,
    successes,
    tool_calls,
)

SOLVED = 0.85  # the normalized reward of a solved task
_LOGGED = (keys.LENGTH, keys.ENTROPY, keys.GRAD_NORM, keys.LEARNING_RATE, keys.SAMPLER_GAP, keys.TOOL_CALLS)
_EVALUATION_PROMPTS = 32  # where the logs do not say
_EVALUATION_SETS = (keys.EVALUATION, *(f"{keys.EVALUATION}_set_{number}" for number in range(2, 9)))
_ROUTES_PASSED_OVER = {"mastered": ("mastered",), "unsolved": ("unsolved", "blocked")}
_VARIED_GROUPS_KEPT = 64
_MOSTLY_TIED = 0.7


def measure_means(history: History, record: StepRecord) -> dict[str, float]:
    logged, rollouts = record.logged, record.rollouts
    for name in _LOGGED:
        history.add(name, getattr(logged, name))
    is_skipped = record.update is not None and record.update.skipped
    is_updated = not is_skipped and logged.learning_rate != 0 and logged.grad_norm != 0
    history.add(keys.UPDATED, float(is_updated), logged.steps)
    history.add(keys.KL, record.loss.kl.bulk if record.loss and record.loss.kl else logged.kl)

    metrics = {}
    reward, groups = logged.reward, record.groups
    if record.routing is not None and rollouts is not None:
        reward, groups = dataset_mean(history, keys.TRAINING, rollouts.total)
        if reward is not None:
            metrics["reward/dataset"] = reward
    if reward is not None:
        history.add(keys.TRAINING, reward, groups)
        history.add(keys.SPREAD + keys.TRAINING, logged.reward_std, groups)
    if rollouts is not None:
        _add_rewards(history, rollouts)
    if not history.has(Evidence.MODEL):
        for name, mean in logged.rewards.items():
            history.add(keys.REWARD + name, mean)

    if record.shadow is not None:
        scores = record.shadow.scores[np.isfinite(record.shadow.scores)]
        if scores.size:
            history.widen(keys.SHADOW, scores)
            history.add(keys.SHADOW, float(scores.mean()), scores.size)
            history.add(keys.SPREAD + keys.SHADOW, float(scores.std()), scores.size)
    add_evaluation(history, logged)
    return metrics


def _add_rewards(history: History, rollouts: Rollouts) -> None:
    """Stages are left out, as they are easier than the task."""
    is_real = rollouts.kinds != "stage"
    history.widen(keys.TOTAL, rollouts.total)
    history.widen(keys.SCORE, rollouts.score[is_real])
    real = rollouts.rewards[is_real]
    for index, (name, weight) in enumerate(history.facts.weights_by_reward.items()):
        scores = finite(real[..., index])
        if not scores:
            continue
        key = keys.REWARD + name
        mean, std = mean_and_std(scores)
        history.widen(key, scores)
        history.add(keys.REWARD_STD + name, std)
        if not history.has(Evidence.MODEL):
            continue
        history.add(keys.WEIGHTED_REWARD + name, weight * mean)
        if history.latest.routing is None:
            history.add(key, mean)
        else:
            history.add(key, *dataset_mean(history, key, rollouts.rewards[..., index]))


def add_evaluation(history: History, logged: Logged, slices: Mapping[str, tuple[float, int]] | None = None) -> None:
    """Add an evaluation. `slices` has the mean reward and the groups of each, by its label."""
    if logged.eval_reward is not None:
        # Where several sets are logged under one key, only their order within a step tells them apart.
        for name in _EVALUATION_SETS:
            if not history[name].count or history[name].end < history.step:
                history.add(name, logged.eval_reward, logged.eval_prompts or _EVALUATION_PROMPTS)
                history.add(keys.SPREAD + name, logged.eval_reward_std, _EVALUATION_PROMPTS)
                break
    for label, (mean, groups) in (slices or {}).items():
        name = keys.EVALUATION_SLICE + _register_slice(history, label)
        if history[name].end < history.step:  # Of several sets, the first counts.
            history.add(name, mean, groups)


def measure_slices(history: History, record: StepRecord) -> None:
    """A slice is the rows that share a value in a column with few, such as `source=gsm8k`."""
    rollouts = record.rollouts
    if rollouts is None or not rollouts.slices:
        return
    groups_by_slice: dict[str, list[int]] = {}
    for group in np.flatnonzero(rollouts.kinds == "fresh").tolist():
        for label in rollouts.slices[group]:
            groups_by_slice.setdefault(_register_slice(history, label), []).append(group)
    for key, groups in groups_by_slice.items():
        totals = finite(rollouts.total[groups])
        if totals:
            history.add(keys.SLICE + key, sum(totals) / len(totals), len(groups))
        for index, name in enumerate(record.run.weights_by_reward):
            history.widen(f"{keys.SLICE}{key}/{name}", rollouts.rewards[groups, :, index])


def _register_slice(history: History, label: str) -> str:
    key = slice_key(label)
    history.slice_labels[key] = label
    return key


def dataset_mean(history: History, name: str, values: np.ndarray) -> tuple[float | None, float]:
    """The mean that the latest step would have on rows taken as they come, and the groups behind it.

    Routing draws a biased sample: it passes over mastered and unsolved rows, and adds stages and reviews. So only
    fresh groups count, and each row passed over stands in with the recent value of groups like it.
    """
    record, rollouts = history.latest, history.latest.rollouts
    assert rollouts is not None
    means = moments(values)[1]
    real = (rollouts.kinds != "stage") & np.isfinite(means)
    fresh = means[real & (rollouts.kinds == "fresh")]
    rows = float(len(fresh))
    total = float(fresh.sum())
    if record.routing is not None:
        typical = history.notes.setdefault(keys.TYPICAL + name, {})
        for kind, routes in _ROUTES_PASSED_OVER.items():
            alike = np.where(rollouts.kinds == "review", kind == "mastered", np.isin(rollouts.routes, routes))
            for value in means[real & alike].tolist():
                typical[kind] = 0.8 * typical.get(kind, value) + 0.2 * value
            if kind in typical:
                rows += record.passed_over.get(kind, 0)
                total += record.passed_over.get(kind, 0) * typical[kind]
    return total / rows if rows else None, max(int(real.sum()), 1)


@once_a_step
def group_rewards(history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and std of the total reward, in each group of the latest step."""
    assert history.latest.rollouts is not None
    return moments(history.latest.rollouts.total)


class _Levels(TypedDict):
    """What is known of the rewards of those groups that one set of functions scores."""

    varied: list[list[float]]  # the distinct rewards of each of the latest groups that did not tie
    usual_range: list[float]  # what usually loses and what usually wins in those, or empty
    tied_range: list[float]  # the lowest and highest reward at which a group has tied, or empty


def measure_normalized_reward(history: History, record: StepRecord) -> None:
    rollouts, settings = record.rollouts, record.run.settings
    if rollouts is None:
        return
    if settings.success_is_defined:
        history.add(keys.NORMALIZED_REWARD, finite_mean(successes(rollouts.score, settings)))
        return
    groups = _levels_and_rewards(history)
    for levels, rewards in groups:
        if len(rewards) > 1:
            lowest_and_highest = rewards[:1] + rewards[1:][-7:]
            levels["varied"] = [*levels["varied"][1 - _VARIED_GROUPS_KEPT :], lowest_and_highest]
        elif rewards:
            levels["tied_range"] = [min(levels["tied_range"] + rewards), max(levels["tied_range"] + rewards)]
    for levels in {id(levels): levels for levels, _ in groups if levels["varied"]}.values():
        low = median(rewards[0] for rewards in levels["varied"])
        high = median(rewards[-1] for rewards in levels["varied"])
        if levels["usual_range"] and len(levels["varied"]) > _VARIED_GROUPS_KEPT // 4:  # From then on it only widens.
            low = min(low, levels["usual_range"][0])
            high = max(high, levels["usual_range"][1])
        levels["usual_range"] = [low, high]
    means = group_rewards(history)[1].tolist()
    values = [
        _normalize(history, levels, mean) for (levels, rewards), mean in zip(groups, means, strict=True) if rewards
    ]
    if values:
        history.add(keys.NORMALIZED_REWARD, sum(values) / len(values))


def normalized_reward(history: History) -> float:
    """The recent reward, from 0 for a usual loser to 1 for full marks."""
    return history[keys.NORMALIZED_REWARD].recent(steps=10, weight=32).mean


@once_a_step
def solved_groups(history: History) -> np.ndarray:
    """For each group of the latest step, whether it ties at full marks."""
    rollouts, settings = history.latest.rollouts, history.facts.settings
    assert rollouts is not None
    if settings.success_is_defined:
        return is_correct(np.fmin.reduce(rollouts.score, axis=1), settings)
    groups = _levels_and_rewards(history)
    return np.array([len(rewards) == 1 and _is_full_marks(history, levels, rewards[0]) for levels, rewards in groups])


@once_a_step
def is_solved(history: History) -> bool:
    """From logs, this goes only as far as means can show: most groups tie, and those that do not earn less."""
    if history.has(Evidence.ROLLOUTS):
        return normalized_reward(history) > SOLVED
    means, spreads = history[keys.TRAINING], history[keys.SPREAD + keys.TRAINING]
    mostly_ties = history[keys.TIED].recent(steps=30, weight=32).mean > _MOSTLY_TIED
    if not (mostly_ties and 3 < spreads.count == means.count):
        return False
    if means.lowest < means.highest and means.median(32) == means.highest:
        return True
    both = np.array([means.tail(96), spreads.tail(96)])
    sure_correlation = max(0.4, 2.5 / both.shape[1] ** 0.5)
    return bool(np.ptp(both, axis=1).all() and np.corrcoef(both)[0, 1] < -sure_correlation)


@once_a_step
def _levels_and_rewards(history: History) -> list[tuple[_Levels, list[float]]]:
    """For each group of the latest step: the levels that apply to it, and its distinct rewards in order."""
    known = history.notes.setdefault(keys.REWARD_LEVELS, {})
    rollouts = history.latest.rollouts
    assert rollouts is not None
    has_scored = np.isfinite(rollouts.rewards).any(axis=1).astype(int)  # (groups, functions)
    groups = []
    for functions, rewards in zip(has_scored.tolist(), rollouts.total.tolist(), strict=True):
        levels = known.setdefault("".join(map(str, functions)), {"varied": [], "usual_range": [], "tied_range": []})
        groups.append((levels, sorted({reward for reward in rewards if not math.isnan(reward)})))
    return groups


def _normalize(history: History, levels: _Levels, reward: float) -> float:
    low, high = levels["usual_range"] or levels["tied_range"]
    if high > low:
        return min(max((reward - low) / (high - low), 0.0), 1.0)
    return float(is_correct(reward, history.facts.settings))


def _is_full_marks(history: History, levels: _Levels, reward: float) -> bool:
    """Partial credit wins against nothing too, but it also loses now and then, and full marks do not."""
    if _normalize(history, levels, reward) < 0.95:
        return False
    low, high = levels["usual_range"] or (0.0, 0.0)
    near = (high - low) / 50
    losses = sum(
        rewards[-1] > reward + 10 * near and any(abs(reward - other) <= near for other in rewards)
        for rewards in levels["varied"]
    )
    return losses <= 1


def rollout_metrics(rollouts: Rollouts, run: RunFacts) -> dict[str, float]:
    """The `guard/` metrics of a step's rollouts, without that prefix."""
    metrics: dict[str, float | None] = {f"groups/{route}": float(np.mean(rollouts.routes == route)) for route in ROUTES}
    repeats = np.diff(np.sort(rollouts.completion_hashes, axis=1), axis=1) == 0
    if rollouts.has_text:
        metrics["completions/duplicates"] = float(repeats.sum() / rollouts.present.sum())
    if rollouts.knows_truncation:
        metrics["completions/truncated"] = float(rollouts.truncated[rollouts.present].mean())
    metrics["reward/fresh"] = finite_mean(rollouts.total[rollouts.kinds == "fresh"])
    if run.settings.success_is_defined:
        correct = successes(rollouts.score, run.settings)
        metrics |= {
            f"success/{kind}": finite_mean(correct[rollouts.kinds == kind]) for kind in ("fresh", "stage", "review")
        }
    for index, name in enumerate(run.behavior_names):
        metrics[f"behavior/{name}"] = finite_mean(rollouts.behaviors[rollouts.kinds != "stage", :, index])
    # A name that the model has made up is no choice, and it does well to give that up.
    choices = [count for name, count in tool_choices(rollouts).items() if name in (run.tool_names or [name])]
    if choices:
        metrics["entropy/tool"] = choice_entropy(choices)
    return {name: value for name, value in metrics.items() if value is not None}


def rollout_means(rollouts: Rollouts, run: RunFacts) -> Logged:
    """What a trainer would log of these rollouts. Stages are left out, as they are easier than the task."""
    real = rollouts.present & (rollouts.kinds != "stage")[:, None]
    by_name = {name: finite_mean(rollouts.rewards[..., index][real]) for index, name in enumerate(run.reward_names)}
    totals = rollouts.total[real & np.isfinite(rollouts.total)]
    calls = sum(tool_choices(rollouts).values()) / rollouts.present.sum() if run.tool_names else None
    return Logged(
        tool_calls=calls,
        steps=1,
        reward=float(totals.mean()) if totals.size else None,
        reward_std=float(totals.std()) if totals.size else None,
        rewards={name: mean for name, mean in by_name.items() if mean is not None},
        tied=1 - float(live_groups(rollouts).mean()),
        length=finite_mean(rollouts.lengths[real]),
        truncated=finite_mean(rollouts.truncated[real]) if rollouts.knows_truncation else None,
    )


def tool_choices(rollouts: Rollouts) -> Counter[str]:
    return Counter(str(call.get("name")) for completion in rollouts.completions for call in tool_calls(completion))


def choice_entropy(counts: list[int]) -> float:
    """H = −Σ p log p, in nats."""
    return float(entr(np.divide(counts, sum(counts))).sum())
