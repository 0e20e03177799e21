"""Findings that only routing can make."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord

_NAMED_ONE_BY_ONE = 8
_IDLE_STEPS, _IDLE_GROUPS = 10, 32
_GROUPS_TO_LEARN_FROM = 128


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


@dataclass
class IdleSteps(Check):
    """Routing makes no update where it has nothing left, and a run can go on like that to its end."""

    link = "signal"
    needs = Evidence.MODEL
    steps: int = 0  # in a row
    routes: dict[str, int] = field(default_factory=dict)  # of their groups

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        update = record.update
        if not record.run.settings.group_routing or update is None or update.non_finite:
            return
        if not update.skipped:
            if self.steps:
                yield Passed()
            self.steps, self.routes = 0, {}
            return
        routes = Counter(self.routes) + Counter([] if record.rollouts is None else record.rollouts.routes.tolist())
        self.steps, self.routes = self.steps + 1, dict(routes)
        if self.steps < _IDLE_STEPS or (routes.total() < _IDLE_GROUPS and not record.final):
            return
        is_done = routes["mastered"] > routes.total() / 2
        counts = ", ".join(f"{count:,} {route}" for route, count in routes.most_common())
        yield Finding(
            "routing.idle",
            "info" if is_done else "warning",
            record.step,
            f"The weights have not been updated since step {record.step - self.steps}, as routing leaves no group.",
            {"summary": f"the groups of those {self.steps:,} steps were {counts}."},
            "the tasks are mastered, so stop the run or give it harder ones."
            if is_done
            else "lower min_group_std if small differences in reward are real. Otherwise give the tasks stages or "
            "hints, or warm-start the model.",
        )


class StagesWithoutKL(Check):
    link = "path"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.rollouts is None or "stage" not in record.rollouts.kinds:
            return
        if record.metrics.get("kl/beta"):
            yield Passed()
            return
        yield Finding(
            "routing.no_kl",
            "info",
            record.step,
            "Stages are being practised with no KL term, and may get stuck.",
            {"summary": "beta is 0, so nothing stops the policy growing sure of steps that no stage has scored yet."},
            "set beta to about 0.02.",
        )


@dataclass
class Unpredictable(Check):
    link = "signal"
    needs = Evidence.MODEL
    was_used: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if record.routing is None or (prediction := record.routing.prediction) is None:
            return
        self.was_used |= prediction.is_used
        if prediction.is_used:
            yield Passed(f"predicted prompts give about {prediction.gain:.1f} times the signal for each token")
        elif prediction.error is not None:
            yield Finding(
                "routing.unpredictable",
                "warning",
                record.step,
                "The policy's hidden states could not be read, so prompts are drawn uniformly.",
                {"summary": "reading them raised an exception.", "traceback": prediction.error},
                "read the traceback in guard/findings.jsonl, or set prompt_selection='ledger'.",
            )
        elif self.was_used or prediction.groups >= _GROUPS_TO_LEARN_FROM or record.final:
            yield Finding(
                "routing.unpredictable",
                "info",
                record.step,
                "Signal is predicted no better than by chance, so prompts are drawn uniformly until it is.",
                {
                    "summary": f"it has learned from {prediction.groups:,} groups, and {prediction.live_share:.0%} of "
                    "the latest uniform ones had signal."
                },
                "if this lasts, set prompt_selection='ledger', which saves a forward pass over each prompt.",
            )
