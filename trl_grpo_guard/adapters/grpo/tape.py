"""Notes what passes through TRL while it generates and scores one round of this rank's rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from trl import GRPOTrainer

from ...audit.masks import as_list
from . import functions
from .isolation import swapped

T = TypeVar("T")


@dataclass(frozen=True)
class Generated:
    """What TRL's `_generate` returned for this rank's rows, before any reward function could change it."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    masks: list[list[int]] | None  # 1 on the model's own tokens
    logps: list[list[float | None]] | None
    extra_fields: dict[str, Any]

    @classmethod
    def of(cls, output: tuple[Any, ...]) -> "Generated":
        def copied(rows: Any) -> Any:
            return None if rows is None else [as_list(row) for row in rows]

        return cls(copied(output[0]), copied(output[1]), copied(output[2]), copied(output[4]), output[-3])


@dataclass
class Tape:
    group_size: int
    capture: bool = False  # record the log-probs of `generate`
    skip_scoring: bool = False  # leave out TRL's passes through the policy and the reference
    grade: Callable[[dict[str, Any]], None] | None = None  # called in place of the reward functions
    errors: list[str] | None = None  # where given, a reward function's exception is put here and not raised
    errors_of_the_guard: list[Exception] | None = None  # the same for those of the taps, so that TRL can finish
    generated: Generated | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    rewards: np.ndarray | None = None  # (groups, rollouts, functions) of all ranks, NaN where unscored
    seconds: list[float] = field(default_factory=list)  # that each reward function took
    non_finite: np.ndarray | None = None

    @property
    def is_scoring(self) -> bool:
        return self.generated is not None and not self.arguments

    def note(self, tap: Callable[[], T]) -> T | None:
        try:
            return tap()
        except Exception as error:
            if self.errors_of_the_guard is None:
                raise
            self.errors_of_the_guard[:] = self.errors_of_the_guard or [error]
            return None

    def generate(self, generate: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output = generate(*args, **kwargs)
        self.generated = self.note(lambda: Generated.of(output))
        # TRL must not see captured log-probs: `off_policy_mask_threshold` would use them, and training would change.
        return (*output[:4], None, *output[5:]) if self.capture else output

    def score_rewards(self, trainer: GRPOTrainer, calculate: Callable[..., torch.Tensor], *call: Any) -> torch.Tensor:
        """Run `_calculate_rewards`, and return rewards in which what is not finite is unscored."""
        self.arguments = self.note(lambda: functions.reward_arguments(trainer, *call)) or {}
        count = len(trainer.reward_funcs)
        if self.grade is not None:
            self.grade(self.arguments)
            rows = len(call[0]) * trainer.accelerator.num_processes
            return torch.zeros(rows, count, device=trainer.accelerator.device)
        self.seconds = [0.0] * count
        marking = self.note(lambda: functions.marking_failures(trainer.reward_funcs, self.seconds, self.errors))
        with swapped(trainer, reward_funcs=marking or trainer.reward_funcs):
            rewards = calculate(*call)
        scored = self.note(lambda: self._without_the_unscored(trainer, rewards))
        return rewards.masked_fill(rewards.isinf(), math.nan) if scored is None else scored

    def _without_the_unscored(self, trainer: GRPOTrainer, rewards: torch.Tensor) -> torch.Tensor:
        grouped = rewards.detach().cpu().numpy().astype(float).reshape(-1, self.group_size, rewards.size(1))
        self.non_finite = np.isposinf(grouped)
        # Dropping only the one reward would count it as 0, which may be the best score. So its whole rollout goes,
        # unless the function scored none of the group or has no weight, where 0 ranks nothing.
        ranks_rollouts = self.non_finite & np.isfinite(grouped).any(axis=1, keepdims=True)
        spoils = (ranks_rollouts | np.isneginf(grouped)) & (np.array(trainer.reward_weights.tolist()) != 0)
        unscored = np.isinf(grouped) | spoils.any(axis=2, keepdims=True)
        self.rewards = np.where(unscored, np.nan, grouped)
        if not unscored.any():
            return rewards
        return rewards.masked_fill(torch.from_numpy(unscored).view(rewards.shape).to(rewards.device), math.nan)
