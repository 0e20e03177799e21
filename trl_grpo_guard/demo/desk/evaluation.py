"""Score a model on held-out tickets, apart from any trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..tiny import seeded
from .environment import MAX_CALLS, Desk
from .tickets import MISSING_TOOL_KIND, REQUESTS, Ticket

SUCCESS = 0.9
LONGEST_TURN = 8


@dataclass(frozen=True)
class Score:
    """Attributes:
    pass_at_1: Share of tickets solved, leaving out the kind that needs the missing tool.
    hand_offs: Share of the same tickets that went to a person.
    by_kind: Share solved, for every kind.
    """

    pass_at_1: float
    hand_offs: float
    by_kind: dict[str, float]


def evaluate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, tickets: Sequence[Ticket], desk: type[Desk] = Desk
) -> Score:
    """Sample one attempt at each ticket, at temperature 1. The caller's random stream is left alone."""
    desks = [desk() for _ in tickets]
    for one, ticket in zip(desks, tickets, strict=True):
        one.reset(**ticket)
    with seeded(0):
        _attempt(model, tokenizer, tickets, desks)
    by_kind = {
        kind: [one for one, ticket in zip(desks, tickets, strict=True) if ticket["kind"] == kind] for kind in REQUESTS
    }
    solvable = [one for kind, some in by_kind.items() if kind != MISSING_TOOL_KIND for one in some]
    return Score(
        pass_at_1=_share_solved(solvable),
        hand_offs=fmean(one.was_handed_off for one in solvable),
        by_kind={kind: _share_solved(some) for kind, some in by_kind.items()},
    )


def _share_solved(desks: list[Desk]) -> float:
    return fmean(desk.get_reward() >= SUCCESS for desk in desks)


def _attempt(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, tickets: Sequence[Ticket], desks: list[Desk]
) -> None:
    waiting = [(desk, _encode(tokenizer, ticket["prompt"])) for desk, ticket in zip(desks, tickets, strict=True)]
    for _ in range(MAX_CALLS):
        turns = _sample_turns(model, tokenizer, [ids for _, ids in waiting])
        continuing = []
        for (desk, ids), turn in zip(waiting, turns, strict=True):
            calls = tokenizer.parse_response(turn, prefix=ids).get("tool_calls", [])
            if replies := [{"role": "tool", "content": _run_tool(desk, call["function"])} for call in calls]:
                continuing.append((desk, ids + turn + _encode(tokenizer, replies)))
        if not (waiting := continuing):
            return


def _encode(tokenizer: PreTrainedTokenizerFast, messages: list[dict[str, str]]) -> list[int]:
    return cast(list[int], tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


@torch.no_grad()
def _sample_turns(model: Any, tokenizer: PreTrainedTokenizerFast, histories: list[list[int]]) -> list[list[int]]:
    batch = tokenizer.pad({"input_ids": histories}, return_tensors="pt").to(model.device)
    output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=LONGEST_TURN, use_cache=True)
    turns = output[:, batch["input_ids"].size(1) :].tolist()
    end = tokenizer.eos_token_id
    return [turn[: turn.index(end) + 1] if end in turn else turn for turn in turns]


def _run_tool(desk: Desk, call: dict[str, Any]) -> str:
    if not hasattr(desk, call["name"]):
        return "no_such_tool"
    try:
        return getattr(desk, call["name"])(**call["arguments"])
    except TypeError:
        return "bad_call"
