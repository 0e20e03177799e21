"""Builds the batch that is trained on: choose prompts, generate, route, refill, and shape the advantages."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..monitor.records import RunFacts
from ..monitor.rollouts import Rollouts, is_correct
from ..objective.advantages import outcome_advantages
from ..objective.loss import log_ratio_by_row
from ..stats.totals import Totals
from . import batches
from .batches import Batch
from .scheduler import Draw, Scheduler

_NORMALISED_BY_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
# The loss is never normalised by less than this share of a batch, or a group or two would move the weights the most.
_SMALLEST_BATCH = 0.5


@dataclass
class Round:
    batch: Batch  # this rank's rows
    rollouts: Rollouts  # all ranks'
    arguments: dict[str, Any]  # what this rank's reward functions were given
    seconds: list[float]  # that each of them took
    rollout_fields: tuple[str, ...] = ()  # those of the arguments that `rollout_func` returned


@dataclass
class Generation:
    batch: Batch  # this rank's rows, as handed to the trainer
    rollouts: Rollouts
    rounds: list[Round]
    origins: np.ndarray  # for each row of the batch, its place among all ranks' rollouts
    advantages: np.ndarray | None = None  # (G, N), where they are not the trainer's own
    metrics: dict[str, float] = field(default_factory=dict)


class Policy(Protocol):
    """What is needed of a trainer."""

    @property
    def pad_id(self) -> int: ...

    @property
    def beta(self) -> float: ...

    @property
    def tool_names(self) -> list[str]: ...

    @property
    def can_score_later(self) -> bool:
        """Whether the passes through the policy and the reference can wait until the live rows are known."""

    def collate(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What the trainer's loader would make of these rows."""

    def roll_out(self, rows: list[dict[str, Any]], skip_scoring: bool) -> Round: ...

    def score(self, batch: Batch) -> Tensor: ...

    def score_reference(self, batch: Batch) -> Tensor: ...

    def select(self, batch: Batch, rows: Sequence[int]) -> Batch: ...


class Ranks(Protocol):
    count: int
    index: int
    device: torch.device

    def my_part(self, rows: int) -> slice: ...

    def stack(self, rows: np.ndarray) -> np.ndarray: ...

    def objects(self, value: Any) -> list[Any]: ...

    def reduce(self, totals: Totals) -> dict[str, Any]: ...


