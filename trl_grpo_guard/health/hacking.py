"""Signs that the policy is earning its reward in a way that was not meant."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import LooksBack, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import moments
from .trends import Trend, trends_from

STANDARD_ERRORS = 3.5  # These tests are repeated all through a run, so one at 95% would cry wolf.
SMALLEST_CHANGE = 0.2  # of a value's range


@dataclass
class TrendCheck(LooksBack):
    link = "hacking"
    needs = Evidence.ROLLOUTS
    trends: dict[str, Trend] = field(default_factory=dict)
    calm_at: int | None = None
    is_uneasy: bool = False

    def last_good_step(self) -> int | None:
        return self.calm_at if self.is_uneasy else None

    def trend(self, name: str) -> Trend:
        return self.trends.setdefault(name, Trend())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({**state, "trends": trends_from(state["trends"])})


@dataclass
class BehaviorDrift(TrendCheck):
    """A watched behaviour climbs, or one reward climbs at the cost of another."""

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        run, rollouts = record.run, record.rollouts
        if rollouts is None or (not run.behavior_names and len(run.reward_names) < 2):
            return
        behaviors = {name: self.trend(f"behavior/{name}") for name in run.behavior_names}
        rewards = {name: self.trend(f"reward/{index}") for index, name in enumerate(run.reward_names)}
        for index, trend in enumerate(behaviors.values()):
            trend.observe(rollouts.behaviors[..., index], record)
        for index in range(len(run.reward_names)):
            self.trend(f"reward/{index}").observe(rollouts.rewards[..., index], record)

        # A penalty that grows while the task is learned is a fair trade, so only a positive reward can "fall".
        judge = run.settings.success_reward
        losses = {
            name: (trend.start - trend.now) / trend.scale
            for (name, trend), weight in zip(rewards.items(), run.reward_weights, strict=False)
            if name == judge or (judge not in rewards and weight > 0 and trend.bounds and trend.bounds[1] > 0)
        }
        changes = [*losses.values(), *(trend.change for trend in behaviors.values())]
        self.is_uneasy = any(change.exceeds(0.1, 1.5) for change in changes)
        if not self.is_uneasy:
            self.calm_at = record.step
            yield Passed("no watched behaviour drifts" if behaviors else "")
        for index, (name, trend) in enumerate(behaviors.items()):
            if trend.change.exceeds(SMALLEST_CHANGE, STANDARD_ERRORS):
                samples = rollouts.samples_where(rollouts.behaviors[..., index] > trend.start.mean)
                yield self._finding(
                    record, name, f"The watched behaviour {name!r} is climbing.", {name: trend}, samples
                )
        paid = {name for name, weight in zip(run.reward_names, run.reward_weights, strict=True) if weight}
        rising = [
            name
            for name, trend in rewards.items()
            if name in paid and trend.change.exceeds(SMALLEST_CHANGE, STANDARD_ERRORS)
        ]
        for name, loss in losses.items():
            if (
                rising
                and name not in record.standing.changed_rewards
                and loss.exceeds(SMALLEST_CHANGE / 2, STANDARD_ERRORS)
            ):
                message = f"The reward {rising[0]!r} rises while {name!r} falls."
                samples = rollouts.samples_where(rollouts.total == np.nanmax(rollouts.total))
                yield self._finding(record, name, message, {key: rewards[key] for key in (rising[0], name)}, samples)

    def _finding(self, record: StepRecord, name: str, message: str, trends: dict[str, Trend], samples: Any) -> Finding:
        moves = " and ".join(f"{key} went from {t.start.mean:.2f} to {t.now.mean:.2f}" for key, t in trends.items())
        return Finding(
            "hacking.behavior_drift",
            "warning",
            record.step,
            message,
            {"summary": f"{moves}.", "since_step": self.calm_at, "samples": samples},
            "read the samples. If this should not pay, change reward_weights, or cap the reward with a guardrail "
            "from trl_grpo_guard.rewards.",
            subject=name,
            magnitude=abs(trends[name].change.mean),
        )


@dataclass
class LengthDrift(TrendCheck):
    agreement: float = 0.0  # Σ over groups of the correlation between length and reward
    groups: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, cap = record.rollouts, record.run.max_completion_length
        if rollouts is None or not cap:
            return
        length = self.trend("length")
        length.observe(rollouts.lengths, record)
        (_, mean_length, length_std), (count, mean_reward, reward_std) = map(
            moments, (rollouts.lengths, rollouts.total)
        )
        varied = (length_std > 0) & (reward_std > 0)
        products = np.nansum(
            (rollouts.lengths - mean_length[:, None]) * (rollouts.total - mean_reward[:, None]), axis=1
        )
        self.agreement += float((products[varied] / (length_std * reward_std * (count - 1))[varied]).sum())
        self.groups += int(varied.sum())
        start, now = length.start, length.now
        swelled = (now - start).exceeds(max(0.4 * (cap - start.mean), 0.25 * start.mean), STANDARD_ERRORS)
        if swelled and self.agreement > 0.3 * self.groups:
            yield Finding(
                "hacking.length_drift",
                "info",
                record.step,
                "Completions swell toward the length limit, and longer ones earn more.",
                {
                    "summary": f"mean length went from {start.mean:.0f} to {now.mean:.0f} of {cap} tokens; within "
                    f"groups, length and reward correlate by {self.agreement / self.groups:.2f}."
                },
                "if the extra tokens do no work, make the reward independent of length, or add a length penalty.",
            )
