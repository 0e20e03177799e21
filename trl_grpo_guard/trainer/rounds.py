"""One round of generation by TRL, and what the guard notes about it on the way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from trl.trainer.utils import get_callable_name

from ..audit.masks import as_list, stray_mask, trailing_padding
from ..monitor.runner import attempt
from ..objective.steps import (
    STEP_SUMMARY,
    Steps,
    checked_steps,
    group_step_statistics,
    step_advantages,
    summarize_steps,
)
from ..records import Rollouts
from ..routing.groups import route_groups, weighted_total
from . import batches, functions
from .isolation import own_randomness, swapped
from .seams import missing_seam

if TYPE_CHECKING:
    from .guard import Guard

_HASH_RANGE = 2**52  # Facts travel as float64.
_FACTS = (
    "lengths",
    "truncated",
    "trained_tokens",
    "padding_tokens",
    "foreign_tokens",
    "double_bos",
    "prompt_hashes",
    "completion_hashes",
)


@dataclass
class Tape:
    """Filled in by the trainer's overrides while TRL generates and scores this rank's rows."""

    capture: bool = False  # record the log-probs of `generate`
    skip_scoring: bool = False  # leave out TRL's passes through the policy and the reference
    grade: Callable[[dict[str, Any]], None] | None = None  # called in place of the reward functions
    generated: tuple[Any, ...] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    returned_nan: np.ndarray = field(default_factory=lambda: np.zeros(0))
    rewards: np.ndarray | None = None  # of all ranks, as the functions returned them

    @property
    def is_scoring(self) -> bool:
        return self.generated is not None and not self.arguments

    def score_rewards(self, trainer: Any, calculate: Callable[..., torch.Tensor], *call: Any) -> torch.Tensor:
        """Run TRL's `_calculate_rewards`, and return rewards in which a row with an infinite one is unscored."""
        self.arguments = functions.reward_arguments(trainer, *call)
        rows, count = len(call[0]), len(trainer.reward_funcs)
        if self.grade is not None:
            self.grade(self.arguments)
            return torch.zeros(rows * trainer.accelerator.num_processes, count, device=trainer.accelerator.device)
        self.returned_nan = np.zeros((rows, count), bool)
        with swapped(trainer, reward_funcs=functions.noting_nan(trainer.reward_funcs, self.returned_nan)):
            rewards = calculate(*call)
        self.rewards = rewards.cpu().numpy().astype(float)
        # Dropping only the one reward would count it as 0, and could turn −inf into the best score.
        return rewards.masked_fill(rewards.isinf().any(dim=1, keepdim=True), math.nan)


@dataclass
class Round:
    batch: batches.Batch  # this rank's rows
    rollouts: Rollouts  # all ranks'
    arguments: dict[str, Any]  # what this rank's reward functions were given


def play_round(guard: "Guard", rows: list[dict[str, Any]], skip_scoring: bool) -> Round:
    trainer, settings = guard.trainer, guard.run.settings
    tape = Tape(capture=guard.needs_sampler_logps and guard.run.sampler == "generate", skip_scoring=skip_scoring)
    batch = trainer._roll_out(rows, tape)
    if tape.generated is None or tape.rewards is None:
        raise missing_seam("it no longer generates through _generate and _calculate_rewards")

    facts, masks, sampler_logps = _inspect_rows(guard, tape.generated, batch["completion_ids"].size(1))
    steps = _step_rewards(guard, tape.arguments, masks)
    behaviors, error = _behaviors(guard, tape.arguments)
    parts = [facts, np.full((len(rows), 1), error is not None), tape.returned_nan, behaviors]
    parts.append(np.array([summarize_steps(row) if row else [0] * STEP_SUMMARY for row in steps]))
    table = guard.ranks.stack(np.hstack(parts).astype(float))
    table = table.reshape(-1, trainer.num_generations, table.shape[1])
    facts, failed, returned_nan, behaviors, summaries = np.split(table, np.cumsum([p.shape[1] for p in parts[:-1]]), 2)
    if failed.any():
        guard.fail("behavior_funcs", next(filter(None, guard.ranks.objects(error))))

    raw = tape.rewards.reshape(returned_nan.shape)
    rewards = np.where(np.isinf(raw).any(axis=2, keepdims=True), np.nan, raw)
    total = weighted_total(rewards, guard.run.reward_weights)
    score = total if guard.success_column is None else rewards[..., guard.success_column]
    step_mean, step_std, steps_differ = group_step_statistics(summaries)
    least_std = settings.min_group_std if settings.group_routing else 0
    steps_vary = steps_differ & (step_std > 0) & (step_std >= least_std) & (settings.step_reward_weight > 0)
    columns = dict(zip(_FACTS, np.moveaxis(facts, 2, 0), strict=True))
    rollouts = Rollouts(
        rewards=rewards,
        total=total,
        score=score,
        behaviors=behaviors,
        # TRL has already gathered the text, for its table of completions.
        prompts=list(trainer._logs["prompt"])[-total.size :],
        completions=list(trainer._logs["completion"])[-total.size :],
        routes=route_groups(total, score, steps_vary, settings),
        kinds=np.full(len(total), "fresh", object),
        tasks=[""] * len(total),
        non_finite=np.isinf(raw) | (returned_nan > 0),
        steps_vary=steps_vary,
        **columns | {name: columns[name] > 0 for name in ("truncated", "double_bos")},
    )

    if guard.needs_sampler_logps:
        batch[batches.SAMPLER_LOGPS] = torch.from_numpy(sampler_logps).to(guard.ranks.device)
    if guard.extensions.step_reward_funcs:
        groups = np.arange(total.size)[guard.ranks.my_part(total.size)] // trainer.num_generations
        width = sampler_logps.shape[1]
        credit = [step_advantages(row, step_mean[g], step_std[g], width) for row, g in zip(steps, groups, strict=True)]
        credit_tensor = torch.tensor(np.stack(credit) * steps_vary[groups, None], dtype=torch.float32)
        batch[batches.STEP_ADVANTAGES] = credit_tensor.to(guard.ranks.device)
    return Round(batch, rollouts, tape.arguments)


