"""Keeps the latest successes of each task that has stages, and trains on one again when a group of that task has none.

GRPO uses a rare success once, and a group with no success has no gradient. So on a real model the updates for other
tasks wear a hard step away faster than it is found. This is self-imitation (Oh et al., arXiv 1806.05635).
Every rank keeps the same successes.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from . import batches
from .batches import Batch, padded

_KEPT_FOR_A_TASK = 8
_KEPT_IN_ALL = 256
_MOST_USES = 16  # A task that stays stuck would else learn a few rows by heart.
WEIGHT = 0.5  # of a solution's, which is about that of a group's only success


@dataclass(frozen=True)
class RolloutIds:
    """One rollout, with no padding. `is_own` is 0 for the tokens of tools' replies."""

    prompt: list[int]
    completion: list[int]
    is_own: list[int]

    def cut_to(self, length: int) -> "RolloutIds":
        return replace(self, completion=self.completion[:length], is_own=self.is_own[:length])


@dataclass
class Success:
    task: int  # its key
    ids: RolloutIds
    uses: int = 0


class Rehearsal:
    def __init__(self) -> None:
        self._successes: list[Success] = []  # oldest first

    def keep(self, task: int, ids: RolloutIds) -> None:
        self._successes.append(Success(task, ids))
        of_the_task = self._of(task)
        if len(of_the_task) > _KEPT_FOR_A_TASK:
            self._successes.remove(of_the_task[0])
        del self._successes[:-_KEPT_IN_ALL]

    def take(self, tasks: Sequence[int]) -> list[RolloutIds]:
        """Return a success for each of the tasks that has one: the newest of those that were used least."""
        taken = []
        for task in tasks:
            success = min(reversed(self._of(task)), key=lambda success: success.uses, default=None)
            if success is None:
                continue
            taken.append(success.ids)
            success.uses += 1
            if success.uses == _MOST_USES:
                self._successes.remove(success)
        return taken

    def state_dict(self) -> list[dict[str, Any]]:
        """It holds prompts and completions, so it must not go into a checkpoint."""
        return [asdict(success) for success in self._successes]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self._successes = [Success(each["task"], RolloutIds(**each["ids"]), each["uses"]) for each in state]

    def _of(self, task: int) -> list[Success]:
        return [success for success in self._successes if success.task == task]


def as_batch(successes: Sequence[RolloutIds], pad_id: int, rank: int, rank_count: int) -> Batch:
    """Return this rank's share. Every rank must pass as many rows, so masked copies fill them up."""
    masked = replace(successes[0], is_own=[0] * len(successes[0].is_own))
    mine = [*successes, *[masked] * (-len(successes) % rank_count)][rank::rank_count]
    return batches.padded_prompts([ids.prompt for ids in mine], pad_id) | {
        "completion_ids": padded([ids.completion for ids in mine], pad_id),
        "completion_mask": padded([[1] * len(ids.completion) for ids in mine]),
        "tool_mask": padded([ids.is_own for ids in mine]),
        batches.IS_REHEARSED: torch.ones(len(mine), dtype=torch.bool),
    }
