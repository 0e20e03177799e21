"""The link "signal": do rewards vary within groups? Only then do they teach. `rewards.py` has the rest of this link."""

import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..monitor import keys
from ..monitor.findings import Finding
from ..monitor.history import History, once_a_step, slice_key
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import ROUTES, as_text, live_groups
from ..monitor.text import private
from ..stats import Stretch, is_surely_above
from .answers import constant_of
from .base import NotChecked, Outcome, Passed, check, finding_for, first_sample
from .curves import LASTING_STEPS, WHOLE_RUN, from_to, has_fallen, is_doing_well, is_zero_sum, rises, spread_of
from .gradients import gradients_prove_learning
from .measurements import group_rewards, is_solved, solved_groups
from .path import is_being_taught
from .updates import COLLAPSED_ENTROPY

_DEAD, _ALIVE = 0.9, 0.8  # shares of groups that tie
_MOSTLY_STUCK = 0.25  # of groups, tied short of full marks
_FEWEST_GROUPS, _GROUPS = 16, 32
_FEWEST_POINTS = 7
_NEAR_TIE = 0.15  # of the batch's largest std
_MANY_NEAR_TIES, _ALL_ALIKE, _OFTEN_EMPTY = 0.15, 0.95, 0.5  # shares of groups
_IDLE_STEPS = 10
_EXPECTED_SUCCESSES = 5
_SMALLEST_FALL = 0.4  # of the rollouts' std
_SURE_AMONG_MANY = 3.0  # a log Bayes factor


def measure_ties(history: History, record: StepRecord) -> None:
    rollouts, run = record.rollouts, record.run
    if not history.has(Evidence.ROLLOUTS):
        history.add(keys.TIED, _tied_by_the_logs(history, record))
    elif rollouts is not None:
        groups = len(rollouts.routes)
        tied = rollouts.routes != "train" if run.settings.group_routing else ~live_groups(rollouts)
        history.add(keys.TIED, np.count_nonzero(tied) / groups)
        history.add(keys.STUCK, np.count_nonzero(tied & ~solved_groups(history)) / groups if tied.any() else 0.0)
        std = group_rewards(history)[2]
        # Under 1e-4, TRL's epsilon keeps the advantages small.
        history.add(keys.NEAR_TIES, np.count_nonzero((std > 1e-4) & (std < _NEAR_TIE * np.fmax.reduce(std))) / groups)


def _tied_by_the_logs(history: History, record: StepRecord) -> float | None:
    logged = record.logged
    if record.run.objective.scales_by_batch:  # TRL then logs the batch's ties. With no advantages there is no gradient.
        return None if logged.grad_norm is None else float(logged.grad_norm == 0)
    if logged.tied is not None:
        return logged.tied if 0 <= logged.tied <= 1 else None
    spread = history[keys.SPREAD + keys.TRAINING]
    if not (spread.end == record.step and spread.latest >= 0):
        return None
    # Older logs have the mean std within groups, which shrinks with the share of groups that vary.
    largest = max(history.notes.get(keys.LARGEST_STD, 0.0), spread.recent(10).mean)
    history.notes[keys.LARGEST_STD] = largest
    return 1 - min(spread.latest / largest, 1.0) if largest else 1.0


