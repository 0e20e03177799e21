"""Checks that a reward function is given the completion, and scores it."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts
from ..stats import is_surely_above
from .base import Outcome, Passed, check

_PAIRS, _FEWEST_PAIRS, _FEWEST_AT_ODDS = 48, 12, 5
_GROUPS = 16
_MANY_UNSCORED, _FEW_UNSCORED = 0.3, 0.15


def measure(history: History, record: StepRecord) -> None:
    rollouts, logged = record.rollouts, record.logged
    if rollouts is None:
        if not history.has(Evidence.ROLLOUTS) and logged.length is not None:
            history.add("unscored", float(logged.reward is None or logged.reward != logged.reward))
        return
    missing = np.isnan(rollouts.total) & ~rollouts.non_finite.any(axis=2)
    history.add("unscored", float(missing[rollouts.present].mean()))
    pairs = _equal_pairs(rollouts)
    for index, name in enumerate(record.run.weights_by_reward):
        stds, scores = history[f"std/{name}"], rollouts.rewards[..., index].tolist()
        if not history[f"scored/{name}"].highest > 0:
            has_scored = np.isfinite(scores).any() or rollouts.non_finite[..., index].any()
            history.add(f"scored/{name}", float(has_scored))
        gaps = [abs(scores[group][first] - scores[group][second]) for group, first, second in pairs]
        is_spread_known = stds.weight >= _GROUPS / 2 or (stds.count and record.final)
        if is_spread_known and (gaps := [gap for gap in gaps if math.isfinite(gap)]):
            # Against the widest that its scores have usually spread, so that a judge's small noise never counts.
            usual = float(stds.smoothed(5).max()) if any(gaps) else 0.0
            history.add(f"at odds/{name}", sum(gap > usual for gap in gaps) / len(gaps), len(gaps))
    if rollouts.tokens is not None and record.run.dropped_tokens:
        ends = np.stack([rollouts.tokens.first_dropped, rollouts.tokens.last_dropped])
        history.add("hidden tokens", float((ends[0] >= 0).mean()))
        history.notes["hidden ids"] = sorted({*history.notes.get("hidden ids", ()), *map(int, ends[ends >= 0])})[:8]


@check("signal", Evidence.ROLLOUTS, looks_back=True)
def inconsistent_reward(history: History) -> Iterator[Outcome]:
    """Equal completions of one row should earn the same, up to a judge's noise."""
    rollouts, is_sound = history.latest.rollouts, True
    for index, (name, weight) in enumerate(history.facts.weights_by_reward.items()):
        series = history[f"at odds/{name}"]
        if not (weight and series.highest > 0):
            continue
        latest = series.recent(weight=_PAIRS)
        is_sound &= latest.mean < 0.1
        if latest.weight >= _FEWEST_PAIRS and latest.total >= max(_FEWEST_AT_ODDS - 0.5, latest.weight / 4):
            yield Finding(
                "reward.inconsistent",
                "warning",
                history.step,
                f"The reward {name!r} gives very different scores to equal completions of one prompt.",
                {
                    "summary": f"in {latest.total:.0f} of {latest.weight:.0f} such pairs they differ by more than the "
                    "std of all completions.",
                    "samples": _widest_pair(rollouts, index) if rollouts else [],
                },
                "return the scores in the order of the completions, also when they are computed in parallel. If it is "
                "a judge, lower its temperature.",
                subject=name,
            )
    if is_sound:
        yield Passed()


@check("signal", looks_back=True)
def unscored(history: History) -> Iterator[Outcome]:
    series, rollouts = history["unscored"], history.latest.rollouts
    latest = series.recent(weight=_GROUPS)
    if latest.weight < (2 if history.final else _GROUPS):
        return
    faults = {
        name: (f"The reward {name!r} has never scored a rollout.", f"it returned None for all of {groups:,.0f} groups.")
        for name, weight in history.facts.weights_by_reward.items()
        if weight
        and history[f"scored/{name}"].highest == 0
        and (groups := history[f"scored/{name}"].weight) >= 4 * _GROUPS
    }
    if latest.mean >= _MANY_UNSCORED and is_surely_above(series, 0.05, latest.since - 1):
        message = f"{latest.mean:.0%} of rollouts get no reward at all, so they teach nothing."
        faults = {
            "": (message, f"the reward functions returned None for them or failed, in {latest.weight:,.0f} groups.")
        }
    elif latest.mean < _FEW_UNSCORED:
        yield Passed()
    for name, (message, summary) in faults.items():
        samples = rollouts.samples_where(np.isnan(rollouts.rewards).any(axis=2), most=1) if rollouts else []
        fix = (
            "call the verifier by hand on such a row. It may be unable to read the reference answer, or its "
            "service may be down."
        )
        yield Finding(
            "reward.unscored", "warning", history.step, message, {"summary": summary, "samples": samples}, fix, name
        )


@check("signal", Evidence.MODEL, looks_back=True)
def hidden_tokens(history: History) -> Iterator[Outcome]:
    """Decoding drops special tokens. That matters when the model writes them and a reward never varies."""
    facts, series, rollouts = history.facts, history["hidden tokens"], history.latest.rollouts
    if not series.count:
        return
    yield Passed()
    constant = [
        name
        for name, weight in facts.weights_by_reward.items()
        if weight and f"reward/{name}" in history.ranges and not history.span(f"reward/{name}")
    ]
    if constant and series.weight >= (2 if history.final else _GROUPS) and (share := series.between(0).mean) >= 0.2:
        tokens = ", ".join(filter(None, map(facts.dropped_tokens.get, history.notes["hidden ids"])))
        yield Finding(
            "reward.hidden_tokens",
            "warning",
            history.step,
            f"The model writes {tokens}, which decoding drops before the reward functions read the text.",
            {
                "summary": f"they are special tokens, {share:.0%} of completions hold one, and the reward "
                f"{constant[0]!r} has never varied.",
                "samples": [rollouts.sample(0)] if rollouts else [],
            },
            "add them as plain tokens, with tokenizer.add_tokens, or decode completion_ids in the reward function with "
            "skip_special_tokens=False.",
        )


def _widest_pair(rollouts: Rollouts, reward: int) -> list[dict[str, Any]]:
    scores = np.nan_to_num(rollouts.rewards[..., reward])
    pair = max(_equal_pairs(rollouts), key=lambda at: abs(scores[at[0], at[1]] - scores[at[0], at[2]]), default=None)
    return [rollouts.sample(pair[0], place) for place in pair[1:]] if pair else []


def _equal_pairs(rollouts: Rollouts) -> list[tuple[int, int, int]]:
    """Each is a group, and two of its rollouts. No rollout is paired with more than its neighbours in order."""
    pairs = []
    groups = zip(rollouts.completion_hashes.tolist(), rollouts.prompt_hashes.tolist(), strict=True)
    for group, (completions, prompts) in enumerate(groups):
        if len(set(completions)) < len(completions):
            keys = sorted(
                (key, place) for place, key in enumerate(zip(completions, prompts, strict=True)) if key[0] >= 0
            )
            pairs += [(group, first[1], second[1]) for first, second in pairwise(keys) if first[0] == second[0]]
    return pairs
