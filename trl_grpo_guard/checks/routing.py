"""Findings that only routing can make."""

from collections import Counter
from collections.abc import Iterator

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import ROUTES
from ..monitor.text import private
from .base import Outcome, Passed, check

_NAMED_ONE_BY_ONE = 8
_IDLE_STEPS, _IDLE_GROUPS = 10, 32


def measure(history: History, record: StepRecord) -> None:
    update = record.update
    if record.run.settings.group_routing and update is not None and not update.non_finite:
        history.add("idle", float(update.skipped), 1)
        for route, groups in Counter(record.rollouts.routes if update.skipped and record.rollouts else ()).items():
            history.add(f"idle groups/{route}", 1.0, groups)


@check("path", Evidence.MODEL)
def blocked_tasks(history: History) -> Iterator[Outcome]:
    rollouts, routing = history.latest.rollouts, history.latest.routing
    if rollouts is None or routing is None:
        return
    if not (blocked := routing.blocked):
        yield Passed()
    tries = history.facts.settings.blocked_after
    for task in routing.newly_blocked:
        group = len(rollouts.tasks) - 1 - rollouts.tasks[::-1].index(task)
        few = blocked <= _NAMED_ONE_BY_ONE
        yield Finding(
            "path.blocked",
            "warning",
            history.step,
            f"Task {private(task)} has never succeeded, and is left out of training"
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


@check("path", Evidence.MODEL)
def reward_scale(history: History) -> Iterator[Outcome]:
    """The default thresholds suit rewards from 0 to 1."""
    settings = history.facts.settings
    if not settings.group_routing or "score" not in history.ranges:
        return
    low, high = history.ranges["score"]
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
        history.step,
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


@check("signal", Evidence.MODEL)
def idle_steps(history: History) -> Iterator[Outcome]:
    """Routing makes no update where it has nothing left, and a run can go on like that to its end."""
    idle = history["idle"].streak(bool)
    if not idle.points:
        yield Passed()
        return
    routes = Counter({route: round(history[f"idle groups/{route}"].between(idle.since - 1).weight) for route in ROUTES})
    if idle.points < _IDLE_STEPS or (routes.total() < _IDLE_GROUPS and not history.final):
        return
    is_done = routes["mastered"] > routes.total() / 2
    counts = ", ".join(f"{count:,} {route}" for route, count in routes.most_common() if count)
    yield Finding(
        "routing.idle",
        "info" if is_done else "warning",
        history.step,
        f"The weights have not been updated since step {idle.since - 1}, as routing leaves no group.",
        {"summary": f"the groups of those {idle.steps:,} steps were {counts}."},
        "the tasks are mastered, so stop the run or give it harder ones."
        if is_done
        else "lower min_group_std if small differences in reward are real. Otherwise give the tasks stages or "
        "hints, or warm-start the model.",
    )


@check("path", Evidence.MODEL)
def stages_without_kl(history: History) -> Iterator[Outcome]:
    if history.latest.rollouts is None or "stage" not in history.latest.rollouts.kinds:
        return
    if history.latest.metrics.get("kl/beta"):
        yield Passed()
        return
    yield Finding(
        "routing.no_kl",
        "info",
        history.step,
        "Stages are being practised with no KL term, and may get stuck.",
        {"summary": "beta is 0, so nothing stops the policy growing sure of steps that no stage has scored yet."},
        "set beta to about 0.05.",
    )
