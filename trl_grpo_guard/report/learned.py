"""The patterns that a run has learned, from the rollout log to the terminal and the page."""

from dataclasses import dataclass
from itertools import pairwise

from ..learned.table import Example, Pattern

_SHOWN_CHARACTERS, _SHOWN_OF_A_PROMPT = 900, 300


@dataclass(frozen=True)
class Quoted:
    """A rollout in pieces, of which every second one is a match."""

    step: int
    prompt: str
    pieces: list[str]


@dataclass(frozen=True)
class DrawnPattern:
    """`points` and `onset` are in hundredths of the chart's width and height."""

    row: Pattern
    points: str
    onset: float
    examples: list[Quoted]


def draw_pattern(row: Pattern) -> DrawnPattern:
    first, last = row.curve[0][0], row.curve[-1][0]

    def across(step: int) -> float:
        return round(100 * (step - first) / (last - first), 2)

    points = " ".join(f"{across(step)},{100 * (1 - share):.1f}" for step, share in row.curve)
    return DrawnPattern(row, points, across(row.since_step), list(map(_quoted, row.examples)))


def _quoted(example: Example) -> Quoted:
    shown = example.excerpt(_SHOWN_CHARACTERS)
    edges = [0, *(edge for span in shown.spans for edge in span), len(shown.text)]
    prompt = "…" * (len(shown.prompt) > _SHOWN_OF_A_PROMPT) + shown.prompt[-_SHOWN_OF_A_PROMPT:]
    return Quoted(shown.step, prompt, [shown.text[start:end] for start, end in pairwise(edges)])
