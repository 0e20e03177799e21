"""Checks on what the reward functions return."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import is_penalty

_CORRECTNESS = re.compile("accura|correct|success|solve", re.IGNORECASE)
_WORTH_A_NOTE = 0.15  # seconds a step


class NonFiniteReward(Check):
    link = "signal"
    needs = Evidence.ROLLOUTS

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None:
            return
        yield Passed()
        for index in np.flatnonzero(rollouts.non_finite.any(axis=(0, 1))):
            name, bad = record.run.reward_names[index], rollouts.non_finite[..., index]
            yield Finding(
                "reward.non_finite",
                "warning",
                record.step,
                f"The reward function {name!r} returned inf or NaN, which is treated as unscored.",
                {
                    "summary": f"{bad.sum()} of {rollouts.present.sum()} rewards were not finite.",
                    "samples": rollouts.samples_where(bad),
                },
                "look for a division by zero or the log of 0. If it is a judge that can fail, wrap it in "
                "rewards.resilient, which tries again.",
                subject=name,
            )


class PartialNone(Check):
    """In a sum of rewards, None counts as 0. Over a whole group that cancels out; over a part it ranks the rollouts."""

    link = "signal"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        run, rollouts = record.run, record.rollouts
        if rollouts is None or run.objective.multi_objective_aggregation != "sum_then_normalize":
            return
        yield Passed()
        counted_as_zero = np.isnan(rollouts.rewards) & ~rollouts.non_finite & np.isfinite(rollouts.total)[..., None]
        others_scored = (np.nan_to_num(rollouts.rewards) != 0).any(axis=1, keepdims=True)
        flagged = counted_as_zero & others_scored & (np.asarray(run.reward_weights) != 0)
        for index in np.flatnonzero(flagged.any(axis=(0, 1))):
            name, missing, scores = run.reward_names[index], flagged[..., index], rollouts.rewards[..., index]
            yield Finding(
                "reward.partial_none",
                "warning",
                record.step,
                f"The reward function {name!r} returned None for part of a group, and that counts as 0.",
                {
                    "summary": f"{missing.sum()} rollouts got 0, beside real scores from {np.nanmin(scores):.3g} to "
                    f"{np.nanmax(scores):.3g}.",
                    "samples": rollouts.samples_where(missing),
                },
                "return the score that such a completion deserves. If it is a judge that failed, return NaN and "
                "wrap it in rewards.resilient, which tries again and then leaves the rollout out.",
                subject=name,
            )


@dataclass
class ConstantReward(Check):
    """One of several rewards has had one value since the run began."""

    link = "signal"
    needs = Evidence.ROLLOUTS
    periodic = True
    rollouts: int = 0
    values: dict[str, list[float]] = field(default_factory=dict)  # up to two distinct ones for each function

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        run = record.run
        if len(run.reward_names) < 2:
            return
        if record.rollouts is not None:
            self.rollouts += int(record.rollouts.present.sum())
            for index in range(len(run.reward_names)):
                seen, scores = self.values.get(str(index), []), record.rollouts.rewards[..., index]
                if len(seen) < 2:
                    self.values[str(index)] = sorted({*seen, *scores[np.isfinite(scores)].tolist()})[:2]
        if self.rollouts < (16 if record.final else 256):
            return
        yield Passed()
        for index, (name, weight) in enumerate(zip(run.reward_names, run.reward_weights, strict=True)):
            seen = self.values.get(str(index), [])
            if weight and len(seen) == 1:
                yield self._finding(record.step, name, seen[0], weight)

    def _finding(self, step: int, name: str, value: float, weight: float) -> Finding:
        # A penalty that never applies also stays at 0, and only its name or its weight can tell it apart.
        earned = value > 0 or (value == 0 and (weight < 0 or is_penalty(name)))
        return Finding(
            "reward.constant",
            "info" if earned else "warning",
            step,
            f"The reward {name!r} is {'already mastered' if earned else 'never earned'}, so it teaches nothing.",
            {
                "summary": f"it was {value:g} whenever it scored one of the first {self.rollouts:,} rollouts.",
                "value": value,
            },
            "none needed." if earned else "try it on a known good completion, and check that the prompt asks for it.",
            subject=name,
        )


@dataclass
class NeverEarned(Check):
    """The same from logs, which show only that a reward's mean has always been 0."""

    link = "signal"
    periodic = True
    steps: int = 0
    has_moved: dict[str, bool] = field(default_factory=dict)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if Evidence.MODEL in record.run.evidence:
            return
        self.steps += record.logged.steps
        for name, mean in record.logged.rewards.items():
            self.has_moved[name] = self.has_moved.get(name, False) or abs(mean) > 0
        if self.steps < 30 or not any(self.has_moved.values()):
            return
        yield Passed()
        for name in (name for name, moved in self.has_moved.items() if not (moved or is_penalty(name))):
            # Logs do not say which reward matters, and many sound runs have a strict format that is never met.
            yield Finding(
                "reward.constant",
                "warning" if _CORRECTNESS.search(name) and "format" not in name.lower() else "info",
                record.step,
                f"The reward {name!r} is never earned, so it teaches nothing.",
                {"summary": f"its mean has been 0 in all of {self.steps:,} steps.", "value": 0.0},
                "try it on a known good completion, and check that the prompt asks for it.",
                subject=name,
            )


class SlowReward(Check):
    """It stores nothing, as times differ from one machine to the next."""

    link = "signal"
    needs = Evidence.MODEL

    def __init__(self) -> None:
        self._steps, self._seconds = 0, np.zeros(1)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.seconds is None:
            return
        self._steps, self._seconds = self._steps + 1, self._seconds + record.seconds
        whole, *each = (self._seconds / self._steps).tolist()
        for name, seconds in zip(record.run.reward_names, each, strict=True):
            if (self._steps >= 5 or record.final) and seconds > max(whole / 2, _WORTH_A_NOTE):
                yield Finding(
                    "reward.slow",
                    "info",
                    record.step,
                    f"The reward {name!r} takes most of each step, while the accelerator waits.",
                    {"summary": f"it takes {seconds:.2g} of {whole:.2g} seconds."},
                    "score the completions of a batch in parallel. Async rewards also run beside each other.",
                    subject=name,
                )
