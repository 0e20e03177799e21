"""Notes what passes through TRL while it generates and scores one round of this rank's rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from . import functions
from .isolation import swapped


@dataclass
class Tape:
    capture: bool = False  # record the log-probs of `generate`
    skip_scoring: bool = False  # leave out TRL's passes through the policy and the reference
    grade: Callable[[dict[str, Any]], None] | None = None  # called in place of the reward functions
    errors: list[str] | None = None  # where given, a reward function's exception is put here and not raised
    generated: tuple[Any, ...] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    rewards: np.ndarray | None = None  # (groups, rollouts, functions) of all ranks, NaN where unscored
    non_finite: np.ndarray | None = None

    @property
    def is_scoring(self) -> bool:
        return self.generated is not None and not self.arguments

    def generate(self, generate: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self.generated = output = generate(*args, **kwargs)
        # TRL must not see captured log-probs: `off_policy_mask_threshold` would use them, and training would change.
        return (*output[:4], None, *output[5:]) if self.capture else output

    def score_rewards(self, trainer: Any, calculate: Callable[..., torch.Tensor], *call: Any) -> torch.Tensor:
        """Run `_calculate_rewards`, and return rewards in which what is not finite is unscored."""
        self.arguments = functions.reward_arguments(trainer, *call)
        count = len(trainer.reward_funcs)
        if self.grade is not None:
            self.grade(self.arguments)
            rows = len(call[0]) * trainer.accelerator.num_processes
            return torch.zeros(rows, count, device=trainer.accelerator.device)
        with swapped(trainer, reward_funcs=functions.with_nan_as_inf(trainer.reward_funcs, self.errors)):
            rewards = calculate(*call)
        group_size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        grouped = rewards.detach().cpu().numpy().astype(float).reshape(-1, group_size, count)
        self.non_finite = np.isinf(grouped)
        # Dropping only the one reward would count it as 0, which may be the best score. So its whole rollout goes,
        # unless the function scored none of the group, where 0 ranks nothing.
        ranks_rollouts = self.non_finite & np.isfinite(grouped).any(axis=1, keepdims=True)
        unscored = self.non_finite | ranks_rollouts.any(axis=2, keepdims=True)
        self.rewards = np.where(unscored, np.nan, grouped)
        if not unscored.any():
            return rewards
        return rewards.masked_fill(torch.from_numpy(unscored).view(rewards.shape).to(rewards.device), math.nan)
