"""Looks behind the mean: whether the prompts differ, whether each reward moves, and how each slice fares.

A *slice* is the rows that share a value in a column with few, such as `source=gsm8k`.
"""

import zlib
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History, slice_key
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import as_text, finite
from ..monitor.text import private
from .base import Outcome, Passed, check
from .course import TRAINING, is_stalled, rises, spread_of
from .progress import from_to

_GROUPS, _GROUPS_AT_THE_END, _FEWEST_GROUPS = 32, 16, 4
_ALL_ALIKE, _OFTEN_EMPTY = 0.95, 0.5  # shares of groups
_EXPECTED_SUCCESSES = 5
_SMALLEST_FALL, _SURE_AMONG_MANY = 0.4, 3.0  # of the rollouts' std, and a log Bayes factor
_SHOWN_SLICES = 6


def measure(history: History, record: StepRecord) -> None:
    if (rollouts := record.rollouts) is None:
        return
    fresh = np.flatnonzero(rollouts.kinds == "fresh").tolist()
    texts = [as_text(rollouts.prompts[group * rollouts.total.shape[1]] or "") for group in fresh]
    if texts and not record.run.has_images and (history.has(Evidence.MODEL) or any(texts)):
        keys = [history.notes.get("last prompt"), *(zlib.crc32(text.encode(errors="replace")) for text in texts)]
        history.notes["last prompt"] = keys[-1]
        repeats = [key == before for before, key in pairwise(keys) if before is not None]
        history.add("same prompt", sum(repeats) / max(len(repeats), 1), len(repeats))
        history.add("empty prompt", sum(not text.strip() for text in texts) / len(texts), len(texts))
    groups_of: dict[str, list[int]] = {}
    for group in fresh if rollouts.slices else ():
        for label in rollouts.slices[group]:
            groups_of.setdefault(_remember(history, label), []).append(group)
    for label, groups in groups_of.items():
        if totals := finite(rollouts.total[groups]):
            history.add(f"slice/{label}", sum(totals) / len(totals), len(groups))
        for index, name in enumerate(record.run.weights_by_reward):
            history.widen(f"slice/{label}/{name}", rollouts.rewards[groups, :, index])


def measure_evaluation_slices(history: History, slices: Mapping[str, tuple[float, int]]) -> None:
    """Each has its mean reward, and its groups."""
    for label, (mean, groups) in slices.items():
        name = f"held-out slice/{_remember(history, label)}"
        if history[name].end < history.step:  # Of several sets, the first.
            history.add(name, mean, groups)


def _remember(history: History, label: str) -> str:
    key = slice_key(label)
    history.slice_labels[key] = label
    return key


def _label(history: History, key: str) -> str:
    """After a restart only the digest is known, until a row of that slice comes up."""
    return history.slice_labels.get(key) or key.partition("=")[2]


def _shown(history: History, key: str) -> str:
    return private(_label(history, key))


@check("signal", Evidence.ROLLOUTS, looks_back=True)
def prompts(history: History) -> Iterator[Outcome]:
    same, empty = (history[f"{kind} prompt"].recent(weight=2 * _GROUPS) for kind in ("same", "empty"))
    if empty.weight < (_GROUPS_AT_THE_END if history.final else _GROUPS):
        return
    # An agent may fetch its task with a tool.
    is_alike = same.mean >= _ALL_ALIKE and not history["tool_calls"].highest > 0
    if not (is_alike or empty.mean >= _OFTEN_EMPTY):
        yield Passed()
        return
    rollouts, what = history.latest.rollouts, "are empty" if empty.mean >= _OFTEN_EMPTY else "are all alike"
    share = f"{empty.mean:.0%} are" if empty.mean >= _OFTEN_EMPTY else f"{same.mean:.0%} equal the one before"
    yield Finding(
        "prompt.uninformative",
        "warning",
        history.step,
        f"The prompts {what}, so the model cannot see what each row asks.",
        {"summary": f"of the latest {empty.weight:.0f}, {share}.", "samples": [rollouts.sample(0)] if rollouts else []},
        "read the sample's prompt. Look for a template that was never filled in, a wrong column, or an observation "
        "that reset() does not return.",
    )