@check("signal", "signal", looks_back=True)
def ties(history: History) -> Iterator[Outcome]:
    """A group that ties at full marks is solved, which is no fault."""
    tied = history[keys.TIED]
    if not tied.count:
        yield NotChecked("the logs do not say how many groups tie")
        return
    has_rollouts = history.has(Evidence.ROLLOUTS)
    latest = tied.recent(LASTING_STEPS, _GROUPS)
    stuck = history[keys.STUCK].between(latest.since - 1).mean
    stretch = None if latest.mean < _ALIVE else tied_stretch(history)
    if latest.mean < _ALIVE and history.facts.objective.scales_by_batch and not has_rollouts:
        yield Passed()
        yield NotChecked("with rewards scaled by batch, the logs do not show which groups tie")
    elif latest.mean < _ALIVE or stuck <= _MOSTLY_STUCK:
        detail = f"rewards vary in {1 - latest.mean:.0%} of the latest {latest.weight:,.0f} groups"
        if not has_rollouts:  # Logs do not count the groups, and in older ones the share is an estimate.
            detail = f"rewards vary in about {1 - latest.mean:.0%} of the latest groups"
        elif latest.mean - stuck >= 0.005:
            detail += f", and {latest.mean - stuck:.0%} are solved"
        yield Passed(detail)
    elif is_being_taught(history):
        yield NotChecked(f"{latest.mean:.0%} of the latest groups tie, and solutions are being taught")
    elif constant_of(history):
        yield NotChecked(f"{latest.mean:.0%} of the latest groups tie, on one answer", blocks_ok=True)
    elif stretch:
        if is_zero_sum(history):
            looks_solved = gradients_prove_learning(history)
        else:
            looks_solved = not has_rollouts and is_doing_well(history)
        if looks_solved:
            yield finding_for(history, "signal.weak", "looks_solved", tied=stretch)
        else:
            yield _weak_signal(history, stretch)
        yield NotChecked(f"{stretch.mean:.0%} of the latest groups tie", blocks_ok=True)
    elif latest.mean == 1 and tied.weight < _FEWEST_GROUPS:
        yield NotChecked(f"rewards vary in none of {tied.weight:.0f} groups, which is too few to tell")
    else:
        yield NotChecked(f"{latest.mean:.0%} of the latest groups tie, which leaves little signal", blocks_ok=True)


