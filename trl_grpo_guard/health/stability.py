"""Checks that the policy moves at a safe pace."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from .trends import Trend

LARGE_APPROX_KL = 0.1
DRIFT_FACTOR = 10
_SUDDEN_STEPS = 10
_SPIKES_THAT_MATTER, _SPIKE_STEPS = 5, 10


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


@dataclass
class KLSpike(Check):
    """A lone spike does no harm, as the gradient is clipped. It matters when it keeps coming, or the reward falls."""

    link = "updates"
    needs = Evidence.MODEL
    steps: list[int] = field(default_factory=list)  # of the latest spikes

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        loss, settings = record.loss, record.run.settings
        if loss is None or loss.kl is None or "ratio.dropout" in record.open_codes:
            return
        tokens, spikes, bulk, excess = loss.tokens, loss.kl.spikes, loss.kl.bulk, loss.kl.excess
        self.steps = [step for step in self.steps if step > record.step - _SPIKE_STEPS]
        if not (excess > 10 * max(bulk, settings.kl_target) and spikes <= max(3, 0.1 * tokens)):
            if not self.steps and "kl.spike" in record.open_problems:
                yield Passed()
            return
        self.steps.append(record.step)
        capped = settings.kl_clamp is not None
        matters = len(self.steps) >= _SPIKES_THAT_MATTER or record.standing.course == "fallen"
        matters |= "kl.spike" in record.open_problems
        yield Finding(
            "kl.spike",
            "warning" if matters and not capped else "info",
            record.step,
            "A few tokens are far less likely than under the reference, and their KL estimate swamps the rest.",
            {
                "summary": f"{spikes} of {int(tokens):,} tokens lift the mean from {bulk:.2g} to {bulk + excess:.2g}; "
                f"the largest is {loss.kl.largest:.2g}.",
                "tokens": spikes,
            },
            "none needed, as kl_clamp caps them."
            if capped
            else "none needed for a lone spike. If they keep coming, set kl_clamp, to 10 for instance.",
        )


@dataclass
class KLDrift(Check):
    """Learning costs KL. So where the user has set no target, only a sudden climb or one that buys nothing counts."""

    link = "updates"
    recent: list[float] = field(default_factory=list)
    near_target_at: int = 0
    reward: Trend = field(default_factory=Trend)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({**state, "reward": Trend(**state["reward"])})

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        settings, knows_spikes = record.run.settings, Evidence.MODEL in record.run.evidence
        bulk = record.loss.kl.bulk if record.loss and record.loss.kl else record.logged.kl
        if bulk is None or not math.isfinite(bulk) or _kl_is_distorted(record):
            return
        window = 3 if knows_spikes else 7  # A logged KL has its spikes in it.
        self.recent = [*self.recent[1 - window :], float(bulk)]
        kl, limit = median(self.recent), DRIFT_FACTOR * settings.kl_target
        if record.rollouts is not None:
            self.reward.observe(record.rollouts.total, record)
        if kl <= 1.5 * settings.kl_target:
            self.near_target_at = record.step
        sudden = record.step - self.near_target_at <= _SUDDEN_STEPS
        suspect = settings.kl_target_is_meant or sudden or not self.reward.change.exceeds(0.05, 1)
        if not knows_spikes:
            suspect = record.standing.course in ("flat", "fallen")
        elif not settings.kl_target_is_meant and (
            record.standing.course in ("rising", "level") or record.standing.solved
        ):
            suspect = False
        if kl > limit and len(self.recent) == window and suspect:
            yield Finding(
                "kl.drift",
                "warning",
                record.step,
                "The policy has drifted far from the reference.",
                {"summary": f"KL is {kl:.2g} a token, spikes aside, against kl_target={settings.kl_target:g}."},
                "lower learning_rate, or raise beta"
                + ("_max." if settings.adaptive_beta else " or set adaptive_beta=True.")
                + " If this much drift is meant, raise kl_target.",
                magnitude=kl,
            )
        elif kl < limit / 2 or not suspect:
            yield Passed()
