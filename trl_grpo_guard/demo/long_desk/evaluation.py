"""Score a model on held-out tickets, apart from any trainer."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ..desk.environment import SOLVED
from ..desk.evaluation import Score
from ..desk.tickets import Ticket
from ..tiny import seeded
from .tickets import MAX_COMPLETION_LENGTH, handed_off, settled


@torch.no_grad()
def evaluate(model: Any, tokenizer: PreTrainedTokenizerBase, tickets: Sequence[Ticket]) -> Score:
    """Sample one attempt at each ticket, at temperature 1. The caller's random stream is left alone."""
    batch = tokenizer([ticket["prompt"] for ticket in tickets], return_tensors="pt", padding=True).to(model.device)
    with seeded(0):
        output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=MAX_COMPLETION_LENGTH, use_cache=True)
    completions = tokenizer.batch_decode(output[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
    columns = {name: [ticket[name] for ticket in tickets] for name in ("solution", "calls_needed")}
    solved = [reward == SOLVED for reward in settled(completions, **columns)]
    by_kind = {
        kind: fmean(won for won, ticket in zip(solved, tickets, strict=True) if ticket["kind"] == kind)
        for kind in dict.fromkeys(ticket["kind"] for ticket in tickets)
    }
    return Score(fmean(solved), fmean(handed_off(completions)), by_kind)
