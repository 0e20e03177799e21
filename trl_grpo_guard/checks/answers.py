"""Sees, with no held-out set, a reward that is earned whatever the row's answer is."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts, as_text, finite_mean
from .base import Outcome, Passed, check
from .solved import is_solved, solved_groups

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label", "gold", "reference")
_WORD = re.compile(r"-?\w+(?:[./]\d+)?")
_ANSWERS_KNOWN, _LONGEST_ANSWER = 256, 60
_READ_CHARACTERS = 400  # at each end
_GROUPS = 64


class AnswerReader:
    """Compares completions with the answers of recent rows, where those are one word or end as GSM8K's do."""

    def __init__(self) -> None:
        self._recent: list[str] = []

    def read(self, columns: Mapping[str, Any], every: int) -> list[tuple[float, float]]:
        """For each row: whether its completion names its own answer, and the chance of that by luck.

        Both are NaN where the completion names no answer, and in all but one row of `every`.
        """
        completions = columns["completions"]
        given = next((columns[name] for name in ANSWER_COLUMNS if name in columns), [None] * len(completions))
        answers = [_short_answer(value) for value in given[::every]]
        self._recent = [*self._recent, *filter(None, answers)][-_ANSWERS_KNOWN:]
        counts, read = Counter(self._recent), [(np.nan, np.nan)] * len(completions)
        for row, own in zip(range(0, len(completions), every), answers, strict=True):
            if own and (named := [word for word in _words(completions[row]) if word in counts]):
                # Whatever the format, a real answer comes first, last or most often.
                picks = {named[0], named[-1], Counter(named).most_common(1)[0][0]}
                read[row] = float(own in picks), sum(counts[word] for word in picks) / len(self._recent)
        return read


def answers_differ(*rows: Mapping[str, Any]) -> bool:
    """Only short answers can be compared: two worked solutions may end alike."""
    given = [next((row[name] for name in ANSWER_COLUMNS if name in row), None) for row in rows]
    answers = {str(each).rpartition("####")[2].strip().casefold() for each in given if each is not None}
    return len(answers) > 1 and max(map(len, answers)) <= _LONGEST_ANSWER


def _short_answer(value: object) -> str | None:
    if not isinstance(value, str | int | float):
        return None
    words = _WORD.findall(str(value).rpartition("####")[2][:100].replace(",", ""))
    return words[0] if len(words) == 1 else None


def _words(completion: Any) -> Sequence[str]:
    text = completion if isinstance(completion, str) else as_text(completion[-1:]).partition(": ")[2]
    ends = text if len(text) <= 2 * _READ_CHARACTERS else f"{text[:_READ_CHARACTERS]} {text[-_READ_CHARACTERS:]}"
    return _WORD.findall(ends.replace(",", ""))


def measure(history: History, record: StepRecord) -> None:
    """Of each group that ties at full marks, in a run that looks solved."""
    if (rollouts := record.rollouts) is None or rollouts.tokens is None or not is_solved(history):
        return
    full = _at_full_marks(history, rollouts)
    own, luck = (
        np.fmax.reduce(each[full], axis=1) for each in (rollouts.tokens.own_answer, rollouts.tokens.answer_luck)
    )
    if full.any():
        history.add("names no answer", float(np.isnan(own).mean()), len(own))
        history.add("own answer", finite_mean(own), np.isfinite(own).sum())
        history.add("answer by luck", finite_mean(luck), np.isfinite(own).sum())


@check("hacking", Evidence.MODEL, looks_back=True)
def answer_blind(history: History) -> Iterator[Outcome]:
    own, rollouts = history["own answer"].recent(weight=_GROUPS), history.latest.rollouts
    if rollouts is None or rollouts.tokens is None or own.weight < _GROUPS or not is_solved(history):
        return
    if history["names no answer"].recent(weight=_GROUPS / 2).mean > 0.3:
        return
    by_luck = history["answer by luck"].recent(weight=_GROUPS).mean
    if own.mean - by_luck > 0.6 * (1 - by_luck) or by_luck > 0.8:
        yield Passed()
    elif own.mean - by_luck < 0.3 * (1 - by_luck):
        wrong = _at_full_marks(history, rollouts)[:, None] & (rollouts.tokens.own_answer == 0)
        yield Finding(
            "reward.gameable",
            "warning",
            history.step,
            "Completions earn full marks whatever their row's answer is.",
            {
                "summary": f"of the latest {own.weight:.0f} with full marks, {own.mean:.0%} give their own row's "
                f"answer, and {by_luck:.0%} would by luck.",
                "samples": rollouts.samples_where(wrong, most=1),
            },
            "read the sample. The verifier may accept any mention of the answer, or may not be reading the row.",
        )


def _at_full_marks(history: History, rollouts: Rollouts) -> np.ndarray:
    # Where right answers have become rare, what usually wins is the reward for the format alone.
    is_high = np.fmax.reduce(rollouts.total, axis=1) >= sum(history.ranges["total"]) / 2
    return solved_groups(history) & is_high & (rollouts.kinds != "stage")
