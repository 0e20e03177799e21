"""Tells a reward that broke from a policy that broke. Going back to a checkpoint cures only the second."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from ..core.checks import LooksBack, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from .score import LASTING_STEPS

_CALM_STEPS, _LEVEL_STEPS = 12, 6


@dataclass
class _Reward:
    calm: list[list[float]] = field(default_factory=list)  # for each step: the mean, the std, the mean length
    low: list[list[float]] = field(default_factory=list)  # the same, since it changed
    calm_until: int = 0
    since: int = 0
    bounds: list[float] = field(default_factory=list)
    retained: float | None = None  # how likely the policy still finds its well-rewarded rollouts, as a share
    explains: bool | None = None  # whether the policy accounts for the change; None until that was tried
    saw_review: bool = False

    @property
    def before(self) -> float:
        return fmean(row[0] for row in self.calm[-_LEVEL_STEPS:])

    @property
    def after(self) -> float:
        return fmean(row[0] for row in self.low)

    @property
    def spread(self) -> float:
        return fmean(row[1] for row in self.calm)

    def noise(self, rollouts: int) -> float:
        return max(
            math.sqrt(fmean((a[0] - b[0]) ** 2 / 2 for a, b in pairwise(self.calm))),
            self.spread / math.sqrt(rollouts),
            1e-9 * abs(self.before),
        )

    def has_changed(self, mean: float, std: float, rollouts: int) -> bool:
        low, high = self.bounds
        if std == 0 and mean < high:
            always_varied = min(row[1] for row in self.calm) > 0 and self.spread > 0.15 * (high - low)
            if always_varied or (mean == low and mean < self.before):
                return True
        return self.before - mean > max(2 * self.noise(rollouts), 0.6 * self.spread, 0.3 * (self.before - low))

    def is_sure(self, rollouts: int, groups: float) -> bool:
        if max(row[1] for row in self.low) == 0 < min(row[1] for row in self.calm):
            return len(self.low) >= 2 and min(len(self.low), len(self.calm)) * groups >= 12
        error = self.noise(rollouts) * math.sqrt(1 / len(self.low) + 1 / min(len(self.calm), _LEVEL_STEPS))
        return self.before - self.after > (4.5 if len(self.low) > 1 else 7) * error


class RewardOutage(LooksBack):
    """A reward changes at once, while the policy finds its earlier, well-rewarded rollouts as likely as before."""

    link = "signal"
    needs = Evidence.MODEL

    def __init__(self) -> None:
        self._rewards: dict[str, _Reward] = {}

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None:
            return
        yield Passed()
        weights, scored = record.run.reward_weights, {}
        for index, weight in enumerate(weights):
            scores = np.sign(weight) * rollouts.rewards[rollouts.kinds != "stage", :, index]
            reward = self._rewards.setdefault(f"{index}", _Reward())
            if weight and (scores := scores[np.isfinite(scores)]).size > 1:
                _follow(reward, scores, record)
                scored[index] = scores.size
        for index, (name, weight) in enumerate(zip(record.run.reward_names, weights, strict=True)):
            reward = self._rewards[f"{index}"]
            if reward.low and index in scored:
                self._explain(reward, scored[index], record, abs(weight))
            if reward.low and not reward.explains:
                record.standing.changed_rewards |= {name}
            if reward.explains is False and record.step - reward.calm_until >= LASTING_STEPS:
                yield _finding(record, name, reward, math.copysign(1, weight))

    def last_good_step(self) -> int | None:
        return min((reward.since - 1 for reward in self._rewards.values() if reward.low), default=None)

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(reward) for name, reward in self._rewards.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rewards = {name: _Reward(**reward) for name, reward in state.items()}

    def _explain(self, reward: _Reward, rollouts: int, record: StepRecord, weight: float) -> None:
        assert record.rollouts is not None
        # Routing passes over mastered rows, which lowers the reward too, unless their reviews fail as well.
        reward.saw_review |= "review" in record.rollouts.kinds or not record.passed_over.get("mastered")
        # While stages are practised, the only real group of a step may be that of a task which always fails.
        is_practising = (record.rollouts.routes[record.rollouts.kinds == "stage"] != "unsolved").any()
        is_constant = reward.low[-1][1] == 0
        is_routed_mix = record.routing is not None and (is_practising or not (reward.saw_review and is_constant))
        if reward.explains is None and not is_routed_mix and reward.is_sure(rollouts, record.groups) and record.recall:
            reward.retained = record.recall(reward.calm_until)
            reward.explains = _policy_explains(reward) or self._was_traded(reward, weight, record)
        if reward.explains is not False and len(reward.low) >= _CALM_STEPS + 4:  # This is its new level.
            reward.calm, reward.low, reward.calm_until, reward.explains = (
                reward.low[-_CALM_STEPS:],
                [],
                record.step,
                None,
            )

    def _was_traded(self, reward: _Reward, weight: float, record: StepRecord) -> bool:
        """It still varies, and the others have gained more than it lost. A policy that learns makes such trades."""
        gained, steps = 0.0, len(reward.low)
        for index, other in self._rewards.items():
            means = [row[0] for row in other.calm + other.low]
            if other is not reward and (earlier := means[-steps - _LEVEL_STEPS : -steps]):
                gained += abs(record.run.reward_weights[int(index)]) * (fmean(means[-steps:]) - fmean(earlier))
        return max(row[1] for row in reward.low) > 0 and gained > weight * (reward.before - reward.after) > 0


def _follow(reward: _Reward, scores: np.ndarray, record: StepRecord) -> None:
    lowest, highest = float(scores.min()), float(scores.max())
    row = [float(scores.mean()), float(scores.std()) if highest > lowest else 0.0, record.logged.length or 0.0]
    reward.bounds = [min([*reward.bounds, lowest]), max([*reward.bounds, highest])]
    if len(reward.calm) < 3 or not reward.has_changed(row[0], row[1], scores.size):
        reward.calm, reward.calm_until = (
            [*reward.calm, *(reward.low if reward.explains is not False else ()), row][-_CALM_STEPS:],
            record.step,
        )
        reward.low, reward.retained, reward.explains, reward.saw_review = [], None, None, False
        return
    reward.since = reward.since if reward.low else record.step
    reward.low = [*reward.low[1 - 2 * _CALM_STEPS :], row]


def _policy_explains(reward: _Reward) -> bool:
    if reward.retained is None:
        return True
    room = reward.before - reward.bounds[0]
    lost = (reward.before - reward.after) / room if room and reward.after < reward.before else 1.0
    length_before, length_after = (fmean(row[2] for row in rows) for rows in (reward.calm, reward.low))
    writes_the_same = length_before / 1.5 <= length_after <= length_before * 1.5
    if writes_the_same and reward.retained > 0.25 and max(row[1] for row in reward.low) == 0 < reward.spread:
        return False  # A policy that still writes those rollouts now and then would not get one value every time.
    return not writes_the_same or max(lost, 0.5 if reward.low[-1][1] == 0 else 0.0) < 2 * (1 - reward.retained) + 0.2


def _finding(record: StepRecord, name: str, reward: _Reward, sign: float) -> Finding:
    kept = record.run.checkpoints and record.run.checkpoints.newest_until(reward.since - 1)
    return Finding(
        "reward.outage",
        "error",
        record.step,
        f"The reward {name!r} went from {sign * reward.before:z.3g} to {sign * reward.after:z.3g} at step "
        f"{reward.since}, and the policy did not change.",
        {
            "summary": f"the policy finds its earlier, well-rewarded rollouts {min(reward.retained or 0, 1):.0%} as "
            "likely as before, and its completions are about as long.",
            "since_step": reward.since,
            "last_good_checkpoint": kept or None,
            "samples": [record.rollouts.sample(0)] if record.rollouts else [],
        },
        "check the judge, sandbox or service behind this reward, and that the data did not change there. Let it "
        "raise when it fails, and wrap it in rewards.resilient. "
        f"Then resume from {kept or f'step {reward.since - 1} or earlier'}.",
        subject=name,
    )
