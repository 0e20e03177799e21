"""Checks that a reward function is given the completion, and scores it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.rollouts import Rollouts

_PAIRS = 24


@dataclass
class InconsistentReward(Check):
    """Equal completions of one row should earn the same, up to a judge's noise."""

    link = "signal"
    needs = Evidence.ROLLOUTS
    periodic = True
    gaps: dict[str, list[float]] = field(default_factory=dict)  # between the latest equal completions
    sizes: dict[str, list[float]] = field(default_factory=dict)  # the largest usual std of a step, and usual size

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, run = record.rollouts, record.run
        pairs = _equal_pairs(rollouts) if rollouts is not None else []
        if pairs or record.final:
            yield Passed()
        for index, (name, weight) in enumerate(zip(run.reward_names, run.reward_weights, strict=False)):
            samples = self._take(f"{index}", rollouts, index, pairs) if rollouts is not None else []
            gaps = np.array(self.gaps.get(f"{index}", []))
            if not weight or not (pairs or record.final) or len(gaps) < (12 if record.final else 16):
                continue
            _, spread, size = self.sizes[f"{index}"]
            noise = float(np.sqrt(np.mean(gaps**2) / 2))
            is_open = "reward.inconsistent" in record.open_codes
            if noise > max(0.65 * spread, 0.25 * size) / (1 + is_open) and (gaps > noise).sum() >= 5 - 3 * is_open:
                yield Finding(
                    "reward.inconsistent",
                    "warning",
                    record.step,
                    f"The reward {name!r} gives very different scores to equal completions of one prompt.",
                    {
                        "summary": f"over {len(gaps)} such pairs their std is {noise:.2g}, against {spread:.2g} over "
                        "all completions.",
                        "samples": samples,
                    },
                    "return the scores in the order of the completions, also when they are computed in parallel. "
                    "If it is a judge, lower its temperature.",
                    subject=name,
                )

    def _take(self, key: str, rollouts: Rollouts, index: int, pairs: list[tuple[int, int, int]]) -> list[object]:
        scores = rollouts.rewards[..., index]
        if not (known := scores[np.isfinite(scores)]).size:
            return []
        std, size = float(known.std()), float(np.abs(known).mean())
        usual, largest, usual_size = self.sizes.get(key, (std, std, size))
        usual += (std - usual) / 5
        self.sizes[key] = [usual, max(usual, largest), usual_size + (size - usual_size) / 5]
        gaps = [(abs(scores[g, a] - scores[g, b]), g, a, b) for g, a, b in pairs]
        if not (gaps := [gap for gap in gaps if np.isfinite(gap[0])]):
            return []
        self.gaps[key] = [*self.gaps.get(key, []), *(float(gap[0]) for gap in gaps)][-2 * _PAIRS :]
        _, group, first, second = max(gaps)
        return [rollouts.sample(group, first), rollouts.sample(group, second)]


def _equal_pairs(rollouts: Rollouts) -> list[tuple[int, int, int]]:
    """Each is a group, and two of its rollouts. No rollout is paired with more than its neighbours in order."""
    pairs = []
    groups = zip(rollouts.completion_hashes.tolist(), rollouts.prompt_hashes.tolist(), strict=True)
    for group, (completions, prompts) in enumerate(groups):
        if len(set(completions)) < len(completions):
            keys = sorted(
                (key, place) for place, key in enumerate(zip(completions, prompts, strict=True)) if key[0] >= 0
            )
            pairs += [(group, first[1], second[1]) for first, second in pairwise(keys) if first[0] == second[0]]
    return pairs


