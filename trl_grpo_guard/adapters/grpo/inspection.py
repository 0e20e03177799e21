"""What the token ids of each rollout show."""

from typing import Any, NamedTuple, cast

import numpy as np

from ...audit.masks import trailing_padding, unmasked_replies
from ...core.facts import RunFacts
from .tape import Generated
from .tapped import TappedTrainer

_HASH_RANGE = 2**52  # Facts travel between ranks as float64.


class RowFacts(NamedTuple):
    """One rollout's entries in the arrays of `Rollouts` and `TokenFacts`."""

    length: int
    truncated: bool
    prompt_hash: int
    completion_hash: int
    trained: int
    padding: int
    foreign: int
    double_bos: bool


def inspect_rows(
    trainer: TappedTrainer, facts: RunFacts, generated: Generated, width: int
) -> tuple[list[RowFacts], list[list[int]], np.ndarray]:
    """Each row's facts, its mask of model tokens, and the sampler's log-probs, NaN where not to be compared."""
    pad_id, bos_id = trainer._pad_id, trainer._tokenizer.bos_token_id
    ends = {*trainer.eos_token_ids, pad_id}
    given = cast(dict[str, Any], trainer.args.generation_kwargs or {})
    stop_ids = {*trainer.eos_token_ids, *np.ravel(given.get("eos_token_id") or [])}
    logps, is_users = generated.logps, facts.sampler == "rollout_func"
    # Zeros throughout are a placeholder for log-probs that the rollout code does not have.
    if logps is not None and is_users and not any(any(row) for row in logps):
        logps = None
    if logps is None and facts.settings.sampler_correction:
        raise ValueError("sampler_correction needs the sampler's log-probs, and rollout_func returned none.")

    unmasked = generated.masks is None and is_users
    replies = unmasked_replies(generated.extra_fields, generated.completion_ids, logps) if unmasked else None
    rows, masks, sampler = [], [], np.full((len(generated.completion_ids), width), np.nan, np.float32)
    for row, (prompt, ids) in enumerate(zip(generated.prompt_ids, generated.completion_ids, strict=True)):
        mask = [1] * len(ids) if generated.masks is None else generated.masks[row]
        row_logps = None if logps is None else logps[row]
        truncated = ids[-1] not in ends
        trained = 0 if truncated and trainer.mask_truncated_completions else 1
        end = len(ids) - trailing_padding(ids, row_logps, pad_id, stop_ids)
        foreign = [index for index in replies[row] if index < end] if replies else []
        if row_logps is not None:
            sampler[row, :end] = np.array(row_logps[:end], np.float32)
            sampler[row, foreign] = np.nan
        masks.append(mask)
        rows.append(
            RowFacts(
                length=sum(mask),
                truncated=truncated,
                prompt_hash=_hash(prompt),
                completion_hash=_hash(ids),
                trained=trained * sum(mask),
                padding=trained * sum(mask[end:]),
                foreign=trained * len(foreign),
                double_bos=prompt[:2] == [bos_id, bos_id],
            )
        )
    return rows, masks, sampler


def _hash(ids: list[int]) -> int:
    return hash(tuple(map(int, ids))) % _HASH_RANGE  # Unlike that of text, it is the same in every process.
