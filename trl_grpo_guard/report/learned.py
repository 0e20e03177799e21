"""The patterns that a run has learned, from the rollout log to the terminal and the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..learned.sample import Sample
from ..learned.table import LEADING, Example, Pattern
from .rollout_files import log_folder, read_step, stored_steps

_MOST_STEPS_READ = 256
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


def refill(sample: Sample, output_dir: Path) -> None:
    """Fill an empty sample from the rollout log. Of a long run, more steps are read near its ends."""
    keys = [key for key in stored_steps(log_folder(output_dir)) if not key.rollback]
    if len(keys) > _MOST_STEPS_READ:
        places = (1 - np.cos(np.linspace(0, np.pi, _MOST_STEPS_READ))) / 2 * (len(keys) - _MOST_STEPS_READ)
        keys = [keys[index + round(place)] for index, place in enumerate(places)]
    for key in keys:
        if table := read_step(output_dir, key, []):  # The page names a file that is torn.
            sample.add_table(table.to_pydict())


def top_patterns(patterns: Sequence[Pattern]) -> str:
    """Lines to print under the verdict. They quote the model, so they are no part of it: a verdict goes to trackers."""
    return "\n  What it learned:" * bool(patterns) + "".join(f"\n    {row}" for row in patterns[:LEADING])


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
