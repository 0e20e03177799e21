"""Tells a reward that broke from a policy that broke. Going back to a checkpoint cures only the second."""

from collections.abc import Iterator
from typing import Any

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..stats import find_fall
from .base import Doubt, Outcome, Passed, check
from .course import LASTING_STEPS, has_fallen

_CALM_STEPS = 12  # before a change, which say what was usual
_SUDDEN_STEPS = 12  # The rollouts from before a change are kept for a few more than this.
_FEWEST_GROUPS, _SURE_GROUPS = 12, 24
_SMALLEST_DROP = 0.6  # of the rollouts' std
_LARGE_DROP = 3  # times that. It is tried at once, as each update on a broken reward changes the policy.
_SAME_LENGTH = 1.5  # times


def measure(history: History, record: StepRecord) -> None:
    """When a reward changes at once, ask whether the policy would still write what earned it. That is an experiment."""
    if record.rollouts is None or not history.has(Evidence.MODEL):
        return
    changes = history.notes.setdefault("sudden changes", {})
    for name, weight in record.run.weights_by_reward.items():
        if not weight or history[f"paid/{name}"].end != record.step:
            continue
        if name in changes and not _goes_on(history, name, changes[name]):
            del changes[name]
        if name not in changes and record.recall and (change := _sudden_change(history, name)):
            change["retained"] = record.recall(change["since"] - 1)
            changes[name] = change | {"is_outage": _is_outage(history, name, change)}


@check("signal", Evidence.MODEL, looks_back=True)
def outage(history: History) -> Iterator[Outcome]:
    """A reward changes at once, while the policy finds its earlier, well-rewarded rollouts as likely as before."""
    yield Passed()
    facts, rollouts, changes = history.facts, history.latest.rollouts, history.notes.get("sudden changes", {})
    for name, weight in facts.weights_by_reward.items():
        if (change := changes.get(name)) is None or not change["is_outage"]:
            continue
        since, lately = change["since"], history[f"paid/{name}"].between(change["since"] - 1)
        yield Doubt(since - 1)
        # A few groups can all miss by luck. But a collapse must not be rolled back before this is known.
        if history.step - since + 1 < LASTING_STEPS or not (lately.weight >= _SURE_GROUPS or has_fallen(history)):
            continue
        kept = facts.checkpoints and facts.checkpoints.newest_until(since - 1)
        yield Finding(
            "reward.outage",
            "error",
            history.step,
            f"The reward {name!r} went from {change['before'] / weight:z.3g} to {lately.mean / weight:z.3g} at step "
            f"{since}, and the policy did not change.",
            {
                "summary": f"the policy finds its earlier, well-rewarded rollouts {min(change['retained'], 1):.0%} as "
                "likely as before, and its completions are about as long.",
                "since_step": since,
                "last_good_checkpoint": kept or None,
                "samples": [rollouts.sample(0)] if rollouts else [],
            },
            "check the judge, sandbox or service behind this reward, and that the data did not change there. Let it "
            "raise when it fails, and wrap it in rewards.resilient. "
            f"Then resume from {kept or f'step {since - 1} or earlier'}.",
            subject=name,
        )


def _sudden_change(history: History, name: str) -> dict[str, Any] | None:
    """It gives every rollout one value where it always varied, or its mean has dropped."""
    means, stds, routing = history[f"paid/{name}"], history[f"std/{name}"], history.latest.routing
    constant = stds.streak(lambda std: std == 0)
    if constant.points >= 2 and constant.steps <= _SUDDEN_STEPS and constant.weight >= _FEWEST_GROUPS:
        calm = stds.part(constant.since - 1 - _CALM_STEPS, constant.since - 1)
        always_varied = (
            calm.weight >= _FEWEST_GROUPS
            and calm.lowest > 0
            and calm.median(_CALM_STEPS) > 0.15 * history.span(f"reward/{name}")
        )
        if always_varied and means.latest < _paid_range(history, name)[1] and not _is_a_routed_mix(history):
            return _change(history, name, constant.since)
    least = _SMALLEST_DROP * abs(history.facts.weights_by_reward[name]) * stds.median(2 * _CALM_STEPS)
    # Routing passes over mastered rows, which lowers the mean too.
    if means.latest > means.median(2 * _CALM_STEPS) - least / 2 or (
        routing is not None and (not constant.points or _is_a_routed_mix(history))
    ):
        return None
    fall = find_fall(means, least, longest=4 * _CALM_STEPS)
    if (
        fall is None
        or not (fall.is_likely or (fall.is_possible and fall.size > _LARGE_DROP * least))
        or history.step - fall.since >= _SUDDEN_STEPS
        or means.between(0, fall.since - 1).weight < _FEWEST_GROUPS
    ):
        return None
    return _change(history, name, fall.since)


def _paid_range(history: History, name: str) -> list[float]:
    return sorted(history.facts.weights_by_reward[name] * end for end in history.ranges[f"reward/{name}"])


def _change(history: History, name: str, since: int) -> dict[str, Any]:
    means = history[f"paid/{name}"]
    before = means.between(since - 1 - _CALM_STEPS // 2, since - 1).mean
    return {"since": since, "before": before, "after": means.between(since - 1).mean}


def _is_a_routed_mix(history: History) -> bool:
    """The rows that routing has left may all be of tasks that fail, unless reviews and stages fail too."""
    record, rollouts = history.latest, history.latest.rollouts
    assert rollouts is not None
    is_practising = (rollouts.routes[rollouts.kinds == "stage"] != "unsolved").any()
    return bool(is_practising or (record.passed_over.get("mastered") and "review" not in rollouts.kinds))


def _goes_on(history: History, name: str, change: dict[str, Any]) -> bool:
    if not change["is_outage"]:  # It is the new level.
        return history.step - change["since"] < _SUDDEN_STEPS
    is_down = history[f"paid/{name}"].latest < (change["before"] + change["after"]) / 2 > change["after"]
    is_constant = history[f"std/{name}"].latest == 0
    return is_down or (is_constant and history[f"paid/{name}"].latest < _paid_range(history, name)[1])


def _is_outage(history: History, name: str, change: dict[str, Any]) -> bool:
    def before_and_after(key: str) -> tuple[float, float]:
        series, last = history[key], change["since"] - 1
        return series.between(last - _CALM_STEPS // 2, last).mean, series.between(last).mean

    retained, loss = change["retained"], change["before"] - change["after"]
    length_before, length_after = before_and_after("length")
    if retained is None or not length_before / _SAME_LENGTH <= length_after <= length_before * _SAME_LENGTH:
        return False
    # A policy that learns may trade one reward for more of the others.
    others = (before_and_after(f"paid/{other}") for other in history.names("paid/") if other != name)
    if sum(after - before for before, after in others) > loss > 0:
        return False
    if before_and_after(f"std/{name}")[1] == 0:
        return retained > 0.25  # A policy that still writes them now and then would not get one value every time.
    return loss / (change["before"] - _paid_range(history, name)[0]) >= 2 * (1 - retained) + 0.2