@once_a_step
def tied_stretch(history: History) -> Stretch | None:
    """The latest groups, if more of them tie than chance or a short dip would explain."""
    tied = history[keys.TIED]
    wait = history.facts.settings.signal_steps
    if not tied.count:
        return None
    if tied.lowest == 1:  # None has ever differed.
        enough = 2 if history.final and history.has(Evidence.ROLLOUTS) else _FEWEST_GROUPS
        return tied.between(tied.start) if tied.weight >= enough or tied.count >= wait else None
    fewest_steps = tied.end - int(tied.steps[-_FEWEST_POINTS - 1]) if len(tied) > _FEWEST_POINTS else history.step
    for steps in (LASTING_STEPS, wait // 6, wait // 4, wait // 2, wait):
        stretch = tied.recent(max(steps, fewest_steps), _FEWEST_GROUPS)
        has_waited = stretch.steps >= wait or (history.final and steps == wait)
        if stretch.mean > (1 + _DEAD) / 2 and has_waited and stretch.weight >= _FEWEST_GROUPS:
            return stretch
        if stretch.mean > _DEAD:
            # The fewer tied before, the sooner a run of ties is more than chance. After a collapse it is no surprise.
            earlier = 0.0 if has_fallen(history) else tied.between(0, stretch.since - 1).mean
            if is_surely_above(tied, max(min(_ALIVE, earlier + 0.2), 0.5), stretch.since - 1):
                return stretch
    return None


def _weak_signal(history: History, tied: Stretch) -> Finding:
    rollouts, rewards = history.latest.rollouts, history[keys.TRAINING]
    entropy = history[keys.ENTROPY].latest
    stuck = history[keys.STUCK].between(tied.since - 1)
    cases = []
    if not history.has(Evidence.ROLLOUTS):
        cases.append("constant_reward" if rewards.lowest == rewards.highest else "from_logs")
    if entropy < COLLAPSED_ENTROPY and is_doing_well(history) and not is_solved(history):
        cases.append("stopped_exploring")
    evidence = {}
    if rollouts is not None:
        stuck_group = int((live_groups(rollouts) | solved_groups(history)).argmin())
        by_function = dict(zip(history.facts.reward_names, rollouts.rewards[stuck_group, 0].tolist(), strict=True))
        evidence["samples"] = [rollouts.sample(stuck_group) | (by_function if len(by_function) > 1 else {})]
    # It has solved a good part of its rows, and only has nothing left to learn from the rest.
    has_learned = is_doing_well(history) and stuck.mean < _DEAD
    return finding_for(
        history,
        "signal.weak",
        *cases,
        severity="info" if has_learned else "warning",
        evidence=evidence,
        tied=tied,
        varied=tied.weight - tied.total,
        stuck=stuck.total,
        entropy=entropy,
    )


@check("amplified_noise", "signal", Evidence.MODEL, looks_back=True)
def amplified_noise(history: History) -> Iterator[Outcome]:
    if history.facts.settings.group_routing or not history.facts.objective.scales_by_group:
        return
    near = history[keys.NEAR_TIES].recent(weight=2 * _GROUPS)
    if near.mean >= _MANY_NEAR_TIES and near.total >= 3:
        yield finding_for(history, "signal.noise_amplified", near=near)


def measure_prompts(history: History, record: StepRecord) -> None:
    rollouts = record.rollouts
    if rollouts is None or record.run.has_images:
        return
    fresh = np.flatnonzero(rollouts.kinds == "fresh").tolist()
    texts = [as_text(rollouts.prompts[group * rollouts.total.shape[1]] or "") for group in fresh]
    were_not_given = not history.has(Evidence.MODEL) and not any(texts)
    if not texts or were_not_given:
        return
    checksums = [zlib.crc32(text.encode(errors="replace")) for text in texts]
    pairs = pairwise([history.notes.get(keys.LAST_PROMPT), *checksums])
    repeats = [checksum == before for before, checksum in pairs if before is not None]
    history.notes[keys.LAST_PROMPT] = checksums[-1]
    if repeats:
        history.add(keys.SAME_PROMPT, sum(repeats) / len(repeats), len(repeats))
    history.add(keys.EMPTY_PROMPT, sum(not text.strip() for text in texts) / len(texts), len(texts))


@check("prompts", "signal", Evidence.ROLLOUTS, looks_back=True)
def uninformative_prompts(history: History) -> Iterator[Outcome]:
    empty = history[keys.EMPTY_PROMPT].recent(weight=2 * _GROUPS)
    if empty.weight < (_FEWEST_GROUPS if history.final else _GROUPS):
        return
    same = history[keys.SAME_PROMPT].recent(weight=2 * _GROUPS)
    are_empty = empty.mean >= _OFTEN_EMPTY
    # An agent may fetch its task with a tool.
    are_alike = same.mean >= _ALL_ALIKE and not history[keys.TOOL_CALLS].highest > 0
    if not (are_empty or are_alike):
        yield Passed()
        return
    yield finding_for(
        history,
        "prompt.uninformative",
        "empty" if are_empty else None,
        evidence={"samples": first_sample(history)},
        groups=empty.weight,
        share=empty.mean if are_empty else same.mean,
    )


@check("slices", "signal", Evidence.MODEL, looks_back=True)
def slices(history: History) -> Iterator[Outcome]:
    """Looks behind the mean, for a slice that never earns a reward or that falls while the rest rise."""
    slice_keys = sorted(history.names(keys.SLICE))
    if not slice_keys:
        return
    yield Passed()
    if history.facts.settings.group_routing:  # It chooses the rows by their rewards, and reports on tasks itself.
        return
    for key in slice_keys:
        name = _reward_never_earned(history, key, slice_keys)
        if name and not constant_of(history):
            yield _never_earns(history, key, name)
    if keys.TRAINING in rises(history):
        yield from _falling_slices(history, keys.SLICE)
        yield from _falling_slices(history, keys.EVALUATION_SLICE)


def _label(history: History, key: str) -> str:
    """After a restart only the digest is known, until a row of that slice comes up."""
    return history.slice_labels.get(key) or key.partition("=")[2]


def _reward_never_earned(history: History, key: str, slice_keys: list[str]) -> str | None:
    """The name of a reward that other rows earn, and this slice never does."""
    groups = history[keys.SLICE + key].weight
    if groups < _GROUPS:
        return None
    column = key.partition("=")[0]
    others = [other for other in slice_keys if other != key and other.partition("=")[0] == column]
    missed = None
    for name, weight in history.facts.weights_by_reward.items():
        if weight <= 0 or f"{keys.SLICE}{key}/{name}" not in history.ranges:
            continue
        low, high = history.ranges[f"{keys.SLICE}{key}/{name}"]
        if low < high and not any(history.span(f"{keys.SLICE}{other}/{name}") for other in others):
            return None  # These rows have a reward of their own, as where tasks are mixed.
        # Had its groups done as all rows have, they would have earned so much more.
        expected = (history[keys.REWARD + name].between(0).mean - low) * groups
        if low == high and expected > _EXPECTED_SUCCESSES * history.span(keys.REWARD + name) > 0:
            missed = missed or name
    return missed


def _never_earns(history: History, key: str, name: str) -> Finding:
    rollouts, label = history.latest.rollouts, _label(history, key)
    samples: list[dict[str, Any]] = []
    if rollouts is not None:
        groups = [group for group, labels in enumerate(rollouts.slices) if key in map(slice_key, labels)]
        samples = [rollouts.sample(group) for group in groups[:1]]
    return finding_for(
        history,
        "reward.constant",
        "slice",
        evidence={"value": history.ranges[f"{keys.SLICE}{key}/{name}"][0], "slice": label, "samples": samples},
        shown_slice=private(label),
        name=name,
        groups=history[keys.SLICE + key].weight,
    )


def _falling_slices(history: History, prefix: str) -> Iterator[Finding]:
    in_evaluation = prefix == keys.EVALUATION_SLICE
    spread = spread_of(history, keys.TRAINING, WHOLE_RUN)
    for key in history.names(prefix):
        known_noise = spread / history[prefix + key].recent().weight ** 0.5 if in_evaluation else 0.0
        trend = history.trend(prefix + key, known_noise)
        if trend.evidence > _SURE_AMONG_MANY and -trend.change > _SMALLEST_FALL * spread:
            label = _label(history, key)
            yield finding_for(
                history,
                "hacking.behavior_drift",
                "slice",
                "in_evaluation" if in_evaluation else None,
                evidence={"since_step": trend.since, "slice": label},
                shown_slice=private(label),
                change=from_to(trend),
            )


def measure_idle_steps(history: History, record: StepRecord) -> None:
    update = record.update
    if not record.run.settings.group_routing or update is None or update.non_finite:
        return
    history.add(keys.IDLE, float(update.skipped), 1)
    if update.skipped and record.rollouts is not None:
        for route, groups in Counter(record.rollouts.routes).items():
            history.add(keys.IDLE_GROUPS + route, 1.0, groups)


@check("idle_steps", "signal", Evidence.MODEL)
def idle_steps(history: History) -> Iterator[Outcome]:
    """Routing makes no update where it has nothing left, and a run can go on like that to its end."""
    idle = history[keys.IDLE].streak(bool)
    if not idle.points:
        yield Passed()
        return
    last_update = idle.since - 1
    groups = Counter({route: round(history[keys.IDLE_GROUPS + route].between(last_update).weight) for route in ROUTES})
    if idle.points >= _IDLE_STEPS and (groups.total() >= _GROUPS or history.final):
        yield finding_for(
            history,
            "routing.idle",
            "mastered" if groups["mastered"] > groups.total() / 2 else None,
            last_update=last_update,
            steps=idle.steps,
            routes=", ".join(f"{count:,} {route}" for route, count in groups.most_common() if count),
        )
