"""What the token ids of each rollout show."""

import math
from collections.abc import Collection
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ...audit.masks import trailing_padding, unmasked_replies
from ...audit.rows import is_of_another_row, question_of
from ...core.errors import InputError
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
    prompt_length: int
    ends_early: bool
    logp: float
    of_another_row: bool
    first_dropped: int
    last_dropped: int
    own_answer: float = math.nan
    answer_luck: float = math.nan


def inspect_rows(
    trainer: TappedTrainer,
    facts: RunFacts,
    generated: Generated,
    width: int,
    prompts: list[Any],
    earlier: Collection[Any],
) -> tuple[list[RowFacts], list[list[int]], np.ndarray]:
    """Each row's facts, its mask of model tokens, and the sampler's log-probs, NaN where not to be compared.

    `prompts` are those of the rows, and `earlier` those of the round before.
    """
    pad_id, bos_id = trainer._pad_id, trainer._tokenizer.bos_token_id
    ends = {*trainer.eos_token_ids, pad_id}
    stop_ids = set(trainer._stop_ids.tolist())
    logps, is_users = generated.logps, facts.sampler == "rollout_func"
    # Zeros throughout are a placeholder for log-probs that the rollout code does not have.
    if logps is not None and is_users and not any(any(row) for row in logps):
        logps = None
    if logps is None and facts.settings.sampler_correction:
        raise InputError("sampler_correction needs the sampler's log-probs, and rollout_func returned none.")

    unmasked = generated.masks is None and is_users
    replies = unmasked_replies(generated.extra_fields, generated.completion_ids, logps) if unmasked else None
    misplaced = _misplaced(trainer, generated, prompts, earlier) if is_users else [False] * len(prompts)
    # A response parser reads the ids, special tokens and all.
    is_parsed = not isinstance(prompts[0], str) and getattr(trainer._tokenizer, "response_template", None) is not None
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
        hidden = set() if is_parsed or not facts.dropped_tokens else facts.dropped_tokens.keys() & compress(ids, mask)
        rows.append(
            RowFacts(
                length=sum(mask),
                truncated=truncated,
                prompt_hash=hash_of(prompt),
                completion_hash=hash_of(ids),
                trained=trained * sum(mask),
                padding=trained * sum(mask[end:]),
                foreign=trained * len(foreign),
                double_bos=prompt[:2] == [bos_id, bos_id],
                prompt_length=len(prompt),
                ends_early=is_users and truncated and len(ids) < (facts.max_completion_length or 0),
                logp=math.nan if row_logps is None else float(sampler[row, :end][np.array(mask[:end], bool)].sum()),
                of_another_row=misplaced[row],
                first_dropped=min(hidden, default=-1),
                last_dropped=max(hidden, default=-1),
            )
        )
    return rows, masks, sampler


def _misplaced(
    trainer: TappedTrainer, generated: Generated, prompts: list[Any], earlier: Collection[Any]
) -> list[bool]:
    own = list(map(question_of, prompts))
    questions = {*own, *map(question_of, earlier)}

    @cache
    def is_misplaced(ids: tuple[int, ...], question: str) -> bool:
        return is_of_another_row(str(trainer._tokenizer.decode(list(ids))), question, questions)

    return [is_misplaced(tuple(ids), question) for ids, question in zip(generated.prompt_ids, own, strict=True)]


def hash_of(ids: list[int]) -> int:
    return hash(tuple(map(int, ids))) % _HASH_RANGE  # Unlike that of text, it is the same in every process.
