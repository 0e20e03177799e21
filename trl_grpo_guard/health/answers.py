"""Sees, with no held-out set, a reward that is earned whatever the row's answer is."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.rollouts import as_text

_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label", "gold", "reference")
_WORD = re.compile(r"-?\w+(?:[./]\d+)?")
_ANSWERS_KNOWN = 256
_READ_CHARACTERS = 400  # at each end
_ROLLOUTS = 64


class AnswerReader:
    """Compares completions with the answers of recent rows, where those are one word or end as GSM8K's do."""

    def __init__(self) -> None:
        self._recent: list[str] = []

    def read(self, columns: Mapping[str, Any], every: int) -> list[tuple[float, float]]:
        """For each row: whether its completion names its own answer, and the chance of that by luck.

        Both are NaN where the completion names no answer, and in all but one row of `every`.
        """
        completions = columns["completions"]
        given = next((columns[name] for name in _ANSWER_COLUMNS if name in columns), [None] * len(completions))
        answers = [_short_answer(value) for value in given[::every]]
        self._recent = [*self._recent, *filter(None, answers)][-_ANSWERS_KNOWN:]
        counts, read = Counter(self._recent), [(np.nan, np.nan)] * len(completions)
        for row, own in zip(range(0, len(completions), every), answers, strict=True):
            if own and (named := [word for word in _words(completions[row]) if word in counts]):
                # Whatever the format, a real answer comes first, last or most often.
                picks = {named[0], named[-1], Counter(named).most_common(1)[0][0]}
                read[row] = float(own in picks), sum(counts[word] for word in picks) / len(self._recent)
        return read


def _short_answer(value: object) -> str | None:
    if not isinstance(value, str | int | float):
        return None
    words = _WORD.findall(str(value).rpartition("####")[2][:100].replace(",", ""))
    return words[0] if len(words) == 1 else None


def _words(completion: Any) -> Sequence[str]:
    text = completion if isinstance(completion, str) else as_text(completion[-1:]).partition(": ")[2]
    ends = text if len(text) <= 2 * _READ_CHARACTERS else f"{text[:_READ_CHARACTERS]} {text[-_READ_CHARACTERS:]}"
    return _WORD.findall(ends.replace(",", ""))


@dataclass
class AnswerBlind(Check):
    link = "hacking"
    needs = Evidence.MODEL
    read: list[list[float]] = field(default_factory=list)  # of rollouts with full marks: own answer, and its chance
    unread: float = 0.0  # the recent share of those that name no answer
    bounds: list[float] = field(default_factory=list)  # the lowest and the highest reward so far

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, solved = record.rollouts, record.standing.solved_groups
        if rollouts is not None and (scored := rollouts.total[np.isfinite(rollouts.total)]).size:
            self.bounds = [min([*self.bounds, float(scored.min())]), max([*self.bounds, float(scored.max())])]
        if not self.bounds:
            return
        if rollouts is None or rollouts.tokens is None or solved is None or not record.standing.solved:
            return
        # Where right answers have become rare, what usually wins is the reward for the format alone.
        is_high = np.fmax.reduce(rollouts.total, axis=1) >= sum(self.bounds) / 2
        full = solved & is_high & (rollouts.kinds != "stage")
        own, luck = (
            np.fmax.reduce(values[full], axis=1) for values in (rollouts.tokens.own_answer, rollouts.tokens.answer_luck)
        )
        for pair in zip(own.tolist(), luck.tolist(), strict=True):
            self.unread += (np.isnan(pair[0]) - self.unread) / 16
            self.read = self.read if np.isnan(pair[0]) else [*self.read[1 - _ROLLOUTS :], list(pair)]
        if len(self.read) < _ROLLOUTS or self.unread > 0.3:
            return
        named, by_luck = np.mean(self.read, axis=0).tolist()
        if named - by_luck > 0.6 * (1 - by_luck) or by_luck > 0.8:
            yield Passed()
        elif named - by_luck < 0.3 * (1 - by_luck):
            yield Finding(
                "reward.gameable",
                "warning",
                record.step,
                "Completions earn full marks whatever their row's answer is.",
                {
                    "summary": f"of the latest {_ROLLOUTS} with full marks, {named:.0%} give their own row's answer, "
                    f"and {by_luck:.0%} would by luck.",
                    "samples": rollouts.samples_where(full[:, None] & (rollouts.tokens.own_answer == 0), most=1),
                },
                "read the sample. The verifier may accept any mention of the answer, or may not be reading the row.",
            )
