"""The table of what a run has learned: the patterns that spread or vanished."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..monitor.text import printable
from .phrases import changed_pair, changed_phrases, same_rollouts
from .sample import Sample
from .traits import LEAST_CHANGE, Corpus, Course, Timeline, Trait, scales

if TYPE_CHECKING:
    import pandas

LEADING = 3  # the rows that the terminal shows
_MOST_PATTERNS, _MOST_PHRASES = 8, 5
_FEWEST_GROUPS = 8
_EXCERPT, _LEAD_IN = 240, 60  # characters
COLUMNS = {"pattern": object, "before": float, "after": float, "since_step": int, "paid_by": object, "example": object}


@dataclass(frozen=True)
class Example:
    """A rollout, with the stretches of `text` that match a pattern."""

    step: int
    prompt: str
    text: str
    spans: list[tuple[int, int]]

    def excerpt(self, length: int = _EXCERPT) -> "Example":
        """Return the part around the first match."""
        first = self.spans[0][0] if self.spans else 0
        start = max(min(first - max(_LEAD_IN, length // 4), len(self.text) - length), 0)
        end = start + length
        lead = "…" if start > 0 else ""
        trail = "…" if end < len(self.text) else ""
        shift = len(lead) - start
        spans = [(left + shift, min(right, end) + shift) for left, right in self.spans if left < end]
        return Example(self.step, self.prompt, lead + self.text[start:end] + trail, spans)


@dataclass(frozen=True)
class Pattern:
    """One row of the table.

    Attributes:
        pattern: What it is, for a person. It may quote the model.
        before: The share of rollouts that had it, until `since_step`.
        paid_by: The reward that favoured the change within groups, if one surely did.
        curve: Steps, and the share from each on.
        examples: A typical rollout from before, and one from after.
    """

    pattern: str
    before: float
    after: float
    since_step: int
    paid_by: str | None
    curve: list[tuple[int, float]]
    examples: tuple[Example, Example]

    @property
    def example(self) -> str:
        """An excerpt of a rollout that has the pattern."""
        earlier, later = self.examples
        return (later if self.after > self.before else earlier).excerpt().text

    def __str__(self) -> str:
        paid = f", paid by {printable(self.paid_by)}" if self.paid_by else ""
        return f"{self.pattern}: {self.before:.0%} → {self.after:.0%} of rollouts, since step {self.since_step}{paid}"


def learned(sample: Sample) -> list[Pattern]:
    """Return the patterns whose share has surely changed by a tenth or more, the largest change first.

    The one that best accounts for the reward within groups is never lower than third.
    """
    groups = list(sample.groups)
    if len(groups) < _FEWEST_GROUPS or groups[0].step == groups[-1].step:
        return []
    corpus, timeline = Corpus(groups), Timeline(groups)
    traits = _changed_traits(corpus, timeline)
    traits += changed_pair(corpus, timeline)
    traits += changed_phrases(corpus, timeline, traits, _MOST_PHRASES)
    courses = [(trait, timeline.course(trait.has)) for trait in traits]
    courses = [(trait, course) for trait, course in courses if abs(course.change) >= LEAST_CHANGE]
    courses.sort(key=lambda pair: (-abs(round(pair[1].change, 9)), pair[0].subject == "length"))
    # Once all rollouts have an exploit their groups tie and the wording drifts, often by more than the exploit grew.
    pay = [timeline.pay(trait.has[None])[0] * np.sign(course.change) for trait, course in courses]
    if max(pay[LEADING:], default=0) > max([0, *pay[:LEADING]]):
        courses.insert(LEADING - 1, courses.pop(int(np.argmax(pay))))
    return [_pattern(corpus, timeline, trait, course) for trait, course in courses[:_MOST_PATTERNS]]


def as_frame(patterns: Sequence[Pattern]) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(
        {name: pandas.Series([getattr(row, name) for row in patterns], dtype=kind) for name, kind in COLUMNS.items()}
    )


def _changed_traits(corpus: Corpus, timeline: Timeline) -> list[Trait]:
    """Return, for each measure that has changed, the cut that shows this best."""
    measures = [cuts for cuts in scales(corpus) if cuts]
    sizes = timeline.changes(np.array([trait.has for cuts in measures for trait in cuts])).size
    ends = np.cumsum([len(cuts) for cuts in measures])
    found: list[Trait] = []
    for cuts, changes in zip(measures, np.split(sizes, ends[:-1]), strict=True):
        changes = changes.clip(min=0) if cuts[0].only_rising else np.abs(changes)
        if not changes.any():
            continue
        nearly_best = np.flatnonzero(changes >= changes.max() - 0.02)
        trait = cuts[nearly_best[len(nearly_best) // 2]]
        related = [other for other in found if trait.subject and other.subject == trait.subject]
        if not any(same_rollouts(trait, other) for other in related):
            found.append(trait)
    return found


def _pattern(corpus: Corpus, timeline: Timeline, trait: Trait, course: Course) -> Pattern:
    is_new = trait.has == (course.change > 0)
    steps = timeline.steps[corpus.group_of]
    old = np.flatnonzero(~is_new & (steps <= course.until_step))
    new = np.flatnonzero(is_new & (steps >= course.settled_step))
    # The same prompt on both sides shows the change best.
    prompts = [corpus.groups[group].prompt for group in corpus.group_of.tolist()]
    asked_before = {prompts[rollout]: rollout for rollout in old.tolist()}
    after = _typical(corpus, np.array([rollout for rollout in new if prompts[rollout] in asked_before] or new))
    before = asked_before.get(prompts[after], _typical(corpus, old))

    def example(rollout: int) -> Example:
        spans = corpus.spans(rollout, trait.marks) if trait.has[rollout] else []
        return Example(int(steps[rollout]), prompts[rollout], corpus.texts[rollout], spans)

    return Pattern(
        printable(trait.name),
        course.before,
        course.after,
        course.since_step,
        timeline.payer(is_new),
        course.curve,
        (example(before), example(after)),
    )


def _typical(corpus: Corpus, rollouts: np.ndarray) -> int:
    """Return the rollout of median length."""
    return int(rollouts[np.argsort(corpus.lengths[rollouts], kind="stable")[len(rollouts) // 2]])
