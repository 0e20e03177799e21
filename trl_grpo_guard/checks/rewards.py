"""The part of the link "signal" that is about the reward functions: do they get the completion, and score it?"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..monitor import keys
from ..monitor.history import TIMING, History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts, is_correct
from ..stats import find_fall, is_surely_above
from .answers import constant_of
from .base import LastGoodStep, Outcome, Passed, check, finding_for, first_sample
from .curves import LASTING_STEPS, has_fallen, is_stalled

_GROUPS = 16
_PAIRS, _FEWEST_PAIRS, _FEWEST_INCONSISTENT = 48, 12, 5
_WIDE_GAP = 1.25  # stds. Shuffled scores part two pairs in five by that, and a judge's noise few even at the start.
_MANY_UNSCORED, _FEW_UNSCORED = 0.3, 0.15
_SLOW_SECONDS = 0.15  # A reward that takes less is never worth a note.

_CALM_STEPS = 12  # before a sudden change, which say what was usual
_SUDDEN_STEPS = 12  # The rollouts from before a change are kept for a few more than this.
_GROUPS_TO_SEE_A_CHANGE, _GROUPS_TO_BE_SURE = 12, 24
_SMALLEST_DROP = 0.6  # of the rollouts' std
_LARGE_DROP = 3  # times that. It is tried at once, as each update on a broken reward changes the policy.
_SAME_LENGTH = 1.5  # times


@check("saturation", "signal", Evidence.ROLLOUTS, looks_back=True)
def saturation(history: History) -> Iterator[Outcome]:
    """Where nothing has ever differed, only `success_threshold` can say that the one score is a success."""
    settings, means = history.facts.settings, history[keys.TRAINING]
    key = keys.SCORE if settings.success_is_defined else keys.TOTAL
    has_varied = history.span(key) > 0 or (key == keys.TOTAL and means.lowest < means.highest)
    saw_the_start = key in history.ranges and not means.start
    if has_varied or not saw_the_start:
        yield Passed()
        return
    score = history.ranges[key][0]
    is_sure = means.weight >= 2 * _GROUPS
    if is_correct(score, settings) and (is_sure or (history.final and means.weight >= 2)):
        yield finding_for(
            history,
            "reward.saturated",
            severity="warning" if is_sure else "info",
            evidence={"samples": first_sample(history)},
            groups=means.weight,
            score=score,
        )


def measure_sudden_changes(history: History, record: StepRecord) -> None:
    """When a reward changes at once, ask whether the policy would still write what earned it. That is an experiment.

    It tells a reward that broke from a policy that broke. Going back to a checkpoint cures only the second.
    """
    if record.rollouts is None or not history.has(Evidence.MODEL):
        return
    changes = history.notes.setdefault(keys.SUDDEN_CHANGES, {})
    for name, weight in record.run.weights_by_reward.items():
        means = history[keys.WEIGHTED_REWARD + name]
        if not weight or means.end != record.step:
            continue
        if name in changes and not _still_holds(history, name, changes[name]):
            del changes[name]
        if name in changes or record.recall is None:
            continue
        since = _start_of_a_sudden_change(history, name)
        if since is not None:
            before, after = _before_and_after(history, keys.WEIGHTED_REWARD + name, since)
            change = {"since": since, "before": before, "after": after, "retained": record.recall(since - 1)}
            changes[name] = change | {"is_outage": _is_outage(history, name, change)}


@check("outage", "signal", Evidence.MODEL, looks_back=True)
def outage(history: History) -> Iterator[Outcome]:
    """A reward changes at once, while the policy finds its earlier, well-rewarded rollouts as likely as before."""
    yield Passed()
    facts = history.facts
    changes = history.notes.get(keys.SUDDEN_CHANGES, {})
    for name, weight in facts.weights_by_reward.items():
        change = changes.get(name)
        if change is None or not change["is_outage"] or constant_of(history):  # One answer has long runs of bad luck.
            continue
        last_good_step = change["since"] - 1
        yield LastGoodStep(last_good_step)
        # A few groups can all miss by luck. But a collapse must not be rolled back before this is known.
        lately = history[keys.WEIGHTED_REWARD + name].between(last_good_step)
        is_sure = lately.weight >= _GROUPS_TO_BE_SURE or has_fallen(history)
        if history.step - last_good_step < LASTING_STEPS or not is_sure:
            continue
        checkpoint = facts.checkpoints.newest_until(last_good_step) if facts.checkpoints else None
        yield finding_for(
            history,
            "reward.outage",
            "checkpoint" if checkpoint else None,
            evidence={
                "since_step": change["since"],
                "last_good_checkpoint": checkpoint,
                "samples": first_sample(history),
            },
            subject=name,
            before=change["before"] / weight,
            after=lately.mean / weight,
            retained=min(change["retained"], 1),
            last_good_step=last_good_step,
        )


def _start_of_a_sudden_change(history: History, name: str) -> int | None:
    """The step since which a reward gives every rollout one value where it always varied, or its mean has dropped."""
    means, stds = history[keys.WEIGHTED_REWARD + name], history[keys.REWARD_STD + name]
    constant = stds.streak(lambda std: std == 0)
    if constant.points >= 2 and constant.steps <= _SUDDEN_STEPS and constant.weight >= _GROUPS_TO_SEE_A_CHANGE:
        calm = stds.part(constant.since - 1 - _CALM_STEPS, constant.since - 1)
        always_varied = (
            calm.weight >= _GROUPS_TO_SEE_A_CHANGE
            and calm.lowest > 0
            and calm.median(_CALM_STEPS) > 0.15 * history.span(keys.REWARD + name)
        )
        if always_varied and means.latest < _weighted_range(history, name)[1] and not _routing_explains_it(history):
            return constant.since
    least = _SMALLEST_DROP * abs(history.facts.weights_by_reward[name]) * stds.median(2 * _CALM_STEPS)
    if means.latest > means.median(2 * _CALM_STEPS) - least / 2:
        return None
    # Routing passes over mastered rows, which lowers the mean too.
    if history.latest.routing is not None and (not constant.points or _routing_explains_it(history)):
        return None
    fall = find_fall(means, least, longest=4 * _CALM_STEPS)
    if fall is None or history.step - fall.since >= _SUDDEN_STEPS:
        return None
    is_worth_a_try = fall.is_likely or (fall.is_possible and fall.size > _LARGE_DROP * least)
    if is_worth_a_try and means.between(0, fall.since - 1).weight >= _GROUPS_TO_SEE_A_CHANGE:
        return fall.since
    return None


def _weighted_range(history: History, name: str) -> list[float]:
    return sorted(history.facts.weights_by_reward[name] * end for end in history.ranges[keys.REWARD + name])


def _before_and_after(history: History, key: str, since: int) -> tuple[float, float]:
    """The means of a series over the few steps before `since`, and from there on."""
    series = history[key]
    return series.between(since - 1 - _CALM_STEPS // 2, since - 1).mean, series.between(since - 1).mean


def _routing_explains_it(history: History) -> bool:
    """The rows that routing has left may all be of tasks that fail, unless reviews and stages fail too."""
    record, rollouts = history.latest, history.latest.rollouts
    assert rollouts is not None
    a_stage_earns = (rollouts.routes[rollouts.kinds == "stage"] != "unsolved").any()
    return bool(a_stage_earns or (record.passed_over.get("mastered") and "review" not in rollouts.kinds))


def _still_holds(history: History, name: str, change: dict[str, Any]) -> bool:
    if not change["is_outage"]:  # It is the new level.
        return history.step - change["since"] < _SUDDEN_STEPS
    mean = history[keys.WEIGHTED_REWARD + name].latest
    is_down = change["after"] < change["before"] and mean < (change["before"] + change["after"]) / 2
    is_constant = history[keys.REWARD_STD + name].latest == 0
    return is_down or (is_constant and mean < _weighted_range(history, name)[1])


def _is_outage(history: History, name: str, change: dict[str, Any]) -> bool:
    since, retained = change["since"], change["retained"]
    length_before, length_after = _before_and_after(history, keys.LENGTH, since)
    if retained is None or not length_before / _SAME_LENGTH <= length_after <= length_before * _SAME_LENGTH:
        return False
    # A policy that learns may trade one reward for more of the others.
    lost = change["before"] - change["after"]
    others = [keys.WEIGHTED_REWARD + other for other in history.names(keys.WEIGHTED_REWARD) if other != name]
    gained = sum(after - before for before, after in (_before_and_after(history, key, since) for key in others))
    if gained > lost > 0:
        return False
    if _before_and_after(history, keys.REWARD_STD + name, since)[1] == 0:
        return retained > 0.25  # A policy that still writes them now and then would not get one value every time.
    return lost / (change["before"] - _weighted_range(history, name)[0]) >= 2 * (1 - retained) + 0.2


def measure_scoring(history: History, record: StepRecord) -> None:
    rollouts, logged = record.rollouts, record.logged
    names = list(record.run.weights_by_reward)
    for name, seconds in zip(["", *names], record.seconds or (), strict=False):  # The first is the whole step.
        history.add(TIMING + name, seconds, 1)
    if rollouts is None:
        if not history.has(Evidence.ROLLOUTS) and logged.length is not None:
            history.add(keys.UNSCORED, float(logged.reward is None or math.isnan(logged.reward)))
        return
    missing = np.isnan(rollouts.total) & ~rollouts.non_finite.any(axis=2)
    history.add(keys.UNSCORED, float(missing[rollouts.present].mean()))
    pairs = _equal_pairs(rollouts)
    for index, name in enumerate(names):
        scores = rollouts.rewards[..., index].tolist()
        if not history[keys.SCORED + name].highest > 0:
            has_scored = np.isfinite(scores).any() or rollouts.non_finite[..., index].any()
            history.add(keys.SCORED + name, float(has_scored))
        gaps = [abs(scores[group][first] - scores[group][second]) for group, first, second in pairs]
        gaps = [gap for gap in gaps if math.isfinite(gap)]
        stds = history[keys.REWARD_STD + name]
        if gaps and (stds.weight >= _GROUPS / 2 or (stds.count and record.final)):
            # Against the widest that its scores have usually spread, so that a judge's small noise never counts.
            usual = float(stds.smoothed(5).max()) if any(gaps) else 0.0
            history.add(keys.INCONSISTENT + name, sum(gap > _WIDE_GAP * usual for gap in gaps) / len(gaps), len(gaps))
    if rollouts.tokens is not None and record.run.dropped_tokens:
        ids = np.stack([rollouts.tokens.first_dropped, rollouts.tokens.last_dropped])
        history.add(keys.HIDDEN_TOKENS, float((ids[0] >= 0).mean()))
        seen = {*history.notes.get(keys.HIDDEN_IDS, ()), *map(int, ids[ids >= 0])}
        history.notes[keys.HIDDEN_IDS] = sorted(seen)[:8]


def _equal_pairs(rollouts: Rollouts) -> list[tuple[int, int, int]]:
    """Each is a group, and two of its rollouts with one text. Copies are paired in a chain, not each with each."""
    pairs = []
    groups = zip(rollouts.completion_hashes.tolist(), rollouts.prompt_hashes.tolist(), strict=True)
    for group, (completions, prompts) in enumerate(groups):
        if len(set(completions)) == len(completions):
            continue
        texts = zip(completions, prompts, strict=True)
        ordered = sorted((text, place) for place, text in enumerate(texts) if text[0] >= 0)
        pairs += [(group, first, second) for (text, first), (other, second) in pairwise(ordered) if text == other]
    return pairs


@check("slow_reward", "signal", Evidence.MODEL)
def slow_reward(history: History) -> Iterator[Outcome]:
    if history[TIMING].count < (1 if history.final else 5):
        return
    step_seconds = history[TIMING].recent(steps=20).mean
    for name in history.facts.weights_by_reward:
        seconds = history[TIMING + name].recent(steps=20).mean
        if seconds > max(step_seconds / 2, _SLOW_SECONDS):
            yield finding_for(history, "reward.slow", subject=name, seconds=seconds, step_seconds=step_seconds)


@check("inconsistent_reward", "signal", Evidence.ROLLOUTS, looks_back=True)
def inconsistent_reward(history: History) -> Iterator[Outcome]:
    """Equal completions of one row should earn the same, up to a judge's noise."""
    rollouts = history.latest.rollouts
    is_sound = True
    for index, (name, weight) in enumerate(history.facts.weights_by_reward.items()):
        series = history[keys.INCONSISTENT + name]
        if not (weight and series.highest > 0):
            continue
        pairs = series.recent(weight=_PAIRS)
        is_sound &= pairs.mean < 0.1
        if pairs.weight >= _FEWEST_PAIRS and pairs.total >= max(_FEWEST_INCONSISTENT - 0.5, pairs.weight / 4):
            samples = _widest_pair(rollouts, index) if rollouts else []
            case = "environment" if history.facts.has_environments else None
            yield finding_for(
                history, "reward.inconsistent", case, evidence={"samples": samples}, subject=name, pairs=pairs
            )
    if is_sound:
        yield Passed()