def _inspect_rows(guard: "Guard", generated: tuple[Any, ...], width: int) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Each row's facts, its mask of model tokens, and the sampler's log-probs, NaN where not to be compared."""
    trainer = guard.trainer
    prompt_ids, completion_ids, tool_masks, _, logps = generated[:5]
    pad_id, bos_id = trainer._tokenizer.pad_token_id, trainer._tokenizer.bos_token_id
    ends = {*trainer.eos_token_ids, pad_id}
    stop_ids = {*trainer.eos_token_ids, *np.ravel((trainer.args.generation_kwargs or {}).get("eos_token_id") or [])}
    own_masks = stray_mask(generated[-3], completion_ids) if tool_masks is None else None
    # Zeros throughout are a placeholder for log-probs that the rollout code does not have.
    if logps is not None and guard.run.sampler == "rollout_func" and not any(any(row) for row in logps):
        logps = None
    if logps is None and guard.run.settings.sampler_correction:
        raise ValueError("sampler_correction needs the sampler's log-probs, and rollout_func returned none.")

    facts, masks, sampler = [], [], np.full((len(completion_ids), width), np.nan, np.float32)
    for row, (prompt, ids) in enumerate(zip(map(as_list, prompt_ids), map(as_list, completion_ids), strict=True)):
        mask = [1] * len(ids) if tool_masks is None else as_list(tool_masks[row])
        row_logps = None if logps is None else as_list(logps[row])
        truncated = ids[-1] not in ends
        trained = 0 if truncated and trainer.mask_truncated_completions else 1
        end = len(ids) - trailing_padding(ids, row_logps, pad_id, stop_ids)
        foreign = [index for index in range(end) if not own_masks[row][index]] if own_masks else []
        if row_logps is not None:
            sampler[row, :end] = np.array(row_logps[:end], np.float32)
            sampler[row, foreign] = np.nan
        masks.append(mask)
        counts = [sum(mask), truncated, trained * sum(mask), trained * sum(mask[end:]), trained * len(foreign)]
        facts.append([*counts, prompt[:2] == [bos_id, bos_id], _hash(prompt), _hash(ids)])
    return np.array(facts, float), masks, sampler


def _hash(ids: list[Any]) -> int:
    return hash(tuple(map(int, ids))) % _HASH_RANGE  # Unlike that of text, it is the same in every process.


def _step_rewards(guard: "Guard", arguments: dict[str, Any], masks: list[Any]) -> list[Steps]:
    steps: list[Steps] = [[] for _ in masks]
    arguments = arguments | {"model_masks": masks, "tokenizer": guard.trainer._tokenizer}
    for function in guard.extensions.step_reward_funcs:
        output = functions.call(guard.trainer, function, arguments)
        for row, more in zip(steps, checked_steps(output, get_callable_name(function), masks), strict=True):
            row += more
    return steps


def _behaviors(guard: "Guard", arguments: dict[str, Any]) -> tuple[np.ndarray, str | None]:
    watched = guard.extensions.behavior_funcs
    unknown = np.full((len(arguments["prompts"]), len(watched)), np.nan)
    if not watched or "behavior_funcs" in guard.monitor.switched_off:
        return unknown, None
    with own_randomness(guard.ranks.device):
        scores, error = attempt(lambda: [functions.call_for_scores(guard.trainer, f, arguments) for f in watched])
    return (unknown if error else np.stack(scores, axis=1)), error
