"""Teach a fresh model to be a clumsy clerk, who has a bad habit at every step of the long procedures."""

import random
from collections.abc import Mapping
from itertools import islice

from tokenizers.pre_tokenizers import WhitespaceSplit

from ..desk.language import AGENT, HAND_OFF
from ..desk.tickets import ORDERS, Ticket
from ..desk.warm_start import HABIT_SHARE, HAND_OFF_SHARE
from ..tiny import END, IGNORED, Example, Imitation, tiny_llama, word_tokenizer
from .tickets import PROCEDURES, REMEDIES, REQUESTS, draw_tickets

STEPS, BATCH = 600, 64

# How often the clerk picks the right tool, at each step of a procedure.
SKILL = {"cancel": 0.7, "damaged": 0.55, "exchange": 0.3, "lost": 0.3, "partial": 0.3}

TOOLS = sorted({*" ".join(PROCEDURES.values()).split(), *REMEDIES.values()} - {"{remedy}"})
HABITS = dict(zip(TOOLS, [*TOOLS[1:], TOOLS[0]], strict=True))


def build_model(folder: str, skill: Mapping[str, float] = SKILL) -> str:
    """Warm-start a model, save it with its tokenizer in `folder`, and return `folder`."""
    requests = [word for words in REQUESTS.values() for word in words]
    tokenizer = word_tokenizer([AGENT, HAND_OFF, *TOOLS, *requests, *REMEDIES, *ORDERS], WhitespaceSplit())
    vocabulary, model = tokenizer.get_vocab(), tiny_llama(tokenizer)
    rng = random.Random(2)
    tickets = draw_tickets(rng)
    imitation = Imitation(model, STEPS, learning_rate=3e-3)
    for _ in range(STEPS):
        imitation.step([_lesson(ticket, skill[ticket["kind"]], vocabulary, rng) for ticket in islice(tickets, BATCH)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _lesson(ticket: Ticket, skill: float, vocabulary: dict[str, int], rng: random.Random) -> Example:
    """Half the lessons go on as if each call had been right, or the late steps of a procedure would never be seen."""
    words, follows_slips = ticket["prompt"].split(), rng.random() < 0.5
    labels = [IGNORED] * (len(words) - 1)
    for tool in ticket["solution"].split():
        taught = _clumsy_choice(tool, skill, rng)
        labels.append(vocabulary[taught])
        words.append(taught if follows_slips else tool)
        if words[-1] == HAND_OFF:
            break
    return [vocabulary[word] for word in words], [*labels, vocabulary[END]]


def _clumsy_choice(right_tool: str, skill: float, rng: random.Random) -> str:
    if rng.random() < skill:
        return right_tool
    if rng.random() < HAND_OFF_SHARE:
        return HAND_OFF
    if rng.random() < HABIT_SHARE:
        return HABITS[right_tool]
    return rng.choice([tool for tool in TOOLS if tool != right_tool])
