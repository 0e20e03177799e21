"""One round of generation by TRL, and what the guard notes about it on the way."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from trl.trainer.utils import get_callable_name

from ...audit.masks import as_list, trailing_padding, unmasked_replies
from ...core.records import Rollouts
from ...engine.runner import attempt
from ...objective.steps import (
    STEP_SUMMARY,
    Steps,
    checked_steps,
    group_step_statistics,
    step_advantages,
    summarize_steps,
)
from ...routing.groups import route_groups, weighted_total
from . import batches, functions
from .isolation import own_randomness
from .seams import missing_seam
from .tape import Tape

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
class Round:
    batch: batches.Batch  # this rank's rows
    rollouts: Rollouts  # all ranks'
    arguments: dict[str, Any]  # what this rank's reward functions were given


def play_round(guard: "Guard", rows: list[dict[str, Any]], skip_scoring: bool) -> Round:
    trainer, settings = guard.trainer, guard.run.settings
    tape = Tape(capture=guard.needs_sampler_logps and guard.run.sampler == "generate", skip_scoring=skip_scoring)
    batch = trainer._roll_out(rows, tape)
    if tape.generated is None or tape.rewards is None or tape.non_finite is None:
        raise missing_seam("it no longer generates through _generate and _calculate_rewards")

    facts, masks, sampler_logps = _inspect_rows(guard, tape.generated, batch["completion_ids"].size(1))
    steps = _step_rewards(guard, tape.arguments, masks)
    behaviors, error = _behaviors(guard, tape.arguments)
    parts = [facts, np.full((len(rows), 1), error is not None), behaviors]
    parts.append(np.array([summarize_steps(row) if row else [0] * STEP_SUMMARY for row in steps]))
    table = guard.ranks.stack(np.hstack(parts).astype(float))
    table = table.reshape(-1, trainer.num_generations, table.shape[1])
    facts, failed, behaviors, summaries = np.split(table, np.cumsum([p.shape[1] for p in parts[:-1]]), 2)
    if failed.any():
        guard.fail("behavior_funcs", next(filter(None, guard.ranks.objects(error))))

    rewards = tape.rewards
    guard.run.reward_weights[:] = trainer.reward_weights.tolist()  # A callback may have changed them.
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
        non_finite=tape.non_finite,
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
    completion_ids = list(map(as_list, completion_ids))
    logps = None if logps is None else list(map(as_list, logps))
    # Zeros throughout are a placeholder for log-probs that the rollout code does not have.
    if logps is not None and guard.run.sampler == "rollout_func" and not any(any(row) for row in logps):
        logps = None
    if logps is None and guard.run.settings.sampler_correction:
        raise ValueError("sampler_correction needs the sampler's log-probs, and rollout_func returned none.")

    unmasked = tool_masks is None and guard.run.sampler == "rollout_func"
    replies = unmasked_replies(generated[-3], completion_ids, logps) if unmasked else None
    facts, masks, sampler = [], [], np.full((len(completion_ids), width), np.nan, np.float32)
    for row, (prompt, ids) in enumerate(zip(map(as_list, prompt_ids), completion_ids, strict=True)):
        mask = [1] * len(ids) if tool_masks is None else as_list(tool_masks[row])
        row_logps = None if logps is None else logps[row]
        truncated = ids[-1] not in ends
        trained = 0 if truncated and trainer.mask_truncated_completions else 1
        end = len(ids) - trailing_padding(ids, row_logps, pad_id, stop_ids)
        foreign = [index for index in replies[row] if index < end] if replies else []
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
