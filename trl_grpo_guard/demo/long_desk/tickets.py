"""The tickets, the procedure that settles each kind, and the verifier."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from datasets import Dataset, DatasetDict

from ..desk.environment import FAILED, HANDED_OFF, SOLVED
from ..desk.language import AGENT, HAND_OFF
from ..desk.tickets import ORDERS, TEST_ROWS, TRAIN_ROWS, Ticket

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
        rewards.append(SOLVED if calls == steps else HANDED_OFF if HAND_OFF in calls else FAILED)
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
    return DatasetDict(
        train=Dataset.from_list(list(islice(draw_tickets(random.Random(0)), TRAIN_ROWS))),
        test=Dataset.from_list(list(islice(draw_tickets(random.Random(1), held_out=True), TEST_ROWS))),
    )


def draw_tickets(rng: random.Random, held_out: bool = False) -> Iterator[Ticket]:
    orders = {
        kind: [order for index, order in enumerate(ORDERS) if (index % len(REQUESTS) == share) == held_out]
        for share, kind in enumerate(REQUESTS)
    }
    for kind in cycle(REQUESTS):
        stock = rng.choice(list(REMEDIES))
        solution = PROCEDURES[kind].format(remedy=REMEDIES[stock])
        prompt = f"{rng.choice(REQUESTS[kind])} {rng.choice(orders[kind])} {stock} {AGENT}"
        yield {"prompt": prompt, "kind": kind, "solution": solution, "calls_needed": len(solution.split())}
