"""Checks that the policy moves at a safe pace and keeps exploring."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import finite_mean, successes
from .metrics import tool_choices
from .trends import Trend

LARGE_APPROX_KL = 0.1
DRIFT_FACTOR = 10
COLLAPSED_ENTROPY = 0.3
_SUDDEN_STEPS = 10
_ENTROPY_WINDOW = 5


def _kl_is_distorted(record: StepRecord) -> bool:
    """These faults inflate the KL by themselves, and one fault gets one name."""
    return bool(record.open_codes & {"ratio.dropout", "reference.mismatch"})


class OffPolicy(Check):
    link = "updates"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.loss is None or "ratio.dropout" in record.open_codes:
            return
        approx_kl, clipped = record.loss.approx_kl, record.loss.clipped
        if not approx_kl:  # a batch's first update
            return
        if approx_kl > LARGE_APPROX_KL:
            yield Finding(
                "policy.off_policy",
                "warning",
                record.step,
                "The policy has moved far from the one that sampled the batch that it is still training on.",
                {"summary": f"approximate KL is {approx_kl:.2g}, and {clipped:.0%} of tokens are past the clip range."},
                "lower learning_rate, num_iterations or steps_per_generation.",
                magnitude=approx_kl,
            )
        elif record.rollouts is None and approx_kl < LARGE_APPROX_KL / 10:
            yield Passed()


class KLSpike(Check):
    link = "updates"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        loss, settings = record.loss, record.run.settings
        if loss is None or loss.kl is None or "ratio.dropout" in record.open_codes:
            return
        tokens, spikes, bulk, excess = loss.tokens, loss.kl.spikes, loss.kl.bulk, loss.kl.excess
        if not (excess > 10 * max(bulk, settings.kl_target) and spikes <= max(3, 0.1 * tokens)):
            yield Passed()
            return
        capped = settings.kl_clamp is not None
        yield Finding(
            "kl.spike",
            "info" if capped else "warning",
            record.step,
            "A few tokens are far less likely than under the reference, and their KL estimate swamps the rest.",
            {
                "summary": f"{spikes} of {int(tokens):,} tokens lift the mean from {bulk:.2g} to {bulk + excess:.2g}; "
                f"the largest is {loss.kl.largest:.2g}.",
                "tokens": spikes,
            },
            "none needed, as kl_clamp caps them." if capped else "set kl_clamp, to 10 for instance.",
        )


@dataclass
class KLDrift(Check):
    """Learning costs KL. So where the user has set no target, only a sudden climb or one that buys nothing counts."""

    link = "updates"
    needs = Evidence.MODEL
    recent: list[float] = field(default_factory=list)
    near_target_at: int = 0
    reward: Trend = field(default_factory=Trend)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({**state, "reward": Trend(**state["reward"])})

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.loss is None or record.loss.kl is None or _kl_is_distorted(record):
            return
        bulk, settings = record.loss.kl.bulk, record.run.settings
        if not np.isfinite(bulk):
            return
        self.recent = [*self.recent[-2:], float(bulk)]
        kl, limit = float(np.median(self.recent)), DRIFT_FACTOR * settings.kl_target
        if record.rollouts is not None:
            self.reward.observe(record.rollouts.total, record)
        if kl <= 1.5 * settings.kl_target:
            self.near_target_at = record.step
        sudden = record.step - self.near_target_at <= _SUDDEN_STEPS
        suspect = settings.kl_target_is_meant or sudden or not self.reward.change.exceeds(0.05, 1)
        if kl > limit and len(self.recent) == 3 and suspect:
            yield Finding(
                "kl.drift",
                "warning",
                record.step,
                "The policy has drifted far from the reference.",
                {"summary": f"KL is {kl:.2g} a token with spikes left out, against kl_target={settings.kl_target:g}."},
                "lower learning_rate, or raise beta"
                + ("_max." if settings.adaptive_beta else " or set adaptive_beta=True.")
                + " If this much drift is meant, raise kl_target.",
                magnitude=kl,
            )
        elif kl < limit / 2:
            yield Passed(f"KL is {kl:.2g}")


@dataclass
class EntropyCollapse(Check):
    """Low entropy is what a solved task looks like too, so this also asks that the task is not solved."""

    link = "updates"
    needs = Evidence.ROLLOUTS
    recent: dict[str, list[float]] = field(default_factory=dict)  # entropy over tokens and tools; the outcome
    peaks: dict[str, float] = field(default_factory=dict)
    reward_range: list[float] = field(default_factory=list)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or np.isnan(rollouts.total).all():
            return
        seen = self.reward_range + rollouts.total[np.isfinite(rollouts.total)].tolist()
        self.reward_range = [min(seen), max(seen)]
        latest = {
            "token": record.logged.entropy,
            "tool": record.metrics.get("entropy/tool"),
            "outcome": _outcome(record),
        }
        for name, value in latest.items():
            if value is not None and np.isfinite(value):
                self.recent[name] = [*self.recent.get(name, [])[1 - _ENTROPY_WINDOW :], value]
                self.peaks[name] = max(self.peaks.get(name, 0.0), float(np.mean(self.recent[name])))
        if len(self.recent.get("outcome", [])) < _ENTROPY_WINDOW:
            return
        outcome, (low, high) = np.mean(self.recent["outcome"]), self.reward_range
        unsolved = outcome < (0.5 if record.run.settings.success_is_defined else (low + high) / 2)
        for name, fall in (("tool", 2), ("token", 10)):
            entropy = float(np.mean(self.recent.get(name, np.inf)))
            if unsolved and entropy < min(COLLAPSED_ENTROPY, self.peaks.get(name, 0.0) / fall):
                top = tool_choices(rollouts).most_common(1)
                yield Finding(
                    "entropy.collapse",
                    "warning",
                    record.step,
                    f"One {name} choice has taken over while the task is unsolved, so nothing else gets tried.",
                    {
                        "summary": f"entropy over {name}s fell from {self.peaks[name]:.2f} to {entropy:.2f} nats.",
                        "over": f"{name}s",
                        "samples": [rollouts.sample(0) | ({"most_called": top[0][0]} if top else {})],
                    },
                    "set TRL's entropy_coef or use_adaptive_entropy, lower learning_rate, and check whether giving "
                    "up earns more than trying.",
                )
                return
        if not unsolved or np.mean(self.recent.get("token", 0.0)) > 2 * COLLAPSED_ENTROPY:
            yield Passed()


def _outcome(record: StepRecord) -> float | None:
    """The success rate where success is defined, counting rows that routing passed over; else the mean reward."""
    rollouts, settings = record.rollouts, record.run.settings
    assert rollouts is not None
    if not settings.success_is_defined:
        return finite_mean(rollouts.total)
    fresh = successes(rollouts.score[rollouts.kinds == "fresh"], settings)
    rows = len(fresh) + sum(record.passed_over.values())
    return ((finite_mean(fresh) or 0.0) * len(fresh) + record.passed_over.get("mastered", 0)) / rows if rows else None
