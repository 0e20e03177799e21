"""Metrics of a step's rollouts."""

from collections import Counter

import numpy as np

from ..monitor.logged import Logged
from ..monitor.records import RunFacts
from ..monitor.rollouts import ROUTES, Rollouts, finite_mean, live_groups, successes, tool_calls


def rollout_metrics(rollouts: Rollouts, run: RunFacts) -> dict[str, float]:
    metrics: dict[str, float | None] = {f"groups/{route}": float(np.mean(rollouts.routes == route)) for route in ROUTES}
    repeats = np.diff(np.sort(rollouts.completion_hashes, axis=1), axis=1) == 0
    if np.isfinite(rollouts.completion_hashes[0, 0]):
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
    if choices := tool_choices(rollouts):
        metrics["entropy/tool"] = choice_entropy(list(choices.values()))
    return {name: value for name, value in metrics.items() if value is not None}


def rollout_means(rollouts: Rollouts, run: RunFacts) -> Logged:
    """What a trainer would log of these rollouts. Stages are left out, as they are easier than the task."""
    real = rollouts.present & (rollouts.kinds != "stage")[:, None]
    by_name = {name: finite_mean(rollouts.rewards[..., index][real]) for index, name in enumerate(run.reward_names)}
    totals, length = rollouts.total[real & np.isfinite(rollouts.total)], finite_mean(rollouts.lengths[real])
    calls = sum(tool_choices(rollouts).values()) / rollouts.present.sum() if run.tool_names else None
    return Logged(
        tool_calls=calls,
        steps=1,
        reward=float(totals.mean()) if totals.size else None,
        reward_std=float(totals.std()) if totals.size else None,
        rewards={name: mean for name, mean in by_name.items() if mean is not None},
        tied=1 - float(live_groups(rollouts).mean()),
        length=length,
        truncated=finite_mean(rollouts.truncated[real]) if rollouts.knows_truncation else None,
    )


def tool_choices(rollouts: Rollouts) -> Counter[str]:
    return Counter(str(call.get("name")) for completion in rollouts.completions for call in tool_calls(completion))


def choice_entropy(counts: list[int]) -> float:
    """H = −Σ p log p, in nats."""
    shares = np.asarray(counts) / sum(counts)
    return float(abs(shares @ np.log(shares)))
