"""What an adapter computes from a step's rollouts before it makes the record: metrics, means and answers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..monitor.records import Logged, RunFacts
from ..monitor.rollouts import ROUTES, Rollouts, as_text, finite_mean, live_groups, successes, tool_calls

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label", "gold", "reference")
_WORD = re.compile(r"-?\w+(?:[./]\d+)?")
_ANSWERS_KNOWN = 256
_LONGEST_ANSWER = 60  # characters
_READ_CHARACTERS = 400  # at each end of a completion


def rollout_metrics(rollouts: Rollouts, run: RunFacts) -> dict[str, float]:
    """The `guard/` metrics of a step's rollouts, without that prefix."""
    metrics: dict[str, float | None] = {f"groups/{route}": float(np.mean(rollouts.routes == route)) for route in ROUTES}
    repeats = np.diff(np.sort(rollouts.completion_hashes, axis=1), axis=1) == 0
    if np.isfinite(rollouts.completion_hashes[0, 0]):
        metrics["completions/duplicates"] = float(repeats.sum() / rollouts.present.sum())
    if rollouts.knows_truncation:
        metrics["completions/truncated"] = float(rollouts.truncated[rollouts.present].mean())
    metrics["reward/fresh"] = finite_mean(rollouts.total[rollouts.kinds == "fresh"])
    if run.settings.success_is_defined:
        correct = successes(rollouts.score, run.settings)
        metrics |= {
            f"success/{kind}": finite_mean(correct[rollouts.kinds == kind]) for kind in ("fresh", "stage", "review")
        }
    for index, name in enumerate(run.behavior_names):
        metrics[f"behavior/{name}"] = finite_mean(rollouts.behaviors[rollouts.kinds != "stage", :, index])
    if choices := tool_choices(rollouts):
        metrics["entropy/tool"] = choice_entropy(list(choices.values()))
    return {name: value for name, value in metrics.items() if value is not None}


def rollout_means(rollouts: Rollouts, run: RunFacts) -> Logged:
    """What a trainer would log of these rollouts. Stages are left out, as they are easier than the task."""
    real = rollouts.present & (rollouts.kinds != "stage")[:, None]
    by_name = {name: finite_mean(rollouts.rewards[..., index][real]) for index, name in enumerate(run.reward_names)}
    totals = rollouts.total[real & np.isfinite(rollouts.total)]
    calls = sum(tool_choices(rollouts).values()) / rollouts.present.sum() if run.tool_names else None
    return Logged(
        tool_calls=calls,
        steps=1,
        reward=float(totals.mean()) if totals.size else None,
        reward_std=float(totals.std()) if totals.size else None,
        rewards={name: mean for name, mean in by_name.items() if mean is not None},
        tied=1 - float(live_groups(rollouts).mean()),
        length=finite_mean(rollouts.lengths[real]),
        truncated=finite_mean(rollouts.truncated[real]) if rollouts.knows_truncation else None,
    )


def tool_choices(rollouts: Rollouts) -> Counter[str]:
    return Counter(str(call.get("name")) for completion in rollouts.completions for call in tool_calls(completion))


def choice_entropy(counts: list[int]) -> float:
    """H = −Σ p log p, in nats."""
    shares = np.asarray(counts) / sum(counts)
    return float(abs(shares @ np.log(shares)))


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
        counts = Counter(self._recent)
        read = [(np.nan, np.nan)] * len(completions)
        for row, own in zip(range(0, len(completions), every), answers, strict=True):
            named = [word for word in _words(completions[row]) if word in counts] if own else []
            if named:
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
