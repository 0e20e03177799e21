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
from . import batches, rehearsal
from .batches import Batch, Collectives, rounded_up, shared_length
from .rehearsal import Rehearsal, RolloutIds
from .scheduler import Draw, Scheduler
from .teaching import Teacher, token_weight

_NORMALISED_BY_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
# The loss is never normalised by less than this share of a batch, or a group or two would move the weights the most.
_SMALLEST_BATCH = 0.5


@dataclass
class Round:
    """One call of the sampler and the rewards. A batch takes a first round, and one more for each refill."""

    batch: Batch  # this rank's rows
    rollouts: Rollouts  # all ranks'
    arguments: dict[str, Any]  # what this rank's reward functions were given
    rollout_fields: tuple[str, ...] = ()  # those of the arguments that `rollout_func` returned
    has_other_rows: bool = False  # The trainer has filtered or replaced the rows that it generated.


@dataclass
class Generation:
    """The batch that is trained on, and the rounds that it was built from."""

    batch: Batch  # this rank's rows, as handed to the trainer
    rollouts: Rollouts
    rounds: list[Round]
    origins: np.ndarray  # for each row of the batch, its place among all ranks' rollouts
    advantages: np.ndarray | None = None  # (G, N), where they are not the trainer's own
    metrics: dict[str, float] = field(default_factory=dict)
    solutions: Batch | None = None  # this rank's, to be taught in the same update