@dataclass
class Assembler:
    policy: Policy
    ranks: Ranks
    facts: RunFacts
    scheduler: Scheduler | None
    groups: int  # in one generation, over all ranks
    group_size: int

    def assemble(self, rows: list[dict[str, Any]], step: int) -> Generation:
        """`rows` are the trainer's own choice, which routing replaces."""
        if self.scheduler is None:
            return self.as_given(self.policy.roll_out(rows, skip_scoring=False))
        return self._finished(self._routed(self.scheduler, step))

    def _finished(self, generation: Generation) -> Generation:
        batch = generation.batch
        if batches.STEP_ADVANTAGES in batch:
            steps = self.facts.settings.step_reward_weight * batch.pop(batches.STEP_ADVANTAGES)
            batch["advantages"] = (batch["advantages"].reshape(len(steps), -1) + steps) * batches.loss_mask(batch)
        batch[batches.ROW] = torch.arange(len(batch["prompt_ids"]), device=self.ranks.device)
        return generation

    def as_given(self, played: Round) -> Generation:
        """The trainer's own batch, with no routing."""
        size = played.rollouts.total.size
        generation = Generation(played.batch, played.rollouts, [played], np.arange(size)[self.ranks.my_part(size)])
        if self.facts.settings.kl_mode == "reward":
            played.batch[batches.ROW] = torch.from_numpy(generation.origins).to(self.ranks.device)
            self._set_advantages(generation, np.ones(len(played.rollouts.routes), bool))
        return self._finished(generation)

    def _routed(self, scheduler: Scheduler, step: int) -> Generation:
        policy, ranks, objective = self.policy, self.ranks, self.facts.objective
        scheduler.begin_batch(step, policy.tool_names)
        rounds, kept, draws = self._play_until_full(scheduler)
        rollouts = Rollouts.concatenate([played.rollouts for played in rounds])
        kept &= kept.cumsum() <= self.groups
        batch = self._live_rows(rounds, kept)
        if policy.can_score_later and "old_per_token_logps" in batch:
            batch["old_per_token_logps"] = policy.score(batch)
        if policy.can_score_later and "ref_per_token_logps" in batch:
            batch["ref_per_token_logps"] = policy.score_reference(batch)
        metrics = {"routing/refill_rounds": len(rounds) - 1, "routing/filled": float(kept.sum() / self.groups)}
        metrics |= {f"routing/{kind}_share": float(np.mean(rollouts.kinds == kind)) for kind in ("stage", "review")}
        generation = Generation(batch, rollouts, rounds, batch[batches.ROW].cpu().numpy(), metrics=metrics)
        self._set_advantages(generation, kept & (rollouts.routes == "train"))
        # These two take one advantage for a whole completion.
        if objective.importance_sampling_level != "sequence" and objective.loss_type != "vespo":
            self._credit_what_stages_score(generation, kept & [draw.is_scored_in_part for draw in draws])

        assert rollouts.tokens is not None
        batch["num_items_in_batch"] = torch.tensor(int(rollouts.tokens.trained[kept].sum()), device=ranks.device)
        rows, loss_type = len(batch["prompt_ids"]), objective.loss_type
        weight = min(kept.sum() / self.groups / _SMALLEST_BATCH, 1.0) or 1.0
        if loss_type in _NORMALISED_BY_ROWS or (loss_type == "bnpo" and rows == objective.steps_per_generation):
            weight *= rows * ranks.count / max(kept.sum() * self.group_size, 1)
        batch[batches.LOSS_WEIGHT] = torch.tensor(weight)
        return generation

    def _play_until_full(self, scheduler: Scheduler) -> tuple[list[Round], np.ndarray, list[Draw]]:
        """The rounds, which of their groups belong in the loss, and each group's prompt."""
        rounds: list[Round] = []
        drawn: list[Draw] = []
        kept, ranks = np.zeros(0, bool), self.ranks.count
        while (live := kept.sum()) < self.groups and len(rounds) <= self.facts.settings.refill_rounds:
            # vLLM's server needs whole groups, as many on every rank.
            missing = min(self.groups, ranks * math.ceil((self.groups - live) / ranks))
            if not (draws := scheduler.draw(missing, ranks, refill=bool(rounds))):
                break
            played = self.policy.roll_out(self._my_rows(draws), skip_scoring=self.policy.can_score_later)
            played.rollouts.kinds[:] = [draw.kind for draw in draws]
            played.rollouts.tasks[:] = [draw.name for draw in draws]
            played.rollouts.stages = [draw.about_stage for draw in draws]
            played.rollouts.routes = scheduler.observe(draws, played.rollouts)
            routes, keeps_kl = played.rollouts.routes, np.array([draw.keeps_kl for draw in draws])
            kept = np.append(kept, (routes == "train") | (keeps_kl & (routes == "unsolved")))
            rounds.append(played)
            drawn += draws
        return rounds, kept, drawn

    def _my_rows(self, draws: Sequence[Draw]) -> list[dict[str, Any]]:
        # A stage may add a column, and the trainer expects all rows to have the same ones.
        columns = dict.fromkeys(column for draw in draws for column in draw.row)
        rows = [draw.row for draw in draws for _ in range(self.group_size)]
        return self.policy.collate([columns | copy.deepcopy(row) for row in rows[self.ranks.my_part(len(rows))]])

    def _live_rows(self, rounds: list[Round], kept: np.ndarray) -> Batch:
        """The kept rows, spread evenly over ranks and micro-batches, with masked copies where some fall short."""
        ranks, select, pad_id = self.ranks, self.policy.select, self.policy.pad_id
        owner = np.concatenate([np.arange(ranks.count).repeat(r.rollouts.total.size // ranks.count) for r in rounds])
        is_live, mine = kept.repeat(self.group_size), owner == ranks.index
        pool = batches.concatenate([played.batch for played in rounds], pad_id)
        pool.setdefault("tool_mask", torch.ones_like(pool["completion_mask"]))
        pool[batches.ROW] = torch.from_numpy(np.flatnonzero(mine)).to(ranks.device)

        counts, micro_batches = (
            np.bincount(owner[is_live], minlength=ranks.count),
            self.facts.objective.steps_per_generation,
        )
        size = micro_batches * max(math.ceil(counts.sum() / ranks.count / micro_batches), 1)
        own = np.flatnonzero(is_live[mine]).tolist()
        parts = [select(pool, own[:size])] if own else []
        if (counts > size).any():
            surplus = batches.moved_to(select(pool, own[size:]), "cpu") if own[size:] else None
            spare = batches.concatenate([part for part in ranks.objects(surplus) if part], pad_id)
            room = np.maximum(size - counts, 0)
            start = room[: ranks.index].sum()
            if taken := list(range(len(spare["prompt_ids"])))[start : start + room[ranks.index]]:
                parts.append(batches.moved_to(select(spare, taken), ranks.device))
        if short := size - sum(len(part["prompt_ids"]) for part in parts):
            shortest = int(np.concatenate([played.rollouts.lengths.ravel() for played in rounds])[mine].argmin())
            filler = select(pool, [shortest] * short)
            parts.append(filler | {"tool_mask": torch.zeros_like(filler["tool_mask"])})
        return batches.concatenate(parts, pad_id)

    def _credit_what_stages_score(self, generation: Generation, stages: np.ndarray) -> None:
        """Where the start of a stage's completions tells right from wrong, the rest gets only the KL term."""
        batch, rollouts, size = generation.batch, generation.rollouts, self.group_size
        correct = is_correct(rollouts.score, self.facts.settings)
        # If the correct ones differ in reward, something scores what follows their shared start.
        groups = [
            group
            for group in np.flatnonzero(stages & (rollouts.routes == "train")).tolist()
            if correct[group].any()
            and np.isfinite(rollouts.score[group]).all()
            and np.ptp(rollouts.total[group, correct[group]]) <= self.facts.settings.min_group_std
        ]
        if not groups:
            return
        rows = zip(generation.origins.tolist(), batch["completion_ids"], batch["completion_mask"].bool(), strict=True)
        mine = {row: ids[mask].tolist() for row, ids, mask in rows if row // size in groups}
        completions = {row: ids for part in self.ranks.objects(mine) for row, ids in part.items()}
        width = batch["completion_ids"].size(1)
        lengths = torch.full((len(stages),), width)
        for group in groups:
            ids = [completions[group * size + place] for place in range(size)]
            lengths[group] = deciding_length(ids, correct[group].tolist()) or width
        is_scored = torch.arange(width) < lengths[generation.origins // size, None]
        batch["advantages"] = batch["advantages"][:, None] * is_scored.to(self.ranks.device)

    def _set_advantages(self, generation: Generation, kept: np.ndarray) -> None:
        """Normalise over the kept groups alone. `batch[ROW]` says which of all ranks' rollouts each row is."""
        batch, rollouts, facts = generation.batch, generation.rollouts, self.facts
        penalty = np.zeros(rollouts.total.shape)
        if facts.settings.kl_mode == "reward":
            logps = batch["old_per_token_logps"] if "old_per_token_logps" in batch else self.policy.score(batch)
            kl = log_ratio_by_row(
                logps, batch["ref_per_token_logps"], batches.loss_mask(batch), facts.settings.kl_clamp
            )
            by_rollout = kl.new_zeros(penalty.size).index_add(0, batch[batches.ROW], kl)
            penalty = self.policy.beta * self.ranks.reduce(Totals({"kl": by_rollout}))["kl"].reshape(penalty.shape)
        generation.advantages = advantages = np.zeros(penalty.shape, np.float32)
        advantages[kept] = outcome_advantages(
            rollouts.rewards[kept],
            facts.reward_weights,
            penalty[kept],
            facts.objective.scale_rewards,
            facts.objective.multi_objective_aggregation,
        )
        batch["advantages"] = torch.from_numpy(advantages.ravel()).to(self.ranks.device)[batch[batches.ROW]]


def deciding_length(completions: Sequence[Sequence[int]], is_correct: Sequence[bool]) -> int | None:
    """The length of the shortest start that all correct completions share, and no wrong one does.

    `None` where there is no such start, as when a stage can be solved in many ways. A lone success shows nothing,
    since every completion has a start of its own.
    """
    right = [ids for ids, correct in zip(completions, is_correct, strict=True) if correct]
    wrong = [ids for ids, correct in zip(completions, is_correct, strict=True) if not correct]
    if len(right) < 2 or not wrong:
        return None
    length = 1 + max(_shared_length(right[0], ids) for ids in wrong)
    return length if all(_shared_length(right[0], ids) >= length for ids in right) else None


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((place for place, (one, other) in enumerate(pairs) if one != other), len(pairs))
