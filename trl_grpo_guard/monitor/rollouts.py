"""The rollouts of one step. Shapes: G groups, N rollouts in the largest, F reward functions, B behaviour functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np

from ..settings import RunSettings

ROUTES = ("train", "mastered", "unsolved", "blocked", "unscored")
_SAMPLE_CHARACTERS = 2000


@dataclass
class TokenFacts:
    """What the token ids show of each rollout. Each array is (G, N)."""

    trained: np.ndarray
    padding: np.ndarray  # trained padding
    foreign: np.ndarray  # trained although the rollout's own mask excludes them
    double_bos: np.ndarray
    prompt_length: np.ndarray
    ends_early: np.ndarray  # short of the length limit, and with no stop token
    logp: np.ndarray  # of the whole completion, as the sampler reported it
    of_another_row: np.ndarray  # its prompt's ids hold the prompt of another row, and not its own
    first_dropped: np.ndarray  # the id of a token that decoding drops, or -1
    last_dropped: np.ndarray


@dataclass
class Rollouts:
    """The groups generated for one step, routed-out ones included. NaN means unscored, or not known.

    A group with fewer than N rollouts is filled up with places that are not `present`, whose numbers are NaN.
    """

    present: np.ndarray  # (G, N)
    rewards: np.ndarray  # (G, N, F), unweighted
    total: np.ndarray  # (G, N), the weighted sum
    score: np.ndarray  # (G, N), the reward that decides success
    behaviors: np.ndarray  # (G, N, B)
    lengths: np.ndarray  # (G, N), the model's own tokens
    truncated: np.ndarray  # (G, N)
    prompts: list[Any]  # G × N, row by row
    completions: list[Any]  # G × N
    routes: np.ndarray  # (G,), of ROUTES
    kinds: np.ndarray  # (G,): fresh, stage, review or retry
    tasks: list[str]  # G ledger names, empty strings with no ledger
    non_finite: np.ndarray  # (G, N, F), where a function returned inf or NaN
    steps_vary: np.ndarray  # (G,), whether step rewards differ between rollouts
    prompt_hashes: np.ndarray  # (G, N)
    completion_hashes: np.ndarray  # (G, N)
    knows_truncation: bool = True
    tokens: TokenFacts | None = None  # with `Evidence.MODEL`
    advantages: np.ndarray | None = None  # (G, N)
    slices: list[tuple[str, ...]] = field(default_factory=list)  # G or none, such as ("source=gsm8k",)
    stages: list[str] = field(default_factory=list)  # G or none: which stage a group is and what it changes, or ""
    answers: list[str] = field(default_factory=list)  # G or none: the row's answer where it is short, or ""

    @property
    def has_text(self) -> bool:
        """Whether the completions were given."""
        return bool(np.isfinite(self.completion_hashes[0, 0]))

    @classmethod
    def concatenate(cls, parts: Sequence["Rollouts"]) -> "Rollouts":
        return _joined(list(parts))

    def select(self, groups: np.ndarray) -> "Rollouts":
        """Only these groups."""
        count, size = self.total.shape

        def chosen(value: Any) -> Any:
            if isinstance(value, Rollouts | TokenFacts):
                return type(value)(*(chosen(getattr(value, item.name)) for item in fields(value)))
            if isinstance(value, np.ndarray):
                return value[groups]
            if not isinstance(value, list) or not value:
                return value
            each = 1 if len(value) == count else size
            return [item for group in groups for item in value[group * each : (group + 1) * each]]

        return self if len(groups) == count else chosen(self)

    def sample(self, group: int, rollout: int = 0) -> dict[str, Any]:
        """One rollout, in the form of `evidence["samples"]`."""
        row = group * self.total.shape[1] + rollout
        return as_sample(self.prompts[row], self.completions[row], reward=self.total[group, rollout])

    def samples_where(self, flagged: np.ndarray, most: int = 2) -> list[dict[str, Any]]:
        return [self.sample(group, rollout) for group, rollout in np.argwhere(flagged & self.present)[:most]]


def _joined(parts: list[Any]) -> Any:
    first = parts[0]
    if first is None or isinstance(first, bool) or len(parts) == 1:
        return first
    if is_dataclass(first):
        return type(parts[0])(*(_joined([getattr(part, item.name) for part in parts]) for item in fields(first)))
    return [item for part in parts for item in part] if isinstance(first, list) else np.concatenate(parts)


def as_sample(prompt: Any, completion: Any, **scores: float) -> dict[str, Any]:
    return {
        "prompt": as_text(prompt)[-_SAMPLE_CHARACTERS:],
        "completion": as_text(completion)[:_SAMPLE_CHARACTERS],
    } | scores


def as_text(turns: Any) -> str:
    if isinstance(turns, str):
        return turns
    lines = []
    for message in turns:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = " ".join(part.get("text") or f"[{part.get('type')}]" for part in content)
        # A response template moves the thoughts out of the content.
        thoughts = message.get("reasoning_content", message.get("thinking"))
        if thoughts is not None:
            content = f"<think>{thoughts}</think>{content}"
        calls = "".join(f" {call.get('name')}({call.get('arguments')})" for call in tool_calls([message]))
        lines.append(f"{message.get('role')}: {content}{calls}")
    return "\n".join(lines)


def tool_calls(completion: Any) -> list[dict[str, Any]]:
    """The `name` and `arguments` of each call in a completion."""
    messages = [] if isinstance(completion, str) else completion
    return [call.get("function", call) for message in messages for call in message.get("tool_calls") or []]


def moments(values: np.ndarray, axis: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and std (with Bessel's correction, as in TRL) of the finite values. Undefined ones are NaN."""
    scored = np.isfinite(values)
    count = scored.sum(axis=axis, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(scored, values, 0.0).sum(axis=axis, keepdims=True) / count
        variance = (np.where(scored, values - mean, 0.0) ** 2).sum(axis=axis, keepdims=True) / (count - 1)
    std = np.where(count > 1, np.sqrt(np.abs(variance)), np.nan)
    return count.squeeze(axis), mean.squeeze(axis), std.squeeze(axis)


def finite(values: np.ndarray) -> list[float]:
    """For the few numbers of one step, plain lists are quicker than numpy."""
    return values[np.isfinite(values)].tolist()


def mean_and_std(values: list[float]) -> tuple[float, float]:
    """The std of equal values is exactly 0."""
    mean = math.fsum(values) / len(values)
    return mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values)) if min(values) < max(values) else 0.0


def finite_mean(values: np.ndarray) -> float | None:
    scored = values[np.isfinite(values)]
    return float(scored.mean()) if scored.size else None


def live_groups(rollouts: Rollouts) -> np.ndarray:
    """Those with something to learn from. No scale is assumed, so only a tie counts as dead."""
    highest, lowest = np.fmax.reduce(rollouts.total, axis=1), np.fmin.reduce(rollouts.total, axis=1)
    return (highest - lowest > 2e-6 * np.abs(highest)) | rollouts.steps_vary


def is_correct(score: Any, settings: RunSettings) -> Any:
    # Rewards pass through float32, where 0.9 comes out just under the threshold 0.9.
    return score >= settings.success_threshold - 1e-6 * abs(settings.success_threshold)


def successes(score: np.ndarray, settings: RunSettings) -> np.ndarray:
    """1 for a correct rollout, 0 for a wrong one and NaN for an unscored one."""
    return np.where(np.isfinite(score), is_correct(score, settings), np.nan)
