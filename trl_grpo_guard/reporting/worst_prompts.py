"""The prompts whose rollouts earned least in the latest stored steps."""

import math
from dataclasses import dataclass, field

from .runs import StoredRun

_LATEST_STEPS = 50


@dataclass
class PromptScore:
    prompt: str
    task: str
    rewards: list[float] = field(default_factory=list)
    groups: set[tuple[int, int]] = field(default_factory=set)  # step, and group within it

    @property
    def mean_reward(self) -> float:
        return sum(self.rewards) / len(self.rewards)


def worst_prompts(run: StoredRun) -> list[PromptScore]:
    """Worst first, and of equals the one seen most. None where all earn the same.

    Unscored rollouts, stages and abandoned steps do not count.
    """
    scores: dict[str, PromptScore] = {}
    for key in sorted(key for key in run.rollouts if not key.rollback)[-_LATEST_STEPS:]:
        stored = run.rollouts[key]()
        for row in stored.rows if stored else []:
            if math.isfinite(row["reward"]) and row.get("kind") != "stage":
                score = scores.setdefault(row["prompt"], PromptScore(row["prompt"], row.get("task", "")))
                score.rewards.append(row["reward"])
                score.groups.add((key.step, row["group"]))
    if len({score.mean_reward for score in scores.values()}) < 2:
        return []
    return sorted(scores.values(), key=lambda score: (score.mean_reward, -len(score.groups)))
