"""Builds the batch that TRL trains on: choose prompts, generate, route, refill, and shape the advantages."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...core.records import Rollouts
from ...core.scores import finite_mean
from ...objective.advantages import outcome_advantages
from ...objective.kl import mean_kl_by_row
from ...routing.scheduler import Draw, UniformScheduler
from . import batches, scoring
from .batches import Batch
from .ranks import Ranks
from .rounds import Round, play_round
from .seams import installed_trl

if TYPE_CHECKING:
    from .guard import Guard

_NORMALISED_BY_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")


@dataclass
class Generation:
    batch: Batch  # this rank's rows, as handed to TRL
    rollouts: Rollouts
    last_round: Round
    metrics: dict[str, float] = field(default_factory=dict)


def assemble(guard: "Guard", rows: list[dict[str, Any]]) -> Generation:
    if guard.scheduler is not None:
        generation = _routed(guard, guard.scheduler)
    else:
        played = play_round(guard, rows, skip_scoring=False)
        generation = Generation(played.batch, played.rollouts, played)
        if guard.run.settings.kl_mode == "reward":
            size = played.rollouts.total.size
            played.batch[batches.ROW] = torch.arange(size, device=guard.ranks.device)[guard.ranks.my_part(size)]
            _set_advantages(guard, played.batch, played.rollouts, np.ones(len(played.rollouts.routes), bool))
    batch = generation.batch
    if batches.STEP_ADVANTAGES in batch:
        steps = guard.run.settings.step_reward_weight * batch.pop(batches.STEP_ADVANTAGES)
        batch["advantages"] = (batch["advantages"][:, None] + steps) * batches.loss_mask(batch)
    batch[batches.ROW] = torch.arange(len(batch["prompt_ids"]), device=guard.ranks.device)
    return generation


def _routed(guard: "Guard", scheduler: UniformScheduler) -> Generation:
    trainer, args, ranks = guard.trainer, guard.trainer.args, guard.ranks
    wanted = args.generation_batch_size // args.num_generations
    # Before 1.20, TRL works out vLLM's weights from its scores while it generates, so those cannot wait.
    defer = not (args.use_vllm and args.vllm_importance_sampling_correction and installed_trl() < (1, 20))
    scheduler.begin_batch(guard.step, [tool.__name__ for tool in trainer.tools])
    rounds: list[Round] = []
    live = 0
    while live < wanted and len(rounds) <= guard.run.settings.refill_rounds:
        # vLLM's server needs whole groups, as many on every rank.
        missing = min(wanted, ranks.count * math.ceil((wanted - live) / ranks.count))
        if not (draws := scheduler.draw(missing, ranks.count, refill=bool(rounds))):
            break
        played = play_round(guard, _my_rows(draws, args.num_generations, ranks), skip_scoring=defer)
        played.rollouts.kinds[:] = [draw.kind for draw in draws]
        played.rollouts.tasks[:] = [draw.name for draw in draws]
        scheduler.observe(draws, played.rollouts)
        live += int((played.rollouts.routes == "train").sum())
        rounds.append(played)

    rollouts = Rollouts.concatenate([played.rollouts for played in rounds])
    kept = rollouts.routes == "train"
    kept &= kept.cumsum() <= wanted
    batch = _live_rows(guard, rounds, kept)
    if defer and "old_per_token_logps" in batch:
        batch["old_per_token_logps"] = scoring.score(trainer, batch)
    if defer and "ref_per_token_logps" in batch:
        batch["ref_per_token_logps"] = scoring.score_reference(trainer, batch)
    _set_advantages(guard, batch, rollouts, kept)
    batch["num_items_in_batch"] = torch.tensor(int(rollouts.trained_tokens[kept].sum()), device=ranks.device)
    rows = len(batch["prompt_ids"])
    if args.loss_type in _NORMALISED_BY_ROWS or (args.loss_type == "bnpo" and rows == args.steps_per_generation):
        batch[batches.LOSS_WEIGHT] = torch.tensor(rows * ranks.count / max(kept.sum() * args.num_generations, 1))
    _log_task_rewards(guard, rollouts, len(rounds))
    metrics = {"routing/refill_rounds": len(rounds) - 1, "routing/filled": float(kept.sum() / wanted)}
    metrics |= {f"routing/{kind}_share": float(np.mean(rollouts.kinds == kind)) for kind in ("stage", "review")}
    return Generation(batch, rollouts, rounds[-1], metrics)


def _my_rows(draws: Sequence[Draw], group_size: int, ranks: Ranks) -> list[dict[str, Any]]:
    # A stage may add a column, and TRL expects all rows to have the same ones.
    columns = dict.fromkeys(column for draw in draws for column in draw.row)
    rows = [draw.row for draw in draws for _ in range(group_size)]
    return [columns | copy.deepcopy(row) for row in rows[ranks.my_part(len(rows))]]


def _live_rows(guard: "Guard", rounds: list[Round], kept: np.ndarray) -> Batch:
    """The kept rows, spread evenly over ranks and micro-batches, with masked copies where some fall short."""
    ranks, args, pad_id = guard.ranks, guard.trainer.args, guard.trainer._tokenizer.pad_token_id
    owner = np.concatenate([np.arange(ranks.count).repeat(r.rollouts.total.size // ranks.count) for r in rounds])
    is_live, mine = kept.repeat(args.num_generations), owner == ranks.index
    pool = batches.concatenate([played.batch for played in rounds], pad_id)
    pool.setdefault("tool_mask", torch.ones_like(pool["completion_mask"]))
    pool[batches.ROW] = torch.from_numpy(np.flatnonzero(mine)).to(ranks.device)

    counts = np.bincount(owner[is_live], minlength=ranks.count)
    size = args.steps_per_generation * max(math.ceil(counts.sum() / ranks.count / args.steps_per_generation), 1)
    own = np.flatnonzero(is_live[mine]).tolist()
    parts = [batches.select(pool, own[:size])] if own else []
    if (counts > size).any():
        surplus = batches.moved_to(batches.select(pool, own[size:]), "cpu") if own[size:] else None
        spare = batches.concatenate([part for part in ranks.objects(surplus) if part], pad_id)
        room = np.maximum(size - counts, 0)
        start = room[: ranks.index].sum()
        if taken := list(range(len(spare["prompt_ids"])))[start : start + room[ranks.index]]:
            parts.append(batches.moved_to(batches.select(spare, taken), ranks.device))
    if short := size - sum(len(part["prompt_ids"]) for part in parts):
        shortest = int(np.concatenate([played.rollouts.lengths.ravel() for played in rounds])[mine].argmin())
        filler = batches.select(pool, [shortest] * short)
        parts.append(filler | {"tool_mask": torch.zeros_like(filler["tool_mask"])})
    return batches.concatenate(parts, pad_id)


def _set_advantages(guard: "Guard", batch: Batch, rollouts: Rollouts, kept: np.ndarray) -> None:
    """Normalise over the kept groups alone. `batch[ROW]` says which of all ranks' rollouts each row is."""
    trainer, settings = guard.trainer, guard.run.settings
    penalty = np.zeros(rollouts.total.shape)
    if settings.kl_mode == "reward":
        logps = batch["old_per_token_logps"] if "old_per_token_logps" in batch else scoring.score(trainer, batch)
        kl = mean_kl_by_row(logps, batch["ref_per_token_logps"], batches.loss_mask(batch), settings.kl_clamp)
        by_rollout = kl.new_zeros(penalty.size).index_add(0, batch[batches.ROW], kl)
        penalty = trainer.beta * guard.ranks.reduce({"kl": by_rollout})["kl"].reshape(penalty.shape)
    advantages = np.zeros(penalty.shape, np.float32)
    advantages[kept] = outcome_advantages(
        rollouts.rewards[kept],
        guard.run.reward_weights,
        penalty[kept],
        trainer.scale_rewards,
        trainer.multi_objective_aggregation,
    )
    batch["advantages"] = torch.from_numpy(advantages.ravel()).to(guard.ranks.device)[batch[batches.ROW]]
    logged = trainer._logs["advantages"]
    for back in range(1, min(len(logged), advantages.size) + 1):
        logged[-back] = float(advantages.flat[-back])


def _log_task_rewards(guard: "Guard", rollouts: Rollouts, rounds: int) -> None:
    """TRL logged a mean for each round, stages included. Replace those by one mean over the real tasks."""
    real, logged = rollouts.kinds != "stage", guard.trainer._metrics["train"]
    series = {f"rewards/{name}/mean": rollouts.rewards[..., i] for i, name in enumerate(guard.run.reward_names)}
    for key, values in (series | {"reward": rollouts.total}).items():
        mean = finite_mean(values[real])
        logged[key][-rounds:] = [math.nan if mean is None else mean]