@check("signal", looks_back=True)
def constant_reward(history: History) -> Iterator[Outcome]:
    """One of several rewards has had one value since the run began.

    Only its units could tell a reward that is never earned from a penalty that never applies. So this is a note,
    unless the run has stalled.
    """
    names, weights = history.names("reward/"), history.facts.weights_by_reward
    if len(names) < 2 or history[f"reward/{names[0]}"].weight < (_FEWEST_GROUPS if history.final else 2 * _GROUPS):
        return
    yield Passed()
    for name in names:
        series = history[f"reward/{name}"]
        low, high = history.ranges.get(f"reward/{name}", (series.lowest, series.highest))
        if low == high and weights.get(name, 1):
            yield Finding(
                "reward.constant",
                "warning" if is_stalled(history) else "info",
                history.step,
                f"The reward {name!r} has always been {low:g}, so it teaches nothing.",
                {"summary": f"it had no other value in {series.end - series.start:,} steps.", "value": low},
                "none needed if that is its best score. If it is never earned, try it on a known good completion, and "
                "check that the prompt asks for it.",
                subject=name,
            )


@check("signal", Evidence.MODEL, looks_back=True)
def slices(history: History) -> Iterator[Outcome]:
    if not (labels := sorted(history.names("slice/"))):
        return
    means = {_shown(history, key): history[f"slice/{key}"].recent(weight=_GROUPS).mean for key in labels}
    latest = [f"{label} {mean:.3g}" for label, mean in sorted(means.items())]
    yield Passed(
        f"the reward by slice is {', '.join(latest)}" if history.final and len(labels) <= _SHOWN_SLICES else ""
    )
    if history.facts.settings.group_routing:  # It chooses the rows by their rewards, and reports on tasks itself.
        return
    for label in labels:
        if name := _never_earned(history, label, labels):
            yield _never_earns(history, label, name)
    for prefix, where in (("slice/", ""), ("held-out slice/", " in evaluation")):
        for label in history.names(prefix) if TRAINING in rises(history) else ():
            spread = spread_of(history, TRAINING, 10**6)
            trend = history.trend(prefix + label, spread / history[prefix + label].recent().weight ** 0.5 * bool(where))
            if trend.evidence > _SURE_AMONG_MANY and -trend.change > _SMALLEST_FALL * spread:
                yield Finding(
                    "hacking.behavior_drift",
                    "warning",
                    history.step,
                    f"The mean reward rises, while that of the rows with {_shown(history, label)} falls{where}.",
                    {
                        "summary": f"it went {from_to(trend)}, starting at step {trend.since}.",
                        "since_step": trend.since,
                        "slice": _label(history, label),
                    },
                    "read their rollouts. The other rows may pay for what these do not, or outnumber them.",
                    subject=_label(history, label) + where,
                )


def _never_earned(history: History, label: str, labels: list[str]) -> str | None:
    """A reward that other rows earn, and these never do."""
    if history[f"slice/{label}"].weight < _GROUPS:
        return None
    others = [other for other in labels if other != label and other.partition("=")[0] == label.partition("=")[0]]
    missed = None
    for name in (name for name, weight in history.facts.weights_by_reward.items() if weight > 0):
        if (own := history.ranges.get(f"slice/{label}/{name}")) is None:
            continue
        if own[0] < own[1] and not any(history.span(f"slice/{other}/{name}") for other in others):
            return None  # These rows have a reward of their own, as where tasks are mixed.
        # Of its groups, so many would have earned the whole range, had they done as all rows have.
        expected = (history[f"reward/{name}"].between(0).mean - own[0]) * history[f"slice/{label}"].weight
        if own[0] == own[1] and expected > _EXPECTED_SUCCESSES * history.span(f"reward/{name}") > 0:
            missed = missed or name
    return missed


def _never_earns(history: History, label: str, name: str) -> Finding:
    value, rollouts = history.ranges[f"slice/{label}/{name}"][0], history.latest.rollouts
    slices = rollouts.slices if rollouts else []
    groups = [group for group, labels in enumerate(slices) if label in map(slice_key, labels)]
    return Finding(
        "reward.constant",
        "warning",
        history.step,
        f"The rows with {_shown(history, label)} never earn the reward {name!r}, though other rows do.",
        {
            "summary": f"it was {value:g} in all {history[f'slice/{label}'].weight:,.0f} of their groups.",
            "value": value,
            "slice": _label(history, label),
            "samples": [rollouts.sample(group) for group in groups[:1] if rollouts],
        },
        "score one of those rows' own references by hand: the grader may not be able to read their form. If it can, "
        "they are too hard for this model.",
        subject=f"{name} on {_label(history, label)}",
    )
