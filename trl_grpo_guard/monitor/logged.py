"""The means that any trainer logs. They are the lowest level of evidence, and every record has them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

# Each field's keys, the best first. They cover TRL's trainers since its first GRPO release, and the guard's own logs.
_KEYS = {
    "reward": ("reward",),
    "reward_std": ("reward_std", "reward_group_std"),
    "tied": ("frac_reward_zero_std", "frac_zero_std_groups"),
    "length": ("completions/mean_length", "completion_length", "mean_completion_length"),
    "longest": ("completions/max_length", "max_completion_length"),
    "truncated": ("completions/clipped_ratio", "clipped_completions_ratio"),
    "entropy": ("entropy",),
    "kl": ("kl",),
    "grad_norm": ("grad_norm",),
    "learning_rate": ("learning_rate",),
    "sampler_gap": ("sampling/sampling_logp_difference/mean", "guard/ratio/sampler_gap"),
    "tool_calls": ("tools/call_frequency",),
    "tool_failures": ("tools/failure_frequency",),
    "eval_reward": ("eval_reward",),
    "eval_reward_std": ("eval_reward_std",),
}
# In a table with one row for each step, the first evaluation set has `eval_reward`, and the others this and a number.
EVALUATION_SET = "eval_reward/set_"
_HUGE = 1e100  # Beyond this, squares and sums overflow.
_REWARD_MEAN = re.compile(r"rewards/(?:(.+)/mean|([^/]+))")
# Trainers of preferences log these, and they are no scores of rollouts.
_PREFERENCE_KEYS = {"chosen", "rejected", "accuracies", "margins"}


@dataclass(frozen=True)
class Logged:
    """Means over the `steps` optimizer steps since the record before. `None` is "not logged".

    Attributes:
        steps: 0 for an evaluation, and for the last look at a run.
        rewards: The mean of each reward function, unweighted.
        tied: The share of groups whose rewards are all equal.
        truncated: The share of completions that hit the length limit.
        tool_calls: Calls for each rollout. `tool_failures` is the share of them that failed.
    """

    steps: int = 0
    reward: float | None = None
    reward_std: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    tied: float | None = None
    length: float | None = None
    longest: float | None = None
    truncated: float | None = None
    entropy: float | None = None
    kl: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    sampler_gap: float | None = None
    tool_calls: float | None = None
    tool_failures: float | None = None
    eval_reward: float | None = None
    eval_reward_std: float | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, float], steps: int) -> "Logged":
        found: dict[str, Any] = {}
        for name, keys in _KEYS.items():
            for key in keys:
                if key in row:
                    found[name] = row[key] if not abs(row[key]) > _HUGE else math.copysign(math.inf, row[key])
                    break
        rewards = reward_means(row)
        if "reward" not in found and rewards:
            found["reward"] = sum(rewards.values())
        if "guard/tasks/mastered" in row:  # Routing has chosen the rows, so TRL's means say little of the policy.
            found |= {"reward": row.get("guard/reward/dataset"), "tied": None, "reward_std": None}
        return cls(steps, rewards=rewards, **found)

    def as_row(self) -> dict[str, float]:
        row = {keys[0]: value for name, keys in _KEYS.items() if (value := getattr(self, name)) is not None}
        return row | {f"rewards/{name}/mean": mean for name, mean in self.rewards.items()}


def reward_means(row: Mapping[str, float]) -> dict[str, float]:
    matches = (_REWARD_MEAN.fullmatch(key) for key in row if key.startswith("rewards/"))
    return {match[1] or match[2]: row[match[0]] for match in matches if match and match[2] not in _PREFERENCE_KEYS}


def evaluation_prefix(row: Mapping[str, Any]) -> str | None:
    """How an evaluation's keys start: `eval`, or `eval_NAME` for one of a dict of sets. `None` for any other row."""
    for ending in ("_runtime", "_loss", "_reward"):
        prefixes = [key.removesuffix(ending) for key in row if key.startswith("eval_") and key.endswith(ending)]
        prefixes = [prefix for prefix in prefixes if not prefix.startswith("eval_rewards/")]
        if prefixes:
            return min(prefixes, key=len)
    return None


def with_plain_evaluation_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row of one evaluation, with `eval_NAME_reward` and its like as `eval_reward`."""
    prefix = evaluation_prefix(row)
    if prefix is None:
        return dict(row)
    return {f"eval{key.removeprefix(prefix)}" if key.startswith(f"{prefix}_") else key: row[key] for key in row}


def numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among what was given to `Trainer.log`, tensors of one element included."""
    scalars = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in logs.items()}
    return {key: float(value) for key, value in scalars.items() if isinstance(value, Real)}


def with_current_names(row: Mapping[str, float]) -> dict[str, float]:
    """`row` under the keys that TRL logs today."""
    renamed = {old: _KEYS[name][0] for name in ("length", "longest", "truncated") for old in _KEYS[name][1:]}
    renamed |= {f"rewards/{name}": f"rewards/{name}/mean" for name in reward_means(row)}
    return {renamed.get(key, key): value for key, value in row.items()}
