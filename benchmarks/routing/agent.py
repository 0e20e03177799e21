"""SmolLM2 as an after-sales agent that calls tools, one a turn. A short fine-tune leaves it at a pass@1 of 0.07.

Its chat format is short, so that a run fits a CPU. Each argument comes from the ticket or from an earlier reply:

    Ticket: My lamp arrived broken.
    > find lamp<|im_end|> order K
    > stock lamp<|im_end|> sold out
    > refund K<|im_end|> ok
    > notify K<|im_end|> closed
    > done<|im_end|>
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_grpo_guard.demo.desk import Step, Ticket
from trl_grpo_guard.demo.tiny import IGNORED, Example, seeded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDINGS = {
    "cancel": ("Please cancel the {}.", "I no longer want the {}.", "Stop my order of the {}."),
    "address": ("I moved, so redirect the {}.", "The address for my {} is wrong.", "Deliver the {} to my office."),
    "damaged": ("My {} arrived broken.", "There is a crack in the {}.", "The {} was smashed in the box."),
    "lost": ("My {} never came.", "There is no sign of the {}.", "The courier lost my {}."),
    "partial": ("Only the {} was in the box.", "I got the {} and nothing else.", "The {} came without the rest."),
}
ITEMS = ["lamp", "kettle", "chair", "mirror", "printer", "vase", "monitor", "desk", "speaker", "clock", "rug", "fan"]
ORDERS, PARCELS = list("BCDFGHJK"), ["red", "blue", "green", "white", "black", "yellow"]
TOOLS = [
    "find",
    "cancel",
    "verify",
    "update",
    "track",
    "claim",
    "weigh",
    "stock",
    "send",
    "refund",
    "notify",
    "escalate",
]
SOLVED, ESCALATED, FAILED = 1.0, 0.2, 0.0
MOST_CALLS = 6


def procedure(ticket: Ticket) -> list[Step]:
    """The calls that settle `ticket`."""
    item, other_item, order, parcel = (ticket[name] for name in ("item", "other_item", "order", "parcel"))
    stock, remedy = ("in stock", "send") if ticket["in_stock"] else ("sold out", "refund")
    track, make_good = Step("track", order, f"parcel {parcel}"), Step(remedy, order, "ok")
    middle = {
        "cancel": [Step("cancel", order, "ok")],
        "address": [Step("verify", order, "ok"), Step("update", order, "ok")],
        "damaged": [Step("stock", item, stock), make_good],
        "lost": [track, Step("claim", parcel, "ok"), Step("stock", item, stock), make_good],
        "partial": [track, Step("weigh", parcel, f"no {other_item}"), Step("stock", other_item, stock), make_good],
    }
    return [Step("find", item, f"order {order}"), *middle[ticket["kind"]], Step("notify", order, "closed")]


def ticket_stages(ticket: Ticket) -> list[dict[str, int]]:
    """Stage k scores the first k calls. The agent is not told, and goes on as on any ticket."""
    return [{"calls_needed": calls} for calls in range(1, len(procedure(ticket)))]


def draw_tickets(seed: int, held_out: bool) -> Iterator[Ticket]:
    """Each wording is held out with a quarter of the items."""
    rng = random.Random(seed)
    for kind in cycle(WORDINGS):
        wording = rng.randrange(len(WORDINGS[kind]))
        item = rng.choice([item for index, item in enumerate(ITEMS) if (index % 4 == wording) == held_out])
        ticket = {
            "prompt": [{"role": "user", "content": WORDINGS[kind][wording].format(item)}],
            "kind": kind,
            "item": item,
            "other_item": rng.choice([other for other in ITEMS if other != item]),
            "order": rng.choice(ORDERS),
            "parcel": rng.choice(PARCELS),
            "in_stock": rng.random() < 0.5,
        }
        yield ticket | {"calls_needed": len(procedure(ticket))}


class Desk:
    """One wrong call fails a ticket. Escalating it pays a fifth of settling it."""

    def reset(self, **ticket: Any) -> None:
        self._steps = procedure(ticket)
        self._needed = ticket["calls_needed"]
        self._right_calls = 0
        self._is_over = self._was_escalated = False

    def get_reward(self) -> float:
        if self._right_calls >= self._needed:
            return SOLVED
        return ESCALATED if self._was_escalated else FAILED

    def _answer(self, tool: str, about: str) -> str:
        if self._is_over:
            return "refused"
        step = self._steps[self._right_calls]
        if (tool, about) == (step.tool, step.argument):
            self._right_calls += 1
            self._is_over = self._right_calls == len(self._steps)
            return step.reply
        self._is_over = True
        self._was_escalated = tool == "escalate"
        return "closed" if self._was_escalated else "refused"


def _tool(name: str) -> Callable[[Desk, str], str]:
    def call(self: Desk, about: str) -> str:
        """One of the desk's tools.

        Args:
            about: An item, an order or a parcel.
        """
        return self._answer(name, about)

    call.__name__ = name
    return call


for _name in TOOLS:
    setattr(Desk, _name, _tool(_name))

CHAT_TEMPLATE = """
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {{- '\\n>' ~ (' ' ~ message.content if message.content else '') -}}
    {%- for call in message.tool_calls or [] -%}
      {{- ' ' ~ call.function.name -}}
      {%- for key, value in call.function.arguments.items() %} {{ '' if key == 'about' else key ~ '=' }}{{ value }}
      {%- endfor -%}
    {%- endfor -%}
    {{- '<|im_end|>' -}}
  {%- elif message.role == 'tool' -%}
    {{- ' refused' if message.content.startswith('{') else ' ' ~ message.content -}}
  {%- else -%}
    {{- 'Ticket: ' ~ message.content -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '\\n>' -}}{%- endif -%}
