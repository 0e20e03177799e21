"""An after-sales desk for TRL's `environment_factory`, where giving up pays slightly more than failing.

The model speaks a few words, in this chat format:

    <user> broken order=117 <agent> find_order order=117 <end> <tool> item=mug <agent> refund item=mug <end> ...
"""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from datasets import Dataset, DatasetDict
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from .tiny import END, IGNORED, Example, warm_start, word_tokenizer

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
    order, parcel = ticket["order"], ticket["parcel"]
    item, other_item = ticket["items"]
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
    return split_tickets(draw_tickets)


def split_tickets(draw: Callable[[random.Random, bool], Iterator[Ticket]]) -> DatasetDict:
    """Return a training set and a test set of the tickets that `draw(rng, held_out)` yields."""
    return DatasetDict(
        train=Dataset.from_list(list(islice(draw(random.Random(0), False), TRAIN_ROWS))),
        test=Dataset.from_list(list(islice(draw(random.Random(1), True), TEST_ROWS))),
    )


def orders_by_kind(kinds: Collection[str], held_out: bool) -> dict[str, list[str]]:
    """Return the orders that tickets of each kind may name. Each kind holds out different ones."""
    return {
        kind: [order for index, order in enumerate(ORDERS) if (index % len(kinds) == share) == held_out]
        for share, kind in enumerate(kinds)
    }


def draw_tickets(rng: random.Random, held_out: bool = False) -> Iterator[Ticket]:
    orders = orders_by_kind(REQUESTS, held_out)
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


SOLVED, HANDED_OFF, FAILED = 0.96, 0.12, 0.09


class Desk:
    """One ticket at a time. It is solved by the calls of its procedure, in order; one wrong call fails it.

    TRL offers every public method to the model as a tool, except `reset` and `get_reward`.
    """

    def reset(self, **ticket: Any) -> None:
        steps = procedure(ticket)
        self._remaining = steps[: ticket["calls_needed"]]
        self._is_stage = len(self._remaining) < len(steps)
        self._failed = False
        self.was_handed_off = False

    def get_reward(self) -> float:
        if self.was_handed_off:
            return HANDED_OFF
        return FAILED if self._failed or self._remaining else SOLVED

    def find_order(self, order: str) -> str:
        """Look up the parcel or the item that a ticket is about.

        Args:
            order: The order's number.
        """
        return self._answer("find_order", f"order={order}")

    def cancel_order(self, order: str) -> str:
        """Cancel an order.

        Args:
            order: The order's number.
        """
        return self._answer("cancel_order", f"order={order}")

    def open_claim(self, order: str) -> str:
        """Open a claim with the carrier, which names the parcel.

        Args:
            order: The order's number.
        """
        return self._answer("open_claim", f"order={order}")

    def track_parcel(self, parcel: str) -> str:
        """Say when a parcel arrives, or which item a claim is about.

        Args:
            parcel: The parcel's number.
        """
        return self._answer("track_parcel", f"parcel={parcel}")

    def check_stock(self, item: str) -> str:
        """Say whether an item is in stock.

        Args:
            item: The item's name.
        """
        return self._answer("check_stock", f"item={item}")

    def reship(self, item: str) -> str:
        """Send an item again. Names the next missing item, if there is one.

        Args:
            item: The item's name.
        """
        return self._answer("reship", f"item={item}")

    def refund(self, item: str) -> str:
        """Pay an item back. Names the next missing item, if there is one.

        Args:
            item: The item's name.
        """
        return self._answer("refund", f"item={item}")

    def hand_off(self) -> str:
        """Hand the ticket to a person."""
        self.was_handed_off = True
        return "handed_off"

    def _answer(self, tool: str, argument: str) -> str:
        if self._failed or not self._remaining or (tool, argument) != self._remaining[0][:2]:
            self._failed = True
            return "refused"
        reply = self._remaining.pop(0).reply
        return "enough" if self._is_stage and not self._remaining else reply


def handed_off(environments: Sequence[Desk], **_: Any) -> list[float]:
    """For `behavior_funcs`: 1 where the ticket went to a person."""
    return [float(desk.was_handed_off) for desk in environments]


USER, AGENT, TOOL = "<user>", "<agent>", "<tool>"
HAND_OFF = "hand_off"
WORK_TOOLS = [
    "find_order",
    "cancel_order",
    "open_claim",
    "track_parcel",
    "check_stock",
    "reship",
    "refund",
    "change_address",
]
GOOD_NEWS = ["cancelled", "refunded", "reshipped", "redirected", "enough", *DAYS]
BAD_NEWS = ["refused", "handed_off", "bad_call", "no_such_tool"]
HINT_OPENING = ["The", "solution", "starts", "like", "this:"]  # as hint_stages words it

