"""The series that many checks read: the logged means, and the rewards of the rollouts."""

import numpy as np

from ..monitor.history import History, once_a_step
from ..monitor.logged import Logged
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts, finite, mean_and_std, moments

LOGGED = ("length", "entropy", "grad_norm", "learning_rate", "sampler_gap", "tool_calls")
_EVALUATION_PROMPTS = 32  # Logs do not say how many there are.
_MOST_EVALUATION_SETS = 8
_PASSED_OVER = {"mastered": ("mastered",), "unsolved": ("unsolved", "blocked")}


def measure(history: History, record: StepRecord) -> None:
    """A score NAME comes with `spread/NAME`, the std of single rollouts."""
    logged, rollouts, reward, groups = record.logged, record.rollouts, record.logged.reward, record.groups
    for name in LOGGED:
        history.add(name, getattr(logged, name))
    is_skipped = record.update is not None and record.update.skipped
    history.add("updated", float(not is_skipped and logged.learning_rate != 0 and logged.grad_norm != 0), logged.steps)
    history.add("kl", record.loss.kl.bulk if record.loss and record.loss.kl else logged.kl)
    if record.routing is not None and rollouts is not None:
        reward, groups = dataset_mean(history, "training", rollouts.total)
        record.metrics |= {} if reward is None else {"reward/dataset": reward}
    if reward is not None:
        history.add("training", reward, groups)
        history.add("spread/training", logged.reward_std, groups)
    if rollouts is not None:
        _measure_rewards(history, rollouts)
    if not history.has(Evidence.MODEL):
        for name, mean in logged.rewards.items():
            history.add(f"reward/{name}", mean)
    if record.shadow is not None and (scores := record.shadow.scores[np.isfinite(record.shadow.scores)]).size:
        history.widen("shadow", scores)
        history.add("shadow", float(scores.mean()), scores.size)
        history.add("spread/shadow", float(scores.std()), scores.size)
    measure_evaluation(history, logged)


def _measure_rewards(history: History, rollouts: Rollouts) -> None:
    """`paid/NAME` is a reward's weighted mean over the real tasks of a step, and `std/NAME` its unweighted std."""
    is_real = rollouts.kinds != "stage"
    history.widen("total", rollouts.total)
    history.widen("score", rollouts.score[is_real])
    real = rollouts.rewards[is_real]
    for index, (name, weight) in enumerate(history.facts.weights_by_reward.items()):
        if not (scores := finite(real[..., index])):
            continue
        mean, std = mean_and_std(scores)
        history.widen(f"reward/{name}", scores)
        history.add(f"std/{name}", std)
        if history.has(Evidence.MODEL):
            history.add(f"paid/{name}", weight * mean)
            is_routed = history.latest.routing is not None
            point = dataset_mean(history, f"reward/{name}", rollouts.rewards[..., index]) if is_routed else (mean,)
            history.add(f"reward/{name}", *point)


@once_a_step
def group_rewards(history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and std of the total reward, in each group of the latest step."""
    assert history.latest.rollouts is not None
    return moments(history.latest.rollouts.total)


def measure_evaluation(history: History, logged: Logged) -> None:
    """TRL logs several sets under one key, so only their order within a step tells them apart."""
    if logged.eval_reward is None:
        return
    for name in ("evaluation", *(f"evaluation set {number}" for number in range(2, _MOST_EVALUATION_SETS + 1))):
        if not history[name].count or history[name].end < history.step:
            history.add(name, logged.eval_reward, _EVALUATION_PROMPTS)
            history.add(f"spread/{name}", logged.eval_reward_std, _EVALUATION_PROMPTS)
            return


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
    rows, total = float(len(fresh)), float(fresh.sum())
    for kind, routes in _PASSED_OVER.items() if record.routing is not None else ():
        typical, is_review = history.notes.setdefault(f"typical/{name}", {}), rollouts.kinds == "review"
        alike = np.where(is_review, kind == "mastered", np.isin(rollouts.routes, routes))
        for value in means[real & alike].tolist():
            typical[kind] = 0.8 * typical.get(kind, value) + 0.2 * value
        if kind in typical:
            rows += record.passed_over.get(kind, 0)
            total += record.passed_over.get(kind, 0) * typical[kind]
    return total / rows if rows else None, max(int(real.sum()), 1)