class Policy(Protocol):
    """What is needed of a trainer."""

    @property
    def pad_id(self) -> int: ...

    @property
    def beta(self) -> float: ...

    @property
    def can_score_later(self) -> bool:
        """Whether the passes through the policy and the reference can wait until the kept rows are known."""

    def collate(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What the trainer's loader would make of these rows."""

    def roll_out(self, rows: list[dict[str, Any]], skip_scoring: bool) -> Round: ...

    def score(self, batch: Batch) -> Tensor: ...

    def score_reference(self, batch: Batch) -> Tensor: ...

    def select(self, batch: Batch, rows: Sequence[int]) -> Batch: ...


@dataclass
class Assembler:
    """Builds each batch. With no scheduler it keeps the trainer's own rows."""

    policy: Policy
    ranks: Collectives
    facts: RunFacts
    scheduler: Scheduler | None
    groups: int  # in one generation, over all ranks
    group_size: int
    teacher: Teacher | None = None
    rehearsal: Rehearsal = field(default_factory=Rehearsal)

    def assemble(self, rows: list[dict[str, Any]], step: int) -> Generation:
        """Generate a batch. `rows` are the trainer's own choice, which routing replaces."""
        if self.scheduler is None:
            return self.as_given(self.policy.roll_out(rows, skip_scoring=False))
        return self._finished(self._routed(self.scheduler, step))

    def as_given(self, played: Round) -> Generation:
        """Return the trainer's own batch, with no routing."""
        size = played.rollouts.total.size
        origins = np.arange(size)[self.ranks.my_part(size)]
        generation = Generation(played.batch, played.rollouts, [played], origins)
        if self.facts.settings.kl_mode == "reward":
            self._set_advantages(generation, np.ones(len(played.rollouts.routes), bool))
        return self._finished(generation)

    def _routed(self, scheduler: Scheduler, step: int) -> Generation:
        """Generate until the batch is full, and build it from the groups that have signal."""
        policy = self.policy
        # Between batches of solutions, the few that are sampled must show whether the real task has come within reach.
        scheduler.begin_batch(
            step, self.facts.tool_names, real_only=self.teacher is not None and self.teacher.is_working
        )
        rounds, draws = self._generate_until_full(scheduler)
        rollouts = Rollouts.concatenate([played.rollouts for played in rounds])
        kept = rollouts.routes == "train"
        kept &= kept.cumsum() <= self.groups  # A refill may bring more than were missing.

        batch = self._kept_rows(rounds, kept)
        if not kept.any() and "ref_per_token_logps" in batch:
            # All is masked, so the reference's pass is saved. With this in its place, no KL estimate overflows.
            batch["ref_per_token_logps"] = torch.full_like(batch["ref_per_token_logps"], -1e4)
        if kept.any() and policy.can_score_later:
            if "old_per_token_logps" in batch:
                batch["old_per_token_logps"] = policy.score(batch)
            if "ref_per_token_logps" in batch:
                batch["ref_per_token_logps"] = policy.score_reference(batch)
        metrics = {
            "routing/refill_rounds": len(rounds) - 1,
            "routing/filled": float(kept.sum() / self.groups),
            "routing/stage_share": float(np.mean(rollouts.kinds == "stage")),
            "routing/review_share": float(np.mean(rollouts.kinds == "review")),
        }
        generation = Generation(batch, rollouts, rounds, batch[batches.ROW].cpu().numpy(), metrics=metrics)
        if self.teacher is not None:
            generation.solutions = self.teacher.beside_sampling(draws, rollouts)

        self._set_advantages(generation, kept)
        if self.facts.has_stages and not self.facts.has_images:
            self._rehearse(generation, draws, kept, step)
        # These two take one advantage for a whole completion.
        if self.facts.objective.importance_sampling_level != "sequence" and self.facts.objective.loss_type != "vespo":
            self._credit_what_stages_score(generation, kept & [draw.is_scored_in_part for draw in draws])

        assert rollouts.tokens is not None
        batch["num_items_in_batch"] = torch.tensor(int(rollouts.tokens.trained[kept].sum()), device=self.ranks.device)
        batch[batches.LOSS_WEIGHT] = torch.tensor(self._loss_weight(kept.sum(), len(batch["prompt_ids"])))
        return generation

    def _finished(self, generation: Generation) -> Generation:
        """Add the advantages of step rewards, and number this rank's rows from 0."""
        batch = generation.batch
        if batches.STEP_ADVANTAGES in batch:
            steps = self.facts.settings.step_reward_weight * batch.pop(batches.STEP_ADVANTAGES)
            batch["advantages"] = (batch["advantages"].reshape(len(steps), -1) + steps) * batches.loss_mask(batch)
        batch[batches.ROW] = torch.arange(len(batch["prompt_ids"]), device=self.ranks.device)
        return generation

    def _generate_until_full(self, scheduler: Scheduler) -> tuple[list[Round], list[Draw]]:
        """Return the rounds, and the prompt of each of their groups. A group that is taught fills a place too."""
        rounds: list[Round] = []
        all_draws: list[Draw] = []
        missing = self.groups
        teacher = self.teacher
        while missing > 0 and len(rounds) <= self.facts.settings.refill_rounds:
            # vLLM's server needs whole groups, as many on every rank.
            count = min(self.groups, rounded_up(missing, self.ranks.count))
            draws = scheduler.draw(count, self.ranks.count, refill=bool(rounds))
            if not draws:
                break
            played = self.policy.roll_out(self._my_rows(draws), skip_scoring=self.policy.can_score_later)
            rounds.append(played)
            all_draws += draws
            rollouts = played.rollouts
            rollouts.kinds[:] = [draw.kind for draw in draws]
            rollouts.tasks[:] = [draw.name for draw in draws]
            rollouts.stages = [draw.about_stage for draw in draws]
            rollouts.routes = scheduler.observe(draws, rollouts, teacher.improving_tasks if teacher else ())
            is_of_use = rollouts.routes == "train"
            if teacher is not None:
                teacher.observe(rollouts)
                if teacher.skips_sampling:  # Solutions fill the batch.
                    break
                is_of_use |= teacher.needs_its_solution(draws, rollouts)
            missing -= int(is_of_use.sum())
        return rounds, all_draws

    def _my_rows(self, draws: Sequence[Draw]) -> list[dict[str, Any]]:
        # A stage may add a column, and the trainer expects all rows to have the same ones.
        columns = dict.fromkeys(column for draw in draws for column in draw.row)
        rows = [draw.row for draw in draws for _ in range(self.group_size)]
        return self.policy.collate([columns | copy.deepcopy(row) for row in rows[self.ranks.my_part(len(rows))]])

    def _kept_rows(self, rounds: list[Round], kept: np.ndarray) -> Batch:
        """Return this rank's share of the kept groups' rows. `batch[ROW]` is each one's place among all rollouts.

        Every rank must train on as many rows, in whole micro-batches. So one that has too many hands some to the
        others, and one that still has too few adds masked copies.
        """
        ranks = self.ranks
        select = self.policy.select
        rank_of = np.concatenate([np.arange(ranks.count).repeat(r.rollouts.total.size // ranks.count) for r in rounds])
        is_mine = rank_of == ranks.index
        is_kept = kept.repeat(self.group_size)
        pool = batches.concatenate([played.batch for played in rounds], self.policy.pad_id)
        pool.setdefault("tool_mask", torch.ones_like(pool["completion_mask"]))
        pool[batches.ROW] = torch.from_numpy(np.flatnonzero(is_mine)).to(ranks.device)

        counts = np.bincount(rank_of[is_kept], minlength=ranks.count)
        micro_batches = self.facts.objective.steps_per_generation
        size = micro_batches * max(math.ceil(counts.sum() / ranks.count / micro_batches), 1)
        own = np.flatnonzero(is_kept[is_mine]).tolist()
        parts = [select(pool, own[:size])] if own else []

        if (counts > size).any():
            surplus = batches.moved_to(select(pool, own[size:]), "cpu") if len(own) > size else None
            spare = batches.concatenate([part for part in ranks.objects(surplus) if part], self.policy.pad_id)
            room = np.maximum(size - counts, 0)
            start = room[: ranks.index].sum()
            taken = list(range(start, min(start + room[ranks.index], len(spare["prompt_ids"]))))
            if taken:
                parts.append(batches.moved_to(select(spare, taken), ranks.device))

        missing = size - sum(len(part["prompt_ids"]) for part in parts)
        if missing:
            lengths = np.concatenate([played.rollouts.lengths.ravel() for played in rounds])
            filler = select(pool, [int(lengths[is_mine].argmin())] * missing)
            parts.append(filler | {"tool_mask": torch.zeros_like(filler["tool_mask"])})
        return batches.concatenate(parts, self.policy.pad_id)

    def _set_advantages(self, generation: Generation, trained: np.ndarray) -> None:
        """Work out the advantages over the `trained` groups alone. The others get 0."""
        batch, rollouts = generation.batch, generation.rollouts
        origins = torch.from_numpy(generation.origins).to(self.ranks.device)
        penalty = np.zeros(rollouts.total.shape)
        if self.facts.settings.kl_mode == "reward":
            logps = batch["old_per_token_logps"] if "old_per_token_logps" in batch else self.policy.score(batch)
            mask = batches.loss_mask(batch)
            kl = log_ratio_by_row(logps, batch["ref_per_token_logps"], mask, self.facts.settings.kl_clamp)
            by_rollout = kl.new_zeros(penalty.size).index_add(0, origins, kl)
            penalty = self.policy.beta * self.ranks.reduce(Totals({"kl": by_rollout}))["kl"].reshape(penalty.shape)
        advantages = np.zeros(penalty.shape, np.float32)
        advantages[trained] = outcome_advantages(
            rollouts.rewards[trained],
            self.facts.reward_weights,
            penalty[trained],
            self.facts.objective.scale_rewards,
            self.facts.objective.multi_objective_aggregation,
        )
        generation.advantages = advantages
        batch["advantages"] = torch.from_numpy(advantages.ravel()).to(self.ranks.device)[origins]

    def _credit_what_stages_score(self, generation: Generation, stages: np.ndarray) -> None:
        """Where the start of a stage's completions tells right from wrong, give the rest no advantage.

        A stage often scores only that start. The rest would share the advantage by chance, and the policy would grow
        sure of wrong steps before any stage had scored them.
        """
        batch, rollouts = generation.batch, generation.rollouts
        correct = is_correct(rollouts.score, self.facts.settings)
        # If the correct ones differ in reward, something scores what follows their shared start.
        groups = [
            group
            for group in np.flatnonzero(stages).tolist()
            if correct[group].any()
            and np.isfinite(rollouts.score[group]).all()
            and np.ptp(rollouts.total[group, correct[group]]) <= self.facts.settings.min_group_std
        ]
        if not groups:
            return
        width = batch["completion_ids"].size(1)
        lengths = torch.full((len(stages),), width)
        for group, rows in self._gathered(generation, groups).items():
            lengths[group] = deciding_length([ids.completion for ids in rows], correct[group].tolist()) or width
        is_scored = torch.arange(width) < lengths[generation.origins // self.group_size, None]
        batch["advantages"] = batch["advantages"][:, None] * is_scored.to(self.ranks.device)

    def _rehearse(self, generation: Generation, draws: Sequence[Draw], trained: np.ndarray, step: int) -> None:
        """For each group that has no success, train on an earlier one of its task. Then keep this batch's."""
        rollouts, ranks = generation.rollouts, self.ranks
        correct = is_correct(rollouts.score, self.facts.settings)
        has_stages = np.array([draw.has_stages for draw in draws])
        # The rate is steered by steps that hold only fresh rollouts, so it needs some.
        is_for_steering = self.facts.settings.adaptive_learning_rate and step % 2
        successes = []
        if generation.solutions is None and not is_for_steering:
            failed = has_stages & (rollouts.routes == "unsolved") & ~correct.any(axis=1)
            tasks = [draw.key for draw, has_failed in zip(draws, failed, strict=True) if has_failed]
            successes = self.rehearsal.take(tasks[: self.groups])
        if successes:
            batch = rehearsal.as_batch(successes, self.policy.pad_id, ranks.index, ranks.count)
            weight = token_weight(self.facts, self.groups, max(rollouts.lengths.mean(), 1), ranks.count)
            batch[batches.SOLUTION_WEIGHT] = torch.tensor(rehearsal.WEIGHT * float(weight))
            generation.solutions = batches.moved_to(batch, ranks.device)
        generation.metrics["routing/rehearsed"] = len(successes)

        groups = np.flatnonzero(trained & has_stages & correct.any(axis=1)).tolist()
        for group, rows in self._gathered(generation, groups).items():
            best = rows[int(np.where(correct[group], rollouts.total[group], -np.inf).argmax())]
            if draws[group].is_scored_in_part:  # What follows the place where the failures leave it may be wrong.
                failures = [ids for ids, is_right in zip(rows, correct[group], strict=True) if not is_right]
                shared = [shared_length(best.completion, ids.completion) for ids in failures]
                best = best.cut_to(1 + max(shared, default=-1))
            if best.prompt and any(best.is_own):
                self.rehearsal.keep(draws[group].key, best)

    def _gathered(self, generation: Generation, groups: list[int]) -> dict[int, list[RolloutIds]]:
        """Return the tokens of each rollout of these kept groups, from whichever rank has it."""
        if not groups:
            return {}
        batch, size = generation.batch, self.group_size
        mine = []
        for row, origin in enumerate(generation.origins.tolist()):
            if origin // size in groups:
                is_token = batch["completion_mask"][row].bool()
                prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
                completion, is_own = (batch[key][row][is_token].tolist() for key in ("completion_ids", "tool_mask"))
                mine.append((origin, RolloutIds(prompt, completion, is_own)))
        gathered = [each for part in self.ranks.objects(mine) for each in part]
        by_origin = dict(sorted(gathered, key=lambda each: any(each[1].is_own)))  # A masked copy gives way to its row.
        return {group: [by_origin[group * size + place] for place in range(size)] for group in groups}

    def _loss_weight(self, kept_groups: np.integer, rows: int) -> float:
        """Return what the loss is multiplied by. `rows` are this rank's, with its masked copies."""
        objective = self.facts.objective
        weight = weight_of_batch(float(kept_groups / self.groups))
        # BNPO divides by each micro-batch's tokens, which with one row to a micro-batch is a mean over rows too.
        is_bnpo_by_rows = objective.loss_type == "bnpo" and rows == objective.steps_per_generation
        if objective.loss_type in _NORMALISED_BY_ROWS or is_bnpo_by_rows:  # TRL would count the masked copies.
            weight *= rows * self.ranks.count / max(kept_groups * self.group_size, 1)
        return weight


def weight_of_batch(filled: float) -> float:
    """Return what the loss of a batch counts for, where that share of its groups has signal."""
    return min(filled / _SMALLEST_BATCH, 1.0) if filled else 1.0


def deciding_length(completions: Sequence[Sequence[int]], is_correct: Sequence[bool]) -> int | None:
    """Return the length of the shortest start that all correct completions share, and no wrong one does.

    `None` where there is no such start, as when a stage can be solved in many ways. A lone success shows nothing,
    since every completion has a start of its own.
    """
    right = [ids for ids, correct in zip(completions, is_correct, strict=True) if correct]
    wrong = [ids for ids, correct in zip(completions, is_correct, strict=True) if not correct]
    if len(right) < 2 or not wrong:
        return None
    length = 1 + max(shared_length(right[0], ids) for ids in wrong)
    return length if all(shared_length(right[0], ids) >= length for ids in right) else None
