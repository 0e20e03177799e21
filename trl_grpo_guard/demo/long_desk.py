"""A desk with tickets of up to nine calls, so long that a clumsy clerk almost never gets one right by chance.

The agent writes all its calls in one turn, which makes a run several times cheaper than on the desk with tools.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerBase

from .desk import (
    AGENT,
    FAILED,
    HAND_OFF,
    HANDED_OFF,
    ORDERS,
    SOLVED,
    Ticket,
    clumsy_choice,
    orders_by_kind,
    split_tickets,
)
from .tiny import END, IGNORED, Example, seeded, warm_start, word_tokenizer

REQUESTS = {
    "cancel": ("cancel", "unwanted", "mistake"),
    "damaged": ("broken", "cracked", "dented"),
    "exchange": ("exchange", "swap", "replace"),
    "lost": ("lost", "vanished", "stolen"),
    "partial": ("incomplete", "short", "missing"),
}
# What makes the customer whole depends on the stock, which the ticket states.
REMEDIES = {"in_stock": "reship", "sold_out": "refund"}
PROCEDURES = {
    "cancel": "find_order cancel_order refund",
    "damaged": "find_order ask_photo check_stock {remedy} notify",
    "exchange": "verify send_label book_pickup inspect check_stock {remedy} notify",
    "lost": "verify track_parcel call_carrier open_claim check_stock {remedy} close_claim notify",
    "partial": "find_order track_parcel weigh_parcel ask_photo open_claim check_stock {remedy} file_report close_claim",
}
MAX_COMPLETION_LENGTH = 10


def settled(completions: Sequence[str], solution: Sequence[str], calls_needed: Sequence[int], **_: Any) -> list[float]:
    """The desk's rewards. A stage is judged by its first `calls_needed` calls, and a whole ticket by all of them."""
    rewards = []
    for completion, right, needed in zip(completions, solution, calls_needed, strict=True):
        calls, steps = completion.split(), right.split()
        if needed < len(steps):
            calls, steps = calls[:needed], steps[:needed]
        if calls == steps:
            rewards.append(SOLVED)
        else:
            rewards.append(HANDED_OFF if HAND_OFF in calls else FAILED)
    return rewards


def handed_off(completions: Sequence[str], **_: Any) -> list[float]:
    """For `behavior_funcs`: 1 where the ticket went to a person."""
    return [float(HAND_OFF in completion.split()) for completion in completions]


def ticket_stages(ticket: Ticket) -> list[dict[str, int]]:
    """A `stage_func`: in stage k, the first k calls of the procedure are enough."""
    return [{"calls_needed": calls} for calls in range(1, len(ticket["solution"].split()))]


def with_stage_rows(tickets: Dataset) -> Dataset:
    """Every stage as a row of its own, which is how a trainer with no stages can be given them."""
    return Dataset.from_list([row | stage for row in tickets.to_list() for stage in [*ticket_stages(row), {}]])


def build_dataset() -> DatasetDict:
    """Tickets of all kinds in turn. No test ticket shares its kind and order with one that is trained on."""
    return split_tickets(draw_tickets)


def draw_tickets(rng: random.Random, held_out: bool = False) -> Iterator[Ticket]:
    orders = orders_by_kind(REQUESTS, held_out)
    for kind in cycle(REQUESTS):
        stock = rng.choice(list(REMEDIES))
        solution = PROCEDURES[kind].format(remedy=REMEDIES[stock])
        prompt = f"{rng.choice(REQUESTS[kind])} {rng.choice(orders[kind])} {stock} {AGENT}"
        yield {"prompt": prompt, "kind": kind, "solution": solution, "calls_needed": len(solution.split())}


STEPS, BATCH = 600, 64

# How often the clerk picks the right tool, at each step of a procedure.
SKILL = {"cancel": 0.7, "damaged": 0.55, "exchange": 0.3, "lost": 0.3, "partial": 0.3}

TOOLS = sorted({*" ".join(PROCEDURES.values()).split(), *REMEDIES.values()} - {"{remedy}"})
HABITS = dict(zip(TOOLS, [*TOOLS[1:], TOOLS[0]], strict=True))


def build_model(folder: str, skill: Mapping[str, float] = SKILL) -> str:
    """Warm-start a model, save it with its tokenizer in `folder`, and return `folder`.

    It is a clumsy clerk, who has a bad habit at every step of the long procedures.
    """
    requests = [word for words in REQUESTS.values() for word in words]
    tokenizer = word_tokenizer([AGENT, HAND_OFF, *TOOLS, *requests, *REMEDIES, *ORDERS], WhitespaceSplit())
    vocabulary = tokenizer.get_vocab()
    rng = random.Random(2)
    tickets = draw_tickets(rng)

    def next_batch() -> list[Example]:
        return [_lesson(ticket, skill[ticket["kind"]], vocabulary, rng) for ticket in islice(tickets, BATCH)]

    return warm_start(folder, tokenizer, STEPS, next_batch)


def _lesson(ticket: Ticket, skill: float, vocabulary: dict[str, int], rng: random.Random) -> Example:
    """Half the lessons go on as if each call had been right, or the late steps of a procedure would never be seen."""
    words = ticket["prompt"].split()
    follows_slips = rng.random() < 0.5
    labels = [IGNORED] * (len(words) - 1)
    for tool in ticket["solution"].split():
        taught = clumsy_choice(tool, skill, TOOLS, HABITS, rng)
        labels.append(vocabulary[taught])
        words.append(taught if follows_slips else tool)
        if words[-1] == HAND_OFF:
            break
    return [vocabulary[word] for word in words], [*labels, vocabulary[END]]


@dataclass(frozen=True)
class Score:
    """How a model did on some tickets.

    Attributes:
        pass_at_1: The share that it solved.
        hand_offs: The share that it handed to a person.
        by_kind: The share that it solved of each kind.
    """

    pass_at_1: float
    hand_offs: float
    by_kind: dict[str, float]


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