@dataclass
class Unscored(Check):
    link = "signal"
    periodic = True
    groups: float = 0.0  # since the last look
    unscored: float = 0.0
    unscored_by: dict[str, float] = field(default_factory=dict)  # groups, for each function that has yet to score one

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, logged, run = record.rollouts, record.logged, record.run
        if rollouts is not None:
            missing = np.isnan(rollouts.total) & ~rollouts.non_finite.any(axis=2)
            self._count(record.groups, float(missing[rollouts.present].mean()))
            has_scored = (np.isfinite(rollouts.rewards) | rollouts.non_finite).any(axis=(0, 1))
            for name, scored in zip(run.reward_names, has_scored.tolist(), strict=False):
                waited = self.unscored_by.get(name, 0.0)
                self.unscored_by[name] = -1.0 if scored or waited < 0 else waited + record.groups
        elif Evidence.ROLLOUTS not in run.evidence and logged.length is not None:
            self._count(record.groups, float(logged.reward is None or logged.reward != logged.reward))
        if self.groups < (2 if record.final else 16):
            return
        share, groups, self.groups, self.unscored = self.unscored / self.groups, self.groups, 0.0, 0.0
        if share < 0.15:
            yield Passed()
        if share >= 0.3:
            message = f"{share:.0%} of rollouts get no reward at all, so they teach nothing."
            yield self._finding(
                record, message, f"the reward functions returned None for them or failed, in {groups:,.0f} groups."
            )
            return
        for name, weight in zip(run.reward_names, run.reward_weights, strict=False):
            if weight and (waited := self.unscored_by.get(name, 0.0)) >= 64:
                message = f"The reward {name!r} has never scored a rollout."
                yield self._finding(record, message, f"it returned None for all of {waited:,.0f} groups.", name)

    def _count(self, groups: float, share: float) -> None:
        self.groups, self.unscored = self.groups + groups, self.unscored + share * groups

    def _finding(self, record: StepRecord, message: str, summary: str, subject: str = "") -> Finding:
        rollouts = record.rollouts
        samples = rollouts.samples_where(np.isnan(rollouts.rewards).any(axis=2), most=1) if rollouts else []
        fix = (
            "call the verifier by hand on such a row. It may be unable to read the reference answer, or its service "
            "may be down."
        )
        return Finding(
            "reward.unscored", "warning", record.step, message, {"summary": summary, "samples": samples}, fix, subject
        )


@dataclass
class HiddenTokens(Check):
    """Decoding drops special tokens. That matters when the model writes them and a reward never varies."""

    link = "signal"
    needs = Evidence.MODEL
    periodic = True
    groups: int = 0
    with_hidden: float = 0.0
    token_ids: list[int] = field(default_factory=list)
    constant: dict[str, float | None] = field(default_factory=dict)  # each function's one value; None once it varies

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, run = record.rollouts, record.run
        if not run.dropped_tokens:
            return
        if rollouts is not None and rollouts.tokens is not None:
            ends = np.stack([rollouts.tokens.first_dropped, rollouts.tokens.last_dropped])
            self.groups += len(rollouts.routes)
            self.with_hidden += float((ends[0] >= 0).mean(axis=1).sum())
            self.token_ids = sorted({*self.token_ids, *map(int, ends[ends >= 0])})[:8]
            for index, name in enumerate(run.reward_names):
                for value in set(rollouts.rewards[..., index][np.isfinite(rollouts.rewards[..., index])].tolist()):
                    self.constant[name] = value if self.constant.setdefault(name, value) == value else None
        yield Passed()
        weights = dict(zip(run.reward_names, run.reward_weights, strict=True))
        unearned = [
            name for name, value in self.constant.items() if value is not None and value <= 0 < weights.get(name, 0)
        ]
        if unearned and self.groups >= (2 if record.final else 16) and self.with_hidden >= 0.2 * self.groups:
            tokens = ", ".join(run.dropped_tokens[each] for each in self.token_ids if each in run.dropped_tokens)
            yield Finding(
                "reward.hidden_tokens",
                "warning",
                record.step,
                f"The model writes {tokens}, which decoding drops before the reward functions read the text.",
                {
                    "summary": f"they are special tokens, {self.with_hidden / self.groups:.0%} of completions hold "
                    f"one, and the reward {unearned[0]!r} has never been earned.",
                    "samples": [rollouts.sample(0)] if rollouts else [],
                },
                "add them as plain tokens, with tokenizer.add_tokens, or decode completion_ids in the reward function "
                "with skip_special_tokens=False.",
            )
