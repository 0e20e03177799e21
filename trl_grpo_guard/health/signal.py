"""Do rewards vary within groups? Only then do they teach. Tied at full marks a group is solved, which is no fault."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import live_groups, moments
from ..core.story import cause_of
from .entropy import COLLAPSED_ENTROPY
from .score import LASTING_STEPS
from .windows import Window, groups_in, mean_in, remember

_FEWEST_GROUPS = 16
_LOGGED_STEPS, _LOGGED_GROUPS = 30, 32


@dataclass
class GroupSignal(Check):
    link = "signal"
    needs = Evidence.ROLLOUTS
    periodic = True
    groups: int = 0  # since the last look
    live: int = 0
    solved: int = 0
    had_signal: bool = False
    recent_live: Window = field(default_factory=list)
    recent_stuck: Window = field(default_factory=list)
    earlier: list[float] = field(default_factory=lambda: [0.0, 0.0])  # groups and live ones, fading

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        is_open = "signal.weak" in record.open_codes
        # A run that has learned what it can ties in long stretches, and gets the full wait.
        has_learned = record.standing.course in ("rising", "level") and not record.standing.is_falling
        if record.rollouts is not None and self._count(record) and not (is_open or has_learned):
            groups = groups_in(self.recent_live)
            yield self._weak(record, groups, mean_in(self.recent_live) * groups, mean_in(self.recent_stuck) * groups)
            self.groups = self.live = self.solved = 0
        is_back = is_open and record.rollouts is not None and self.live >= 3 and mean_in(self.recent_live) >= 0.2
        if is_back:
            yield Passed("rewards vary within groups again")
            self.groups = self.live = self.solved = 0
        if not record.is_due(record.run.settings.signal_steps) or not self.groups:
            return
        stuck = self.groups - self.live - self.solved
        if self.live >= 0.05 * self.groups or stuck <= 0.25 * self.groups:
            solved = f", and {self.solved:,} are solved" if self.solved else ""
            yield Passed(f"rewards vary in {self.live:,} of the latest {self.groups:,} groups{solved}")
        elif self.groups < (2 if record.final else 8 if record.step > 1 else _FEWEST_GROUPS):
            yield NotChecked(f"rewards vary in none of {self.groups} groups, which is too few to tell")
            return
        elif not record.final or record.step == 1 or self.groups >= _FEWEST_GROUPS or not self.had_signal:
            yield self._weak(record, self.groups, self.live, stuck)
        self.had_signal = self.live > 0
        self.groups = self.live = self.solved = 0

    def _count(self, record: StepRecord) -> bool:
        """Return whether the latest groups are dead beyond what chance or a short dip would explain."""
        rollouts, solved = record.rollouts, record.standing.solved_groups
        assert rollouts is not None
        live = rollouts.routes == "train" if record.run.settings.group_routing else live_groups(rollouts)
        solved = ~live & (False if solved is None else solved)
        self.groups += len(live)
        self.live += int(live.sum())
        self.solved += int(solved.sum())

        fade = min(1.0, 400 / (self.earlier[0] or 1))
        self.earlier = [fade * self.earlier[0] + len(live), fade * self.earlier[1] + float(live.sum())]
        rate = self.earlier[1] / self.earlier[0]
        wait = (LASTING_STEPS, min(max(_FEWEST_GROUPS, round(12 / rate)), 240)) if rate else (0, _FEWEST_GROUPS)
        remember(self.recent_stuck, record, float((~live & ~solved).mean()), *wait)
        is_full = remember(self.recent_live, record, float(live.mean()), *wait)
        return is_full and mean_in(self.recent_live) <= min(0.05, rate / 8) and mean_in(self.recent_stuck) > 0.75

    def _weak(self, record: StepRecord, groups: float, live: float, stuck: float) -> Finding:
        return _weak_signal(
            record, f"they vary in {live:,.0f} of {groups:,.0f} groups; {stuck:,.0f} tie short of success."
        )


@dataclass
class LoggedSignal(Check):
    """The same question, where only the share of tied groups is known, or the rewards' std."""

    link = "signal"
    periodic = True
    tied: Window = field(default_factory=list)
    recent_std: float = 0.0
    largest_std: float = 0.0
    had_signal: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if Evidence.ROLLOUTS in record.run.evidence:
            return
        is_full = False
        if (tied := self._tied(record)) is not None:
            self.had_signal |= tied < 1
            # A run that is close to solved has long stretches of ties, so it is given longer.
            steps = _LOGGED_STEPS * (3 if (record.standing.height or 0) > 0.5 else 1)
            is_full = remember(self.tied, record, tied, steps, _LOGGED_GROUPS)
        elif not record.final:
            return
        if not self.tied:
            yield NotChecked("the logs do not say how many groups tie")
            return
        share = mean_in(self.tied)
        is_early = not self.had_signal or (record.final and share > 0.95)
        has_enough = is_full or (is_early and groups_in(self.tied) >= _FEWEST_GROUPS)
        if record.standing.solved and share > 0.5:
            yield Passed(f"{share:.0%} of the latest groups tie, at what looks like full marks")
        elif share < 0.8 and record.run.objective.scales_by_batch:
            yield Passed()
            yield NotChecked("with rewards scaled by batch, the logs do not show which groups tie")
        elif share < 0.8:
            yield Passed(f"rewards vary in {1 - share:.0%} of the latest groups")
        elif share > 0.9 and has_enough:
            at = "" if record.logged.reward is None else f", at a mean reward of {record.logged.reward:.3g}"
            at += ". If that is full marks, the task is solved" * (record.standing.course in ("rising", "level"))
            yield _weak_signal(record, f"{share:.0%} of the latest groups tie{at}.")
        else:
            yield NotChecked(f"{share:.0%} of the latest groups tie, which leaves little signal")

    def _tied(self, record: StepRecord) -> float | None:
        tied, std = record.logged.tied, record.logged.reward_std
        if tied is not None or std is None or not 0 <= std < math.inf:
            return tied if tied is not None and 0 <= tied <= 1 else None
        # Older logs have the mean std within groups, which shrinks with the share of groups that vary.
        weight = min(record.logged.steps / 10, 1.0)
        self.recent_std += weight * (std - self.recent_std)
        self.largest_std = max(self.largest_std, self.recent_std)
        return 1 - min(std / self.largest_std, 1.0) if self.largest_std else 1.0


