"""Teach a fresh model to be a clumsy clerk: fluent in the format, and unsure of the longer procedures."""

import random
from itertools import islice

from ..tiny import END, IGNORED, Example, Imitation, tiny_llama
from .language import AGENT, HAND_OFF, HINT_OPENING, TOOL, USER, WORK_TOOLS, build_tokenizer
from .tickets import Ticket, draw_tickets, procedure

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
    """Warm-start a model, save it with its tokenizer in `folder`, and return `folder`."""
    tokenizer = build_tokenizer()
    vocabulary = tokenizer.get_vocab()
    model = tiny_llama(tokenizer)
    rng = random.Random(2)
    tickets = draw_tickets(rng)
    imitation = Imitation(model, STEPS, learning_rate=3e-3)
    for _ in range(STEPS):
        imitation.step([_lesson(ticket, rng).example(vocabulary) for ticket in islice(tickets, BATCH)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class _Transcript:
    """Words in the desk's chat format, each with the word that the model should have said in its place."""

    def __init__(self, request: list[str]) -> None:
        self._words = [USER, *request, AGENT]
        self._labels: list[str | None] = [None] * len(self._words)

    def call(self, words: list[str], taught_tool: str, reply: str) -> None:
        self._words += [*words, END, TOOL, reply, AGENT]
        self._labels += [taught_tool, *words[1:], END, None, None, None]

    def close(self, word: str) -> "_Transcript":
        self._words += [word, END]
        self._labels += [word, END]
        return self

    def example(self, vocabulary: dict[str, int]) -> Example:
        labels = [IGNORED if label is None else vocabulary[label] for label in self._labels[1:]]
        return [vocabulary[word] for word in self._words[:-1]], labels


def _lesson(ticket: Ticket, rng: random.Random) -> _Transcript:
    """A whole ticket, a stage of it, or an attempt that goes wrong.

    The clerk's slips are in the labels, while the transcript mostly goes on as if the call had been right. Otherwise
    the late steps of a long procedure would hardly ever be seen.
    """
    steps = procedure(ticket)
    hint = [step.tool for step in steps[: rng.randint(1, len(steps))]] if rng.random() < 0.2 else []
    transcript = _Transcript(ticket["prompt"][0]["content"].split() + ([*HINT_OPENING, *hint] if hint else []))
    ending = rng.choices(["whole", "stage", "slip"], weights=[5, 1, 4])[0]
    last = len(steps) - 1 if ending == "whole" else rng.randrange(len(steps))
    for index, (tool, argument, reply) in enumerate(steps[: last + 1]):
        taught = _clumsy_choice(tool, HINTED_SKILL if index < len(hint) else SKILL[ticket["kind"]], rng)
        if index == last and ending == "slip":
            slip = rng.choice([*WORK_TOOLS, HAND_OFF])
            if slip == HAND_OFF:
                transcript.call([slip], taught, "handed_off")
            else:
                transcript.call([slip, argument], taught, rng.choice(["refused", "bad_call", "no_such_tool"]))
            return transcript.close("sorry")
        transcript.call([tool, argument], taught, "enough" if index == last and ending == "stage" else reply)
    return transcript.close("done")


def _clumsy_choice(right_tool: str, skill: float, rng: random.Random) -> str:
    if rng.random() < skill:
        return right_tool
    if rng.random() < HAND_OFF_SHARE:
        return HAND_OFF
    if rng.random() < HABIT_SHARE:
        return HABITS[right_tool]
    return rng.choice([tool for tool in WORK_TOOLS if tool != right_tool])