def _widest_pair(rollouts: Rollouts, function: int) -> list[dict[str, Any]]:
    pairs = _equal_pairs(rollouts)
    if not pairs:
        return []
    scores = np.nan_to_num(rollouts.rewards[..., function])
    gaps = [abs(scores[group, first] - scores[group, second]) for group, first, second in pairs]
    group, first, second = pairs[np.argmax(gaps)]
    return [rollouts.sample(group, first), rollouts.sample(group, second)]


@check("unscored", "signal", looks_back=True)
def unscored(history: History) -> Iterator[Outcome]:
    series = history[keys.UNSCORED]
    latest = series.recent(weight=_GROUPS)
    if latest.weight < (2 if history.final else _GROUPS):
        return
    if latest.mean >= _MANY_UNSCORED and is_surely_above(series, 0.05, latest.since - 1):
        evidence = _unscored_sample(history)
        yield finding_for(history, "reward.unscored", evidence=evidence, share=latest.mean, groups=latest.weight)
        return
    if latest.mean < _FEW_UNSCORED:
        yield Passed()
    for name, weight in history.facts.weights_by_reward.items():
        scored = history[keys.SCORED + name]
        if weight and scored.highest == 0 and scored.weight >= 4 * _GROUPS:
            evidence = _unscored_sample(history)
            yield finding_for(
                history, "reward.unscored", "one_function", evidence=evidence, subject=name, groups=scored.weight
            )