def _weak_signal(record: StepRecord, summary: str) -> Finding:
    evidence: dict[str, object] = {"summary": summary}
    if cause := cause_of("signal.weak", record.open_problems - {"path.none"}):
        fix = f"this follows from {cause}, so mend that."
    else:
        fix = (
            "check that the reward reads the completion and that sampling is not greedy. If the tasks are too hard, "
            "raise num_generations, or use group_routing with stages."
        )
        entropy = record.logged.entropy
        if entropy is not None and entropy < COLLAPSED_ENTROPY and record.standing.course in ("rising", "level"):
            fix = (
                f"the reward rose, and then the policy stopped exploring (entropy is {entropy:.2g}). Go back to a "
                "checkpoint from before, and lower learning_rate or set TRL's entropy_coef."
            )
        if (rollouts := record.rollouts) is not None:
            solved = record.standing.solved_groups
            group = int((live_groups(rollouts) | (False if solved is None else solved)).argmin())
            returned = dict(zip(record.run.reward_names, rollouts.rewards[group, 0].tolist(), strict=True))
            evidence["samples"] = [rollouts.sample(group) | (returned if len(returned) > 1 else {})]
    message = "Rewards hardly differ within groups, so there is almost nothing to learn from."
    return Finding("signal.weak", "warning", record.step, message, evidence, fix)


@dataclass
class AmplifiedNoise(Check):
    link = "signal"
    needs = Evidence.MODEL
    periodic = True
    groups: int = 0
    near_ties: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        run = record.run
        if run.settings.group_routing or not run.objective.scales_by_group:
            return
        if record.rollouts is not None:
            std = np.nan_to_num(moments(record.rollouts.total)[2])
            self.groups += len(std)
            # Under 1e-4, TRL's epsilon keeps the advantages small.
            self.near_ties += int(((std > 1e-4) & (std < 0.15 * std.max())).sum())
        if not record.is_due(run.settings.signal_steps):
            return
        if self.near_ties >= max(2, 0.15 * self.groups):
            yield Finding(
                "signal.noise_amplified",
                "info",
                record.step,
                "Nearly tied groups get advantages as large as those of groups that really differ.",
                {"summary": f"{self.near_ties:,} of {self.groups:,} groups have under 15% of the batch's top std."},
                "set scale_rewards='none' or 'batch', or group_routing=True to leave them out.",
            )
        if self.groups >= 16:
            self.groups = self.near_ties = 0