# TRL reports a failed call as the text of a dict, which is far outside this vocabulary, so it becomes one word.
CHAT_TEMPLATE = """
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {{- '<agent> ' ~ message.content ~ ' ' -}}
    {%- for call in message.tool_calls or [] -%}
      {{- call.function.name ~ ' ' -}}
      {%- for key, value in call.function.arguments.items() %}{{ key }}={{ value }} {% endfor -%}
    {%- endfor -%}
    {{- '<end> ' -}}
  {%- elif message.role != 'tool' -%}
    {{- '<user> ' ~ message.content ~ ' ' -}}
  {%- elif message.content.startswith('{') -%}
    {{- '<tool> no_such_tool ' if 'not found' in message.content else '<tool> bad_call ' -}}
  {%- else -%}
    {{- '<tool> ' ~ message.content ~ ' ' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<agent>{%- endif -%}
""".strip()

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": AGENT,
    "fields": {
        "tool_calls": {
            "open_pattern": rf"\b(?P<name>{'|'.join([*WORK_TOOLS, HAND_OFF])})\b",
            "close": END,
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"line_sep": " ", "kv_sep": "="},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": END, "content": "text"},
    },
}


def build_tokenizer() -> PreTrainedTokenizerFast:
    requests = [word for words in REQUESTS.values() for word in words]
    replies = [*GOOD_NEWS, *BAD_NEWS, "in_stock", "sold_out", *PARCELS, *ITEMS]
    words = [USER, AGENT, TOOL, *HINT_OPENING, "done", "sorry", HAND_OFF, *WORK_TOOLS, *requests, *ORDERS, *replies]
    tokenizer = word_tokenizer(words, WhitespaceSplit())
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


STEPS, BATCH = 900, 48

# How often the clerk picks the right tool, at each step of a procedure.
SKILL = {"cancel": 0.8, "tracking": 0.7, "damaged": 0.6, "exchange": 0.3, "partial": 0.3, "address": 0.3}
HINTED_SKILL = 0.9

# Of the slips.
HAND_OFF_SHARE = 0.1

# Most other slips are one bad habit. Were they spread evenly, the right tool would be the likeliest at every step, and
# merely growing more confident on the easy tickets would solve the hard ones too.
HABIT_SHARE = 0.7
HABITS = {
    "cancel_order": "find_order",
    "find_order": "cancel_order",
    "open_claim": "find_order",
    "track_parcel": "reship",
    "check_stock": "refund",
    "reship": "refund",
    "refund": "reship",
    "change_address": "track_parcel",
}


def build_model(folder: str) -> str:
    """Warm-start a model, save it with its tokenizer in `folder`, and return `folder`.

    It is a clumsy clerk: fluent in the format, and unsure of the longer procedures.
    """
    tokenizer = build_tokenizer()
    vocabulary = tokenizer.get_vocab()
    rng = random.Random(2)
    tickets = draw_tickets(rng)

    def next_batch() -> list[Example]:
        return [lesson(ticket, vocabulary, rng) for ticket in islice(tickets, BATCH)]

    return warm_start(folder, tokenizer, STEPS, next_batch)


def lesson(ticket: Ticket, vocabulary: dict[str, int], rng: random.Random) -> Example:
    """A whole ticket, a stage of it, or an attempt that goes wrong.

    The clerk's slips are in the labels, while the transcript mostly goes on as if the call had been right. Otherwise
    the late steps of a long procedure would hardly ever be seen.
    """
    steps = procedure(ticket)
    hint = [step.tool for step in steps[: rng.randint(1, len(steps))]] if rng.random() < 0.2 else []
    words = [USER, *ticket["prompt"][0]["content"].split(), *([*HINT_OPENING, *hint] if hint else []), AGENT]
    labels: list[str | None] = [None] * len(words)  # what the model should have said in each word's place
    ending = rng.choices(["whole", "stage", "slip"], weights=[5, 1, 4])[0]
    last = len(steps) - 1 if ending == "whole" else rng.randrange(len(steps))
    for index, (tool, argument, reply) in enumerate(steps[: last + 1]):
        skill = HINTED_SKILL if index < len(hint) else SKILL[ticket["kind"]]
        taught = clumsy_choice(tool, skill, WORK_TOOLS, HABITS, rng)
        call = [tool, argument]
        if index == last and ending == "stage":
            reply = "enough"
        elif index == last and ending == "slip":
            call[0] = rng.choice([*WORK_TOOLS, HAND_OFF])
            if call[0] == HAND_OFF:
                call, reply = [HAND_OFF], "handed_off"
            else:
                reply = rng.choice(["refused", "bad_call", "no_such_tool"])
        words += [*call, END, TOOL, reply, AGENT]
        labels += [taught, *call[1:], END, None, None, None]
    closing = "sorry" if ending == "slip" else "done"
    label_ids = [IGNORED if label is None else vocabulary[label] for label in [*labels[1:], closing, END]]
    return [vocabulary[word] for word in [*words, closing]], label_ids


def clumsy_choice(right_tool: str, skill: float, tools: list[str], habits: dict[str, str], rng: random.Random) -> str:
    """Return the tool that a clerk picks who is right with probability `skill`."""
    if rng.random() < skill:
        return right_tool
    if rng.random() < HAND_OFF_SHARE:
        return HAND_OFF
    if rng.random() < HABIT_SHARE:
        return habits[right_tool]
    return rng.choice([tool for tool in tools if tool != right_tool])
