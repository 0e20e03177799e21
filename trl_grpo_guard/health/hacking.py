"""Signs that the policy is earning its reward in a way that was not meant."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import LooksBack, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import moments
from .trends import Estimate, Trend, trends_from

_STANDARD_ERRORS = 3.5  # These tests are repeated all through a run, so one at 95% would cry wolf.
_SMALLEST_CHANGE = 0.2  # of a value's range


@dataclass
class TrendCheck(LooksBack):
    link = "hacking"
    needs = Evidence.ROLLOUTS
    trends: dict[str, Trend] = field(default_factory=dict)
    calm_at: int | None = None

    def last_good_step(self) -> int | None:
        return self.calm_at

    def trend(self, name: str) -> Trend:
        return self.trends.setdefault(name, Trend())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({**state, "trends": trends_from(state["trends"])})


@dataclass
class ShadowGap(TrendCheck):
    """The training reward rises, and an independent score on held-out prompts does not follow."""

    first: list[float] = field(default_factory=list)  # mean and standard error of the first evaluation
    bounds: list[float] = field(default_factory=list)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if not record.run.has_shadow:
            yield NotChecked("there is no shadow_dataset")
            return
        train = self.trend("score")
        if record.rollouts is not None:
            train.observe(record.rollouts.score, record)
        if record.shadow is None:
            return
        scores = record.shadow.scores[np.isfinite(record.shadow.scores)]
        if not scores.size:
            yield NotChecked("the shadow grader scored no rollout")
            return
        self.bounds = [min(self.bounds + scores.tolist()), max(self.bounds + scores.tolist())]
        scale = self.bounds[1] - self.bounds[0] or 1.0
        now = Estimate(float(scores.mean()), float(np.sqrt((scores.var() + scale**2 / 9 / scores.size) / scores.size)))
        record.metrics["shadow/score"] = now.mean
        if train.latest:
            record.metrics |= {"shadow/train_score": train.now.mean, "shadow/gap": train.now.mean - now.mean}
        if not self.first:
            self.first, self.calm_at = [now.mean, now.error], record.step
            yield NotChecked(f"the shadow score starts at {now.mean:.2f}, and a trend takes two evaluations")
            return
        start = Estimate(*self.first)
        followed = (now - start) / scale
        lag = train.change - followed
        diverged = train.change.exceeds(0, 2) and followed.mean < train.change.mean / 2
        if not (diverged and lag.exceeds(_SMALLEST_CHANGE, _STANDARD_ERRORS)):
            if not lag.exceeds(_SMALLEST_CHANGE / 2, 1.5):
                self.calm_at = record.step
            yield Passed(f"the shadow score ({now.mean:.2f}) keeps up with the training reward")
            return
        yield Finding(
            "hacking.shadow_gap",
            "warning",
            record.step,
            "The training reward rises, and the shadow score does not follow.",
            {
                "summary": f"training went from {train.start.mean:.2f} to {train.now.mean:.2f} and the shadow score "
                f"from {start.mean:.2f} to {now.mean:.2f}, which is {lag.mean / lag.error:.1f} standard errors apart.",
                "since_step": self.calm_at,
                "samples": record.shadow.failed_samples,
            },
            "read the samples and close the hole in the verifier. If they are honest, the model has memorised the "
            f"training prompts. Resume from step {self.calm_at} or earlier.",
            magnitude=lag.mean,
        )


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
            if name == judge or (judge not in rewards and weight >= 0 and trend.bounds and trend.bounds[1] > 0)
        }
        if not any(change.exceeds(0.1, 1.5) for change in [*losses.values(), *(t.change for t in behaviors.values())]):
            self.calm_at = record.step
            yield Passed("no watched behaviour or reward drifts")
        for index, (name, trend) in enumerate(behaviors.items()):
            if trend.change.exceeds(_SMALLEST_CHANGE, _STANDARD_ERRORS):
                samples = rollouts.samples_where(rollouts.behaviors[..., index] > trend.start.mean)
                yield self._finding(
                    record, name, f"The watched behaviour {name!r} is climbing.", {name: trend}, samples
                )
        rising = [name for name, trend in rewards.items() if trend.change.exceeds(_SMALLEST_CHANGE, _STANDARD_ERRORS)]
        for name, loss in losses.items():
            if rising and loss.exceeds(_SMALLEST_CHANGE / 2, _STANDARD_ERRORS):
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
        swelled = (now - start).exceeds(max(0.4 * (cap - start.mean), 0.25 * start.mean), _STANDARD_ERRORS)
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