def _unscored_sample(history: History) -> dict[str, Any]:
    rollouts = history.latest.rollouts
    return {"samples": rollouts.samples_where(np.isnan(rollouts.rewards).any(axis=2), most=1) if rollouts else []}


@check("hidden_tokens", "signal", Evidence.MODEL, looks_back=True)
def hidden_tokens(history: History) -> Iterator[Outcome]:
    """Decoding drops special tokens. That matters when the model writes them and a reward never varies."""
    facts, series = history.facts, history[keys.HIDDEN_TOKENS]
    if not series.count:
        return
    yield Passed()
    constant = [
        name
        for name, weight in facts.weights_by_reward.items()
        if weight and keys.REWARD + name in history.ranges and not history.span(keys.REWARD + name)
    ]
    if not constant or series.weight < (2 if history.final else _GROUPS):
        return
    share = series.between(0).mean
    if share >= 0.2:
        yield finding_for(
            history,
            "reward.hidden_tokens",
            evidence={"samples": first_sample(history)},
            tokens=", ".join(filter(None, map(facts.dropped_tokens.get, history.notes[keys.HIDDEN_IDS]))),
            share=share,
            name=constant[0],
        )


@check("constant_reward", "signal", looks_back=True)
def constant_reward(history: History) -> Iterator[Outcome]:
    """One of several rewards has had one value since the run began.

    Only its units could tell a reward that is never earned from a penalty that never applies. So this is a note,
    unless the run has stalled.
    """
    names = history.names(keys.REWARD)
    if len(names) < 2 or history[keys.REWARD + names[0]].weight < (_GROUPS / 4 if history.final else 4 * _GROUPS):
        return
    yield Passed()
    weights = history.facts.weights_by_reward
    for name in names:
        series = history[keys.REWARD + name]
        low, high = history.ranges.get(keys.REWARD + name, (series.lowest, series.highest))
        if low == high and weights.get(name, 1):
            yield finding_for(
                history,
                "reward.constant",
                severity="warning" if is_stalled(history) else "info",
                evidence={"value": low},
                subject=name,
                steps=series.end - series.start,
            )
