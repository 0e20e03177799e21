"""The tally of a row audit. It keeps numbers for each row, and text only for a few examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.records import RunFacts
from ..monitor.rollouts import Rollouts, live_groups, moments

USEFUL, TOO_EASY, TOO_HARD, TIED, UNSCORED = STATUSES = ("useful", "too easy", "too hard", "tied", "unscored")
EXAMPLES = 3
_KINDS_OF_EXAMPLE = 24


@dataclass(frozen=True)
class RowNotes:
    """What a row shows before it is sampled."""

    row: int
    task: str
    prompt_key: int
    holds_answer: bool
    holds_other_answer: bool  # that of another row, which shows how often it happens by chance
    too_long: int = 0  # its tokens, if the sampler cannot take it


def with_signal(rollouts: Rollouts, facts: RunFacts) -> np.ndarray:
    return rollouts.routes == "train" if facts.settings.group_routing else live_groups(rollouts)


class RowTally:
    def __init__(self, facts: RunFacts) -> None:
        size, functions = facts.group_size or 0, len(facts.reward_names)
        self._facts = facts
        self._type = np.dtype(
            [
                *((name, np.int64) for name in ("row", "task", "prompt_key", "prompt_length")),
                *((name, bool) for name in ("sampled", "live", "holds_answer", "holds_other_answer")),
                ("rewards", np.float32, (size, functions)),
                ("lengths", np.int32, (size,)),
                ("truncated", bool, (size,)),
            ]
        )
        self._parts = [np.zeros(0, self._type)]
        self._kept_of_kind: Counter[str] = Counter()
        self.count = 0
        self.tasks: dict[str, int] = {}
        self.examples: list[dict[str, Any]] = []
        self.findings: dict[tuple[str, str], Finding] = {}

    @property
    def rows(self) -> np.ndarray:
        """In the order of the dataset."""
        if len(self._parts) > 1:
            self._parts = [(rows := np.concatenate(self._parts))[np.argsort(rows["row"])]]
        return self._parts[0]

    def entry(self, notes: Sequence[RowNotes], rollouts: Rollouts | None, found: Sequence[Finding]) -> dict[str, Any]:
        """One batch as plain data. `rollouts` starts with a group for each row that is not too long."""
        rows = np.zeros(len(notes), self._type)
        for name in ("row", "prompt_key", "holds_answer", "holds_other_answer"):
            rows[name] = [getattr(note, name) for note in notes]
        rows["prompt_length"], rows["rewards"] = [note.too_long for note in notes], np.nan
        rows["sampled"] = sampled = rows["prompt_length"] == 0
        examples = []
        if rollouts is not None and rollouts.tokens is not None:
            count = int(sampled.sum())
            rows["live"][sampled] = with_signal(rollouts, self._facts)[:count]
            rows["prompt_length"][sampled] = rollouts.tokens.prompt_length[:count].max(axis=1)
            for name in ("rewards", "lengths", "truncated"):
                rows[name][sampled] = getattr(rollouts, name)[:count]
            examples = self._examples(rows[sampled], rollouts)
        return {
            "columns": {name: rows[name].tolist() for name in self._type.names or () if name != "task"},
            "tasks": [note.task for note in notes],
            "examples": examples,
            "findings": [each.to_dict() for each in found if (each.code, each.subject) not in self.findings],
        }

    def add(self, entry: dict[str, Any]) -> None:
        rows = np.zeros(len(entry["tasks"]), self._type)
        for name, values in entry["columns"].items():
            rows[name] = np.array(values, self._type[name].base)
        rows["task"] = [self.tasks.setdefault(task, len(self.tasks)) for task in entry["tasks"]]
        self._parts.append(rows)
        self.count += len(rows)
        self.examples += entry["examples"]
        self._kept_of_kind.update(example["kind"] for example in entry["examples"])
        for finding in (Finding(**stored) for stored in entry["findings"]):
            self.findings.setdefault((finding.code, finding.subject), finding)

    def _examples(self, rows: np.ndarray, rollouts: Rollouts) -> list[dict[str, Any]]:
        """A row's status is known only at the end, so a few are kept for each reward at which groups tie."""
        kept, examples = self._kept_of_kind.copy(), []
        means = moments(rollouts.score)[1]
        for group, row in enumerate(rows):
            kind = (
                USEFUL if row["live"] else f"{means[group]:.1g}" if abs(means[group]) < 0.5 else f"{means[group]:.2g}"
            )
            if kept[kind] < EXAMPLES and (kind in kept or kind == USEFUL or len(kept) < _KINDS_OF_EXAMPLE):
                kept[kind] += 1
                best = int(np.nan_to_num(rollouts.total[group], nan=-np.inf).argmax())
                examples.append({"kind": kind, "row": int(row["row"])} | rollouts.sample(group, best))
        return examples


