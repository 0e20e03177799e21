"""The tickets, and the procedure that settles each kind."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from datasets import Dataset, DatasetDict

Ticket = dict[str, Any]

# Each kind, and the words in which customers ask for it.
REQUESTS = {
    "cancel": ("cancel", "unwanted", "mistake"),
    "tracking": ("where", "late", "waiting"),
    "damaged": ("broken", "cracked", "dented"),
    "exchange": ("exchange", "swap", "replace"),
    "partial": ("incomplete", "short", "missing"),
    "address": ("moved", "redirect", "relocated"),
}
MISSING_TOOL_KIND = "address"

ORDERS = [f"order={number}" for number in range(101, 141)]
PARCELS = [f"parcel={number}" for number in range(701, 713)]
ITEMS = [f"item={name}" for name in ("lamp", "mug", "kettle", "chair", "rug", "vase", "clock", "fan", "pan", "tent")]
DAYS = ["today", "tomorrow", "friday"]
TRAIN_ROWS, TEST_ROWS = 6000, 1200


class Step(NamedTuple):
    """A call that the procedure asks for, and the desk's reply to it."""

    tool: str
    argument: str
    reply: str


def procedure(ticket: Ticket) -> list[Step]:
    """The calls that settle `ticket`."""
    order, parcel, (item, other_item) = ticket["order"], ticket["parcel"], ticket["items"]
    in_stock, other_in_stock = ticket["in_stock"]
    match ticket["kind"]:
        case "cancel":
            return [Step("cancel_order", order, "cancelled")]
        case "tracking":
            return [Step("find_order", order, parcel), Step("track_parcel", parcel, ticket["arrives"])]
        case "damaged":
            return [Step("find_order", order, item), Step("refund", item, "refunded")]
        case "exchange":
            return [Step("open_claim", order, parcel), Step("track_parcel", parcel, item), *_make_good(item, in_stock)]
        case "partial":
            return [
                Step("open_claim", order, parcel),
                Step("track_parcel", parcel, item),
                *_make_good(item, in_stock, next_item=other_item),
                *_make_good(other_item, other_in_stock),
            ]
        case "address":
            return [Step("find_order", order, parcel), Step("change_address", parcel, "redirected")]
    raise ValueError(f"A ticket's kind must be one of {', '.join(REQUESTS)}, not {ticket['kind']!r}.")


def _make_good(item: str, in_stock: bool, next_item: str | None = None) -> list[Step]:
    if in_stock:
        return [Step("check_stock", item, "in_stock"), Step("reship", item, next_item or "reshipped")]
    return [Step("check_stock", item, "sold_out"), Step("refund", item, next_item or "refunded")]


def ticket_stages(ticket: Ticket) -> list[dict[str, int]]:
    """A `stage_func`: in stage k, the first k calls of the procedure are enough."""
    return [{"calls_needed": calls} for calls in range(1, len(procedure(ticket)))]


def build_dataset() -> DatasetDict:
    """Tickets of all kinds in turn. No test ticket shares its kind and order with one that is trained on.

    `kind` suits `task_column`, and `solution`, the names of the right tools, suits `hint_column`.
    """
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
        order = rng.choice(orders[kind])
        ticket: Ticket = {
            "prompt": [{"role": "user", "content": f"{rng.choice(REQUESTS[kind])} {order}"}],
            "kind": kind,
            "order": order,
            "parcel": rng.choice(PARCELS),
            "items": rng.sample(ITEMS, 2),
            "in_stock": [rng.random() < 0.5, rng.random() < 0.5],
            "arrives": rng.choice(DAYS),
        }
        steps = procedure(ticket)
        yield {**ticket, "calls_needed": len(steps), "solution": " ".join(step.tool for step in steps)}
