"""Regrouping the rows of micro-batches, and skipping their backward pass, where that leaves the gradient as it is."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..routing import batches
from ..routing.batches import Batch
from . import compat, scoring
from .compat import TRLTrainer
from .prefix_tree import sorted_rows

# These add up their rows, with a normaliser that is the same in every micro-batch. `bnpo` has one of its own in each.
_ADDS_UP_ROWS = {"grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"}
_LOSS_METHODS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


def has_only_trls_policy_terms(trainer: TRLTrainer) -> bool:
    """No entropy bonus, no auxiliary loss of experts, and nothing that a subclass may have added."""
    methods = [getattr(trainer, name, None) for name in _LOSS_METHODS]
    beneath_the_guard = [each.args[0] if isinstance(each, partial) and each.args else each for each in methods]
    are_trls = all(getattr(each, "__module__", "").startswith("trl.") for each in beneath_the_guard)
    return are_trls and not (trainer._entropy_bonus_enabled or trainer.aux_loss_enabled)


def regroup(
    trainer: TRLTrainer, micro_batches: list[Batch], count_positions: Callable[[np.ndarray, np.ndarray], int]
) -> None:
    """Bring the rows of each prompt together, among micro-batches that always train in the same optimizer step.

    Args:
        micro_batches: Those of one generation, as TRL has shuffled them. They are changed in place.
        count_positions: How many a pass would compute, given `text_of` its rows.
    """
    together = math.gcd(len(micro_batches), trainer.args.gradient_accumulation_steps)
    adds_up_rows = trainer.loss_type in _ADDS_UP_ROWS and trainer.top_entropy_quantile == 1
    # A subclass may work on each micro-batch as a whole, or keep a copy of the first.
    is_seen_by_a_subclass = any(
        compat.overriding_classes(type(trainer), name) or name in vars(trainer)
        for name in ("_prepare_inputs", "training_step")
    )
    is_exact = adds_up_rows and has_only_trls_policy_terms(trainer) and not is_seen_by_a_subclass
    if together == 1 or not is_exact or not all(map(has_only_text, micro_batches)):
        return
    for start in range(0, len(micro_batches), together):
        before = micro_batches[start : start + together]
        joined = batches.concatenate(before, trainer._pad_id)
        order, _ = sorted_rows(*text_of(joined))
        after = [scoring.select(joined, rows.tolist()) for rows in np.array_split(order, together)]
        old, new = (sum(count_positions(*text_of(batch)) for batch in each) for each in (before, after))
        if new < old:
            for batch, regrouped in zip(before, after, strict=True):
                batch.update(regrouped)


def has_only_text(batch: Batch) -> bool:
    given = {name for name, value in scoring.extra_inputs(batch).items() if value is not None}
    return given <= {"sampling_mask"}


def text_of(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The ids of prompts and completions, and which of them are no padding. It takes one read from the device."""
    parts = [
        torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], dim=1).long() for kind in ("ids", "mask")
    ]
    ids, mask = torch.stack(parts).cpu().numpy()
    return ids, mask.astype(bool)


def rows_with_advantage(batch: Batch) -> np.ndarray:
    """With no KL term, the gradient of every other row is zero."""
    mask = batches.loss_mask(batch)
    return (mask & (batches.advantages_of(batch, mask.size(1)) != 0)).any(dim=1).cpu().numpy()


def score_in_two_passes(
    score: Callable[..., tuple[Any, ...]], call: dict[str, Any], is_trained: np.ndarray, unwrapped: torch.nn.Module
) -> tuple[Any, ...]:
    """Return what TRL's scorer gives for `call`, with a backward pass only through the rows that are trained.

    The others are still scored, as TRL's metrics and the ratio audit count them. They go past DDP's wrapper, whose
    collectives would otherwise differ between ranks.
    """
    device = call["input_ids"].device

    def arguments_for(rows: np.ndarray) -> dict[str, Any]:
        index = torch.from_numpy(rows).to(device)
        return {name: value[index] if isinstance(value, Tensor) else value for name, value in call.items()}

    trained, others = np.flatnonzero(is_trained), np.flatnonzero(~is_trained)
    with torch.no_grad():
        without_gradient = score(**arguments_for(others) | {"model": unwrapped})
    if len(trained):
        order = torch.from_numpy(np.argsort(np.concatenate([trained, others]))).to(device)
        pairs = zip(score(**arguments_for(trained)), without_gradient, strict=True)
        return tuple(None if first is None else torch.cat([first, second])[order] for first, second in pairs)

    # Two tokens give every weight its gradient of zero, which Adam counts as a step, and other ranks wait for.
    ids = call["input_ids"][:1, -call["logits_to_keep"] - 1 :][:, :2]
    logps = score(call["model"], ids, torch.ones_like(ids), 1)[0]
    return without_gradient[0] + 0 * logps.sum(), *without_gradient[1:]