@dataclass(frozen=True)
class Graded:
    """The rows with their statuses. Arrays are (rows,) or (rows, rollouts), and NaN is unscored."""

    rows: np.ndarray
    total: np.ndarray
    passed: np.ndarray
    status: np.ndarray
    pass_mark: float
    is_mark_relative: bool  # It is only the top of what these rollouts earned, so some pass whatever they are worth.

    @property
    def pass_rate(self) -> np.ndarray:
        return moments(self.passed)[1]

    def too_long(self, context: int | None) -> np.ndarray:
        return ~self.rows["sampled"] | (self.rows["prompt_length"] >= (context or np.inf))

    def columns(self) -> dict[str, np.ndarray]:
        _, mean, std = moments(self.total)
        return {
            "row": self.rows["row"],
            "pass_rate": self.pass_rate,
            "reward_mean": mean,
            "reward_std": std,
            "truncated": np.where(self.rows["sampled"], self.rows["truncated"].mean(axis=1), np.nan),
            "status": self.status,
        }


def grade(rows: np.ndarray, facts: RunFacts, success: int | None, right_score: float | None) -> Graded:
    """A row whose rewards vary is useful. One that ties is too easy at full marks, and too hard at the bottom."""
    weighted = rows["rewards"].astype(float) * facts.reward_weights
    total = np.where(np.isnan(weighted).all(axis=2), np.nan, np.nansum(weighted, axis=2))
    score = total if success is None else rows["rewards"][..., success].astype(float)
    if success is None:
        judged = [(weighted[..., i], facts.reward_names[i], w) for i, w in enumerate(facts.reward_weights) if w]
    else:
        judged = [(score, facts.reward_names[success], 1.0)]
    low, top = np.sum([(0.0, 0.0), *(_usual_range(*each, len(judged) == 1) for each in judged)], axis=0)
    known = score[np.isfinite(score)]
    is_unit = len(judged) == 1 and judged[0][2] == 1 and ((known >= 0) & (known <= 1)).all()
    mark = facts.settings.success_threshold
    is_relative = not (facts.settings.success_is_defined or is_unit) and right_score is None
    if not facts.settings.success_is_defined and (right_score is not None or not is_unit):
        top = top if right_score is None else right_score
        mark = top - 0.1 * max(top - low, 0.0)
    passed = np.where(np.isfinite(score), score >= mark - 1e-6 * abs(mark), np.nan)
    rate, mean = moments(passed)[1], moments(score)[1]
    at_the_bottom = mean <= max(low + 0.15 * (mark - low), 0.0 if mark > 0 else -np.inf)
    status = np.select(
        [rows["live"], np.isfinite(total).sum(axis=1) < 2, rate == 1, (rate == 0) & at_the_bottom],
        [USEFUL, UNSCORED, TOO_EASY, TOO_HARD],
        TIED,
    )
    return Graded(rows, total, passed, status.astype(object), float(mark), is_relative)


def _usual_range(scores: np.ndarray, name: str, weight: float, is_alone: bool) -> tuple[float, float]:
    """A usual failure's reward and full marks, from what loses and wins within groups, which no outlier moves."""
    scored = scores[np.isfinite(scores).any(axis=1)]
    if not scored.size:
        return 0.0, 0.0
    lowest, highest = np.nanmin(scored, axis=1), np.nanmax(scored, axis=1)
    varies = highest > lowest
    if varies.any():
        low = min(float(np.median(lowest[varies])), float(lowest[~varies].min(initial=np.inf)))
        return low, float(np.quantile(highest[varies], 0.75, method="higher"))
    is_never_earned = highest.max() <= 0 < weight and lowest.min() == highest.max() and is_alone
    low = min(float(lowest.min()), 0.0 if is_alone else np.inf)
    return low, weight if is_never_earned else float(highest.max())
