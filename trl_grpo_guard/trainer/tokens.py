"""What token ids show: the facts of each rollout, and a compared batch as text for findings and reports."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..monitor.errors import InputError
from ..monitor.records import RunFacts
from ..monitor.snapshot import TokenRow, WorstToken
from ..ratio.rollout_output import as_list, is_of_another_row, question_of, trailing_padding, unmasked_replies
from ..ratio.tokens import audit_ratio, compared
from ..routing import batches
from ..routing.batches import SAMPLER_LOGPS, TRAINER_LOGPS, Batch
from . import compat
from .compat import TRLTrainer

_HASH_RANGE = 2**52  # Facts travel between ranks as float64.
_WORST_TOKENS = 8
_PROFILED_TOKENS = 250_000
_CONTEXT_TOKENS = 12
_SHOWN_TOKENS = 1024
_SHOWN_PROMPT_TOKENS = 256


PROBED_ROWS = 8  # that an experiment scores again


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

        places = (compat.PROMPT_IDS, compat.COMPLETION_IDS, compat.TOOL_MASK, compat.SAMPLER_LOGPS)
        prompt_ids, completion_ids, masks, logps = (copied(output[place]) for place in places)
        return cls(prompt_ids, completion_ids, masks, logps, compat.extra_fields(output))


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


def inspect_rows(
    trainer: TRLTrainer,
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
    misplaced = _misplaced(trainer._tokenizer, generated, prompts, earlier) if is_users else [False] * len(prompts)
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
    tokenizer: PreTrainedTokenizerBase, generated: Generated, prompts: list[Any], earlier: Collection[Any]
) -> list[bool]:
    own = list(map(question_of, prompts))
    questions = {*own, *map(question_of, earlier)}

    @cache
    def is_misplaced(ids: tuple[int, ...], question: str) -> bool:
        return is_of_another_row(str(tokenizer.decode(list(ids))), question, questions)

    return [is_misplaced(tuple(ids), question) for ids, question in zip(generated.prompt_ids, own, strict=True)]


def hash_of(ids: list[int]) -> int:
    return hash(tuple(map(int, ids))) % _HASH_RANGE  # Unlike that of text, it is the same in every process.


def compared_mask(batch: Batch) -> Tensor:
    return compared(batch[TRAINER_LOGPS], batch[SAMPLER_LOGPS], batches.loss_mask(batch))


def telling_numbers(batch: Batch) -> list[int]:
    """A few rows, spread from the largest gap to the smallest, so that a fault in only some rows shows by contrast."""
    mask = compared_mask(batch)
    gaps = torch.where(mask, batch[TRAINER_LOGPS] - batch[SAMPLER_LOGPS], 0.0).abs().sum(dim=1) / mask.sum(dim=1)
    sizes = gaps.nan_to_num(nan=-1.0).tolist()
    can_be_scored = [row for row, each in enumerate(batch.get(batches.CANDIDATES, sizes)) if each is not None]
    order = sorted(can_be_scored, key=lambda row: -sizes[row])
    count = min(PROBED_ROWS, len(order))
    usable = max(sum(sizes[row] >= 0 for row in order), count)
    return [order[index * usable // count] for index in range(count)]


@dataclass(frozen=True)
class WorstRows:
    """The rows that hold the tokens with the largest gaps, on the CPU."""

    rows: Batch
    numbers: list[int]  # in their batch

    @classmethod
    def of(cls, batch: Batch) -> "WorstRows":
        largest = _gaps(batch).amax(dim=1)
        numbers = largest.topk(min(_WORST_TOKENS, len(largest))).indices.tolist()
        return cls(_text_rows(batch, numbers), numbers)

    def tokens(self, tokenizer: PreTrainedTokenizerBase) -> list[WorstToken]:
        rows, gaps, worst = self.rows, _gaps(self.rows), []
        for place in gaps.flatten().topk(min(_WORST_TOKENS, int((gaps >= 0).sum()))).indices.tolist():
            row, position = divmod(place, gaps.size(1))
            ids = _prompt_ids(rows, row) + rows["completion_ids"][row, : position + 1].tolist()
            context, token = tokenizer.batch_decode([ids[-_CONTEXT_TOKENS - 1 : -1], ids[-1:]])
            sampler, trainer = (float(rows[key][row, position]) for key in (SAMPLER_LOGPS, TRAINER_LOGPS))
            worst.append(WorstToken(self.numbers[row], position, context, token, sampler, trainer))
        return worst


@dataclass(frozen=True)
class Audited:
    """As much of a compared batch as a snapshot shows. None of it is on the device."""

    shown: Batch
    worst: WorstRows
    totals: dict[str, Any]  # the ratio's sums over all ranks

    @classmethod
    def of(cls, batch: Batch, totals: dict[str, Any]) -> "Audited":
        return cls(_text_rows(batch, telling_numbers(batch)), WorstRows.of(batch), totals)


def gap_profile(batch: Batch) -> dict[str, Any]:
    """The gap by position, probability and turn. Other ranks wait, so a large batch gives only some of its rows."""
    count, width = batch[SAMPLER_LOGPS].shape
    rows = _text_rows(batch, range(0, count, math.ceil(count / max(_PROFILED_TOKENS // width, 1))))
    if not compared_mask(rows).any():
        return {}
    audit = audit_ratio(rows[TRAINER_LOGPS], rows[SAMPLER_LOGPS], batches.loss_mask(rows))
    return {
        "gap_by_position": audit.by_position,
        "gap_by_probability": audit.by_probability,
        "gap_by_turn": audit.by_turn,
    }


def token_rows(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> list[TokenRow]:
    trained = batches.loss_mask(batch)
    log_ratios = (batch[TRAINER_LOGPS] - batch[SAMPLER_LOGPS]).masked_fill(~compared_mask(batch), math.nan)
    rows = []
    for row in trained.any(dim=1).nonzero()[:, 0].tolist():
        length = min(int(batch["completion_mask"][row].sum()), _SHOWN_TOKENS)
        prompt = _prompt_ids(batch, row)[-_SHOWN_PROMPT_TOKENS:]
        rows.append(
            TokenRow(
                prompt=str(tokenizer.decode(prompt)),
                tokens=_pieces(prompt[-1], batch["completion_ids"][row, :length].tolist(), tokenizer),
                log_ratios=[None if math.isnan(value) else value for value in log_ratios[row, :length].tolist()],
                trained=trained[row, :length].tolist(),
            )
        )
    return rows


def _gaps(batch: Batch) -> Tensor:
    """Below 0 for a token that is not compared."""
    return torch.where(compared_mask(batch), (batch[TRAINER_LOGPS] - batch[SAMPLER_LOGPS]).abs(), -1.0)


def _text_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    index = torch.tensor(rows, dtype=torch.long)
    return {key: batch[key][index].cpu() for key in batches.TEXT if key in batch}


def _prompt_ids(batch: Batch, row: int) -> list[int]:
    return batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()


def _pieces(first: int, ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Decode each token after the one before it, because some tokenizers drop the space of a token decoded alone."""
    singles = tokenizer.batch_decode([[token] for token in [first, *ids]])
    pairs = tokenizer.batch_decode([list(pair) for pair in zip([first, *ids], ids, strict=False)])
    return [
        pair.removeprefix(before) if pair.startswith(before) else alone
        for pair, before, alone in zip(pairs, singles, singles[1:], strict=False)
    ]
