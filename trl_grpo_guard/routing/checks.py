"""Findings that only routing can make."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord

_NAMED_ONE_BY_ONE = 8


class BlockedTasks(Check):
    link = "path"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, routing = record.rollouts, record.routing
        if rollouts is None or routing is None:
            return
        if not (blocked := routing.blocked):
            yield Passed()
        tries = record.run.settings.blocked_after
        for task in routing.newly_blocked:
            group = len(rollouts.tasks) - 1 - rollouts.tasks[::-1].index(task)
            few = blocked <= _NAMED_ONE_BY_ONE
            yield Finding(
                "path.blocked",
                "warning",
                record.step,
                f"Task {task!r} has never succeeded, and is left out of training"
                + ("." if few else f", as are {blocked - 1:,} others."),
                {
                    "summary": f"no success and no rise in reward over its last {tries} tries.",
                    "task": task,
                    "blocked_tasks": blocked,
                    "samples": [rollouts.sample(group)],
                },
                "read the sample: a tool may be missing, or the horizon too long. Add the tool, raise "
                "max_completion_length or max_tool_calling_iterations, or give it stages or a hint_column. It is "
                "tried again at once when the tool set changes.",
                subject=task if few else "",
                magnitude=None if few else blocked,
            )


@dataclass
class RewardScale(Check):
    """The default thresholds suit rewards from 0 to 1."""

    link = "path"
    needs = Evidence.MODEL
    lowest: float | None = None
    highest: float | None = None

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        settings, rollouts = record.run.settings, record.rollouts
        if not settings.group_routing or rollouts is None or np.isnan(rollouts.score).all():
            return
        seen = [*rollouts.score[np.isfinite(rollouts.score)].tolist(), self.lowest, self.highest]
        known = [value for value in seen if value is not None]
        low, high = self.lowest, self.highest = min(known), max(known)
        threshold = settings.success_threshold
        too_low = high > 2 * max(threshold, 1.0) - 1e-6 and high > 1
        out_of_reach = high < 0 < threshold and low < -1
        too_fine = 0 < high - low < settings.min_group_std and max(abs(low), abs(high)) < settings.min_group_std
        if not (too_low or out_of_reach or too_fine):
            yield Passed()
            return
        yield Finding(
            "routing.scale",
            "warning",
            record.step,
            "Routing's thresholds do not fit the scale of the rewards.",
            {
                "summary": f"rewards run from {low:.3g} to {high:.3g}, while success_threshold is {threshold:g} and "
                f"min_group_std is {settings.min_group_std:g}.",
                "lowest": low,
                "highest": high,
            },
            f"set success_threshold to the reward of a correct completion (about {high - 0.1 * (high - low):.3g} "
            f"if the best one seen is correct), and min_group_std to about {0.05 * (high - low):.3g}.",
        )
