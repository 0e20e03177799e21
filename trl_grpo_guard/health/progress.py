"""The first two links of the diagnosis: does any rollout succeed, and do groups vary?"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import is_correct, moments


@dataclass
class PathToSuccess(Check):
    link = "path"
    needs = Evidence.ROLLOUTS
    periodic = True
    rollouts: int = 0  # since the last look
    successes: int = 0
    ever_succeeded: bool = False
    best: float | None = None

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        settings = record.run.settings
        if not settings.success_is_defined:
            yield NotChecked("set success_threshold to say which reward is a success")
            return
        if record.rollouts is not None:
            scores = record.rollouts.score[record.rollouts.kinds != "stage"]
            scores = scores[np.isfinite(scores)]
            self.rollouts += scores.size
            self.successes += int(is_correct(scores, settings).sum())
            self.best = max(scores.tolist() + ([] if self.best is None else [self.best]), default=None)
        first_success = self.successes > 0 and not self.ever_succeeded
        if not (record.is_due(settings.path_steps) or first_success) or not self.rollouts:
            return
        if self.successes:
            self.ever_succeeded = True
            yield Passed(f"{self.successes:,} of the latest {self.rollouts:,} rollouts succeeded")
        elif self.rollouts < 64 and record.step == 1 and not record.final:
            yield NotChecked(f"none of {self.rollouts} rollouts succeeded, which is too few to tell")
            return
        elif self.ever_succeeded and self.rollouts < 256:
            yield Passed(f"rollouts have succeeded, though none of the latest {self.rollouts}")
            return
        else:
            yield Finding(
                "path.none",
                "warning",
                record.step,
                f"No rollout {'succeeds any more' if self.ever_succeeded else 'has succeeded'}, so training can only "
                "favour the least bad failure.",
                {
                    "summary": f"0 of {self.rollouts:,} reached success_threshold={settings.success_threshold:g}; the "
                    f"best reward so far is {self.best:.3g}.",
                    "samples": [record.rollouts.sample(0)] if record.rollouts else [],
                },
                "try the verifier on a known good completion, and check tools and length limits. Then warm-start "
                "the model, or use group_routing with stages or hints.",
            )
        self.rollouts = self.successes = 0


@dataclass
class GroupSignal(Check):
    """A group teaches something only when its rewards differ. Tied at the top, it is solved, which is no fault."""

    link = "signal"
    needs = Evidence.ROLLOUTS
    periodic = True
    groups: int = 0  # since the last look
    live: int = 0
    solved: int = 0
    had_signal: bool = False
    ranges: dict[str, list[float]] = field(default_factory=dict)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.rollouts is not None:
            self._count(record)
        if not record.is_due(record.run.settings.signal_steps) or not self.groups:
            return
        stuck = self.groups - self.live - self.solved
        if self.live >= 0.05 * self.groups or stuck <= 0.25 * self.groups:
            solved = f", and {self.solved:,} are solved" if self.solved else ""
            yield Passed(f"rewards vary in {self.live:,} of the latest {self.groups:,} groups{solved}")
        elif self.groups < (2 if record.final else 8 if record.step > 1 else 16):
            yield NotChecked(f"rewards vary in none of {self.groups} groups, which is too few to tell")
            return
        elif not record.final or record.step == 1 or self.groups >= 16 or not self.had_signal:
            yield Finding(
                "signal.weak",
                "warning",
                record.step,
                "Rewards hardly differ within groups, so there is almost nothing to learn from.",
                {"summary": f"they vary in {self.live:,} of {self.groups:,} groups; {stuck:,} tie short of success."},
                "check that the reward reads the completion and that sampling is not greedy. If the tasks are too "
                "hard, raise num_generations, or use group_routing with stages.",
            )
        self.had_signal = self.live > 0
        self.groups = self.live = self.solved = 0

    def _count(self, record: StepRecord) -> None:
        rollouts, settings = record.rollouts, record.run.settings
        assert rollouts is not None
        _, mean, std = moments(rollouts.total)
        if settings.group_routing:
            live = rollouts.routes == "train"
        else:  # No scale is assumed, so only a tie counts as dead.
            live = (std > 1e-6 * np.abs(mean)) | rollouts.steps_vary
        solved = rollouts.routes == "mastered" if settings.success_is_defined else self._at_the_top(record)
        self.groups += len(live)
        self.live += int(live.sum())
        self.solved += int((solved & ~live).sum())

    def _at_the_top(self, record: StepRecord) -> np.ndarray:
        """With no threshold, solved means the best total yet among groups that the same functions score."""
        assert record.rollouts is not None
        solved = []
        for rewards, totals in zip(record.rollouts.rewards, record.rollouts.total, strict=True):
            scored, task = totals[np.isfinite(totals)].tolist(), str(np.isfinite(rewards).any(axis=0))
            if seen := self.ranges.get(task, []) + scored:
                self.ranges[task] = [min(seen), max(seen)]
            solved.append((task, min(scored, default=np.nan)))
        settings, spans = record.run.settings, [self.ranges.get(task, [0, 0]) for task, _ in solved]
        lows, highs = np.array(spans).T
        worst = np.array([total for _, total in solved])
        return np.where(highs > lows, worst >= highs - 0.05 * (highs - lows), is_correct(worst, settings))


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
                "set group_routing=True to leave them out.",
            )
        if self.groups >= 16:
            self.groups = self.near_ties = 0
