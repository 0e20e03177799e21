"""What the benchmarks need of the demo's desk: its settings, a quicker tokenizer, and a score on held-out tickets."""

import json
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from statistics import fmean
from typing import Any, cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from trl_grpo_guard.demo.desk import REQUESTS, Desk, Ticket
from trl_grpo_guard.demo.long_desk import Score
from trl_grpo_guard.demo.tiny import seeded

MISSING_TOOL_KIND = "address"
MAX_CALLS = 6
ROLLOUTS: dict[str, Any] = {"max_completion_length": 40, "max_tool_calling_iterations": MAX_CALLS}
ROUTING: dict[str, Any] = {"group_routing": True, "task_column": "kind", "hint_column": "solution"}
SUCCESS = 0.9
LONGEST_TURN = 8


class CachingTokenizer(PreTrainedTokenizerFast):
    """The desk's tokenizer, with the same results in less time.

    With a model this small, rendering tool schemas and templates costs more than generating. Its format uses no
    schemas, and the same few messages recur.
    """

    CACHE_SIZE = 20_000

    # Not set in __init__: transformers rebuilds the vocabulary of a subclass that has one.
    @cached_property
    def _cache(self) -> dict[str, Any]:
        return {}

    def apply_chat_template(self, conversation: Any, tools: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._cached(super().apply_chat_template, conversation, **kwargs)

    def parse_response(self, response: Any, prefix: Any = None, tools: Any = None) -> Any:
        # Every prefix ends where the agent's turn begins, so it adds nothing.
        return self._cached(super().parse_response, response, prefix="")

    def _cached(self, method: Any, subject: Any, **kwargs: Any) -> Any:
        key = json.dumps([method.__name__, subject, kwargs])
        if key not in self._cache:
            if len(self._cache) >= self.CACHE_SIZE:
                self._cache.clear()
            self._cache[key] = method(subject, **kwargs)
        return deepcopy(self._cache[key])


def evaluate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, tickets: Sequence[Ticket], desk: type[Desk] = Desk
) -> Score:
    """Sample one attempt at each ticket, at temperature 1. The caller's random stream is left alone.

    Only `by_kind` counts the kind that needs the missing tool.
    """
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
