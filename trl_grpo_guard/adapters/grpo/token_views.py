"""An audited batch as text, for findings and reporters."""

import math
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...audit.tokens import audit_ratio
from ...core.snapshot import TokenRow, WorstToken
from ...engine import batches
from ...engine.batches import SAMPLER_LOGPS, TRAINER_LOGPS, Batch
from .probe import compared_mask, telling_rows

_CONTEXT_TOKENS = 12
_SHOWN_TOKENS = 1024
_SHOWN_PROMPT_TOKENS = 256


def gap_profile(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> tuple[dict[str, Any], list[WorstToken]]:
    """The gap by position, probability and turn, and the worst tokens."""
    if not compared_mask(batch).any():
        return {}, []
    audit = audit_ratio(batch[TRAINER_LOGPS], batch[SAMPLER_LOGPS], batches.loss_mask(batch))
    worst = []
    for row, position in audit.worst:
        ids = _prompt_ids(batch, row) + batch["completion_ids"][row, : position + 1].tolist()
        context, token = tokenizer.batch_decode([ids[-_CONTEXT_TOKENS - 1 : -1], ids[-1:]])
        sampler, trainer = (float(batch[key][row, position]) for key in (SAMPLER_LOGPS, TRAINER_LOGPS))
        worst.append(WorstToken(row, position, context, token, sampler, trainer))
    profile = {
        "gap_by_position": audit.by_position,
        "gap_by_probability": audit.by_probability,
        "gap_by_turn": audit.by_turn,
    }
    return profile, worst


def token_rows(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> list[TokenRow]:
    batch = batches.moved_to(telling_rows(batch), "cpu")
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
