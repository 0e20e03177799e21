"""Whether the task is solved. A solved task ties its groups and lowers its entropy, just as a dead one does."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.logged import Logged
from ..core.records import StepRecord
from ..core.rollouts import Rollouts
from ..core.scores import is_correct, is_penalty, moments
from ..core.settings import RunSettings
from .windows import Window, groups_in, mean_in, remember

_LIVE_GROUPS = 64
_SATURATED_GROUPS = 32


@dataclass
class Solved(Check):
    """Sets `record.standing` for the checks that follow it.

    With no `success_threshold`, full marks are what usually wins in a group whose rewards differ. So a few rows that
    pay more, or one wild reward, do not make the rest look unsolved.
    """

    link = "signal"
    periodic = True
    # By the functions that score a group, as tasks may pay differently:
    contests: dict[str, list[list[float]]] = field(default_factory=dict)  # the distinct rewards of recent live groups
    marks: dict[str, list[float]] = field(default_factory=dict)  # a usual loser's lowest, and a usual winner's highest
    ties: dict[str, list[float]] = field(default_factory=dict)  # the range of tied groups
    height: Window = field(default_factory=list)  # from 0 for a usual loser to 1 for full marks
    first: float | None = None  # logged reward
    best: float | None = None

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        height = None
        if record.rollouts is not None:
            record.standing.solved_groups, height = self._judge_groups(record.rollouts, record.run.settings)
        elif Evidence.ROLLOUTS not in record.run.evidence:
            height = self._judge_means(record.logged)
        if height is not None:
            remember(self.height, record, height, steps=10, groups=32)
        if self.height:
            record.standing.solved, record.standing.height = mean_in(self.height) > 0.85, mean_in(self.height)
        return iter(())

    def _judge_groups(self, rollouts: Rollouts, settings: RunSettings) -> tuple[np.ndarray, float | None]:
        defined = settings.success_is_defined
        scores = rollouts.score if defined else rollouts.total
        rows = [sorted({value for value in row if value == value}) for row in scores.tolist()]
        if defined:
            all_correct = np.array([bool(row) and bool(is_correct(row[0], settings)) for row in rows])
            correct = is_correct(scores[np.isfinite(scores)], settings)
            return all_correct, float(correct.mean()) if correct.size else None
        tasks = ["".join(map(str, row)) for row in np.isfinite(rollouts.rewards).any(axis=1).astype(int).tolist()]
        for task, row in zip(tasks, rows, strict=True):
            if len(row) > 1:
                self.contests[task] = [*self.contests.get(task, [])[1 - _LIVE_GROUPS :], row[:1] + row[1:][-7:]]
            elif row:
                self.ties[task] = [min(self.ties.get(task, row)[0], row[0]), max(self.ties.get(task, row)[-1], row[0])]
        for task in self.contests.keys() & set(tasks):
            low, top = (median(row[end] for row in self.contests[task]) for end in (0, -1))
            settled = self.marks.get(task) if len(self.contests[task]) > 16 else None
            self.marks[task] = [min(low, settled[0]), max(top, settled[1])] if settled else [low, top]
        means = moments(scores)[1].tolist()
        heights = [self._height(task, mean, settings) for task, mean in zip(tasks, means, strict=True) if mean == mean]
        solved = [
            len(row) == 1 and self._is_full(task, row[0], settings) for task, row in zip(tasks, rows, strict=True)
        ]
        return np.array(solved), sum(heights) / len(heights) if heights else None

    def _height(self, task: str, reward: float, settings: RunSettings) -> float:
        low, top = self.marks.get(task) or self.ties[task]
        return min(max((reward - low) / (top - low), 0.0), 1.0) if top > low else float(is_correct(reward, settings))

    def _is_full(self, task: str, reward: float, settings: RunSettings) -> bool:
        """Partial credit wins against nothing too, but it also loses now and then, and full marks do not."""
        if self._height(task, reward, settings) < 0.95:
            return False
        low, top = self.marks.get(task, (0.0, 0.0))
        near, contests = (top - low) / 50, self.contests.get(task, [])
        losses = sum(row[-1] > reward + 10 * near and any(abs(reward - x) <= near for x in row) for row in contests)
        return losses <= 1

    def _judge_means(self, logged: Logged) -> float | None:
        """Means cannot show what wins, so this takes a reward near 1 or above, at its best, with little spread."""
        if (reward := logged.reward) is None or not np.isfinite(reward):
            return None
        self.first = reward if self.first is None else self.first
        self.best = reward if self.best is None else max(reward, self.best)
        if self.best < 0.95 or any(abs(mean) < 0.01 and not is_penalty(name) for name, mean in logged.rewards.items()):
            return 0.0
        if len(logged.rewards) < 2 and reward >= 0.95 and reward > 1.5 * self.first and (logged.tied or 0) > 0.9:
            return 1.0  # It rose to here, and the rows may pay differently.
        varies = (logged.reward_std or 0.0) > 0.4 * reward or (logged.tied is not None and logged.tied < 0.5)
        return min(max(reward / self.best, 0.0), 0.7 if varies else 1.0)


@dataclass
class Saturation(Check):
    """Every rollout has had the top score from the first step on."""

    link = "signal"
    periodic = True
    seen: Window = field(default_factory=list)
    values: dict[str, float] = field(default_factory=dict)  # of each reward function
    has_varied: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if not self.has_varied and record.logged.reward is not None:
            self.has_varied = not self._is_all_top(record)
            remember(self.seen, record, record.logged.reward, steps=0, groups=_SATURATED_GROUPS)
            if self.has_varied:
                yield Passed()
        groups = groups_in(self.seen)
        if self.has_varied or groups < (2 if record.final else _SATURATED_GROUPS):
            return
        yield Finding(
            "reward.saturated",
            "warning" if groups >= _SATURATED_GROUPS else "info",
            record.step,
            "Every rollout has had the top score from the start, so there is nothing to learn.",
            {
                "summary": f"all rollouts of {groups:,.0f} groups got it; the mean reward is {mean_in(self.seen):.3g}.",
                "samples": [record.rollouts.sample(0)] if record.rollouts else [],
            },
            "score a wrong answer by hand: the verifier may pass what it cannot read. If it fails that, the prompts "
            "are too easy for this model.",
        )

    def _is_all_top(self, record: StepRecord) -> bool:
        logged, rollouts, settings = record.logged, record.rollouts, record.run.settings
        if rollouts is not None and settings.success_is_defined and (record.step == 1 or self.seen):
            scores = rollouts.score[np.isfinite(rollouts.score)]
            return bool(scores.size and is_correct(scores, settings).all() and np.ptp(scores) == 0)
        from_the_start = bool(self.seen) or record.step <= max(logged.steps, 1)
        all_tied = logged.tied == 1 if logged.tied is not None else logged.reward_std == 0
        means = logged.rewards or {"": logged.reward or 0.0}
        unchanged = all(
            abs(self.values.setdefault(name, mean) - mean) <= 1e-6 * abs(mean) for name, mean in means.items()
        )
        earned = all(mean > 0 or is_penalty(name) for name, mean in means.items())
        return from_the_start and all_tied and unchanged and earned and bool(is_correct(logged.reward, settings))
