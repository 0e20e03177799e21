"""The rows and tokens of a batch that show its gap between sampler and trainer, for experiments and reports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..monitor.snapshot import TokenRow, WorstToken
from ..ratio.logps import audit_ratio, compared
from ..routing import batches
from ..routing.batches import SAMPLER_LOGPS, TRAINER_LOGPS, Batch

_WORST_TOKENS = 8
_PROFILED_TOKENS = 250_000
_CONTEXT_TOKENS = 12
_SHOWN_TOKENS = 1024
_SHOWN_PROMPT_TOKENS = 256
PROBED_ROWS = 8  # that an experiment scores again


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
