"""Does the policy keep exploring, and keep making sense?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import finite_mean, successes
from .metrics import tool_choices
from .score import LASTING_STEPS
from .windows import Window, first_step_in, mean_in, remember

COLLAPSED_ENTROPY = 0.3
_WINDOW = 5


@dataclass
class EntropyCollapse(Check):
    """Low entropy is what a solved task looks like too, so this also asks that the task is not solved."""

    link = "updates"
    recent: dict[str, list[float]] = field(default_factory=dict)  # entropy over tokens and tools; the success rate
    peaks: dict[str, float] = field(default_factory=dict)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts = record.rollouts
        if record.logged.reward is None:
            return
        latest = {
            "token": record.logged.entropy,
            "tool": record.metrics.get("entropy/tool"),
            "outcome": _outcome(record),
        }
        for name, value in latest.items():
            if value is not None and math.isfinite(value):
                self.recent[name] = [*self.recent.get(name, [])[1 - _WINDOW :], value]
                self.peaks[name] = max(self.peaks.get(name, 0.0), fmean(self.recent[name]))
        if len(self.recent.get("outcome", [])) < _WINDOW:
            return
        unsolved = fmean(self.recent["outcome"]) < 0.5
        if not record.run.settings.success_is_defined:  # With no mark to reach, a run that has risen may be done.
            unsolved = unsolved and record.standing.course not in ("rising", "level")
        for name, fall in (("tool", 2), ("token", 10)):
            entropy = fmean(self.recent.get(name, [math.inf]))
            if unsolved and entropy < min(COLLAPSED_ENTROPY, self.peaks.get(name, 0.0) / fall):
                top = tool_choices(rollouts).most_common(1) if rollouts else []
                yield Finding(
                    "entropy.collapse",
                    "warning",
                    record.step,
                    f"One {name} choice has taken over while the task is unsolved, so nothing else gets tried.",
                    {
                        "summary": f"entropy over {name}s fell from {self.peaks[name]:.2f} to {entropy:.2f} nats.",
                        "over": f"{name}s",
                        "samples": [rollouts.sample(0) | ({"most_called": top[0][0]} if top else {})]
                        if rollouts
                        else [],
                    },
                    "set TRL's entropy_coef or use_adaptive_entropy, lower learning_rate, and check whether giving "
                    "up earns more than trying.",
                )
                return
        if not unsolved or fmean(self.recent.get("token", [0.0])) > 2 * COLLAPSED_ENTROPY:
            yield Passed()


def _outcome(record: StepRecord) -> float | None:
    """From 0 to 1. Where success is defined it is its rate, counting the rows that routing passed over."""
    rollouts, settings, standing = record.rollouts, record.run.settings, record.standing
    if Evidence.ROLLOUTS not in record.run.evidence:
        return float(standing.solved or standing.course not in ("flat", "fallen"))
    if rollouts is None or not settings.success_is_defined:
        return standing.height
    fresh = successes(rollouts.score[rollouts.kinds == "fresh"], settings)
    rows = len(fresh) + sum(record.passed_over.values())
    return ((finite_mean(fresh) or 0.0) * len(fresh) + record.passed_over.get("mastered", 0)) / rows if rows else None


@dataclass
class EntropyExplosion(Check):
    link = "updates"
    recent: Window = field(default_factory=list)
    lowest: float | None = None  # of the means over a few steps
    high_since: int | None = None

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (entropy := record.logged.entropy) is None or not math.isfinite(entropy):
            return
        remember(self.recent, record, entropy, steps=3, groups=0)
        now = mean_in(self.recent)
        low = self.lowest = now if self.lowest is None else min(self.lowest, now)
        if min(now, entropy) < max(1.6 * low, low + 0.7) - 0.2 * (self.high_since is not None):
            self.high_since = None
            yield Passed()
            return
        self.high_since = self.high_since or first_step_in(self.recent)
        wait = 0 if record.run.objective.entropy_coef > 0 and record.standing.is_falling else LASTING_STEPS
        if wait and (record.standing.course in ("rising", "level") or record.standing.solved):
            yield Passed()  # More variety at no cost in reward is no fault.
        elif record.step - self.high_since + 1 >= wait or record.standing.course == "fallen":
            yield Finding(
                "entropy.explosion",
                "warning",
                record.step,
                "Entropy has climbed, so completions are turning into noise.",
                {
                    "summary": f"it went from {low:.2f} to {now:.2f} nats, and has been high since step "
                    f"{self.high_since}.",
                    "since_step": self.high_since,
                },
                "lower entropy_coef if it is set. Otherwise lower learning_rate, and go back to a checkpoint "
                "from before.",
            )