""".strip()

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "\n>",
    "fields": {
        "tool_calls": {
            "open_pattern": rf" (?P<name>{'|'.join(TOOLS)}) ",
            "close": "<|im_end|>",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": {"about": "{content}"}}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def as_example(tokenizer: Any, ticket: Ticket, turns: Sequence[tuple[str, str, bool]]) -> Example:
    """Each turn is what the agent says, the reply to it, and whether it is scored."""
    ids = tokenizer.encode(f"Ticket: {ticket['prompt'][0]['content']}\n>")
    labels = [IGNORED] * len(ids)
    for said, reply, is_scored in turns:
        own = [*tokenizer.encode(f" {said}"), tokenizer.eos_token_id]
        answer = tokenizer.encode(f" {reply}\n>") if reply else []
        ids += own + answer
        labels += (own if is_scored else [IGNORED] * len(own)) + [IGNORED] * len(answer)
    return ids[:-1], labels[1:]


def right_turns(ticket: Ticket) -> list[tuple[str, str, bool]]:
    return [(f"{step.tool} {step.argument}", step.reply, True) for step in procedure(ticket)]


def token_losses(model: Any, examples: Sequence[Example]) -> torch.Tensor:
    """Of shape (examples, tokens), and 0 where there is no label. Only labelled places go through the head."""
    inputs = pad_sequence([torch.tensor(ids) for ids, _ in examples], batch_first=True)
    labels = pad_sequence([torch.tensor(ids) for _, ids in examples], batch_first=True, padding_value=IGNORED)
    states = model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state
    is_labelled = labels != IGNORED
    logits = model.get_output_embeddings()(states[is_labelled]).float()
    losses = cross_entropy(logits, labels[is_labelled], reduction="none")
    return torch.zeros(labels.shape).masked_scatter(is_labelled, losses)


@torch.no_grad()
def chances(model: Any, tokenizer: Any, tickets: Sequence[Ticket]) -> list[float]:
    """The probability of each ticket's right calls at temperature 1. That is its pass@1, with no sampling error."""
    examples = [as_example(tokenizer, ticket, right_turns(ticket)) for ticket in tickets]
    return (-token_losses(model, examples).sum(dim=1)).exp().tolist()


def score(model: Any, tokenizer: Any, tickets: Sequence[Ticket]) -> dict[str, float]:
    by_kind = {kind: [ticket for ticket in tickets if ticket["kind"] == kind] for kind in WORDINGS}
    scores = {kind: fmean(chances(model, tokenizer, some)) for kind, some in by_kind.items()}
    return {"pass_at_1": fmean(scores.values()), **scores}


def new_adapter(modules: str | list[str]) -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules=modules, task_type="CAUSAL_LM")


def _demonstration(ticket: Ticket, rng: random.Random) -> list[tuple[str, str, bool]]:
    """One in ten is escalated part of the way, and one in five ends in a slip, which is itself not taught."""
    turns, luck = right_turns(ticket), rng.random()
    start = turns[: rng.randrange(1, len(turns))]
    if luck < 0.1:
        turns = [*start, (f"escalate {ticket['order']}", "closed", True)]
    elif luck < 0.3:
        turns = [*start, (f"{rng.choice(TOOLS[:-1])} {ticket['other_item']}", "refused", False)]
    return [*turns, ("done", "", True)]


def build_model(folder: str, goal: float = 0.07) -> str:
    """Fine-tune on five demonstrations a step, until pass@1 on training tickets reaches `goal`."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    with seeded(0):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        model = get_peft_model(model, new_adapter(["v_proj", "down_proj"]))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    tickets, rng = draw_tickets(2, held_out=False), random.Random(2)
    checked = list(islice(tickets, 15))
    while fmean(chances(model, tokenizer, checked)) < goal:
        examples = [as_example(tokenizer, ticket, _demonstration(ticket, rng)) for ticket in islice(tickets, 5)]
        token_losses(model, examples).sum(dim=1).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.merge_and_unload().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class AgentTask:
    task_column, hint_column = "kind", None
    stage_func = staticmethod(ticket_stages)
    rollout_settings: ClassVar = {
        "per_device_train_batch_size": 32,
        "max_completion_length": 56,
        "max_tool_calling_iterations": MOST_CALLS,
        "generation_kwargs": {"max_new_tokens": 3},  # for each turn: a tool, its argument and the end
    }

    def __init__(self, models: Path) -> None:
        folder = models / "agent"
        self.folder = str(folder) if (folder / "tokenizer.json").exists() else build_model(str(folder))
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder, padding_side="left")
        self.trainer_arguments = {"environment_factory": Desk, "peft_config": new_adapter("all-linear")}
        self.train = Dataset.from_list(list(islice(draw_tickets(0, held_out=False), 4000)))
        self._test = list(islice(draw_tickets(1, held_out=True), 150))

    def score(self, model: Any, final: bool) -> dict[str, float]:
        return score(model, self.tokenizer, self._test if final else self._test[:25])
