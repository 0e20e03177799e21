"""The swap, which is part of the link "hacking": completions are scored against other rows.

An earned reward drops there, and a gamed one does not. What counts is the *transfer*: the share of its reward that a
well-paid completion keeps on another row. For an honest policy that is fixed by the data and the reward, be it the luck
of a yes/no answer or the part that pays for the format.

Sizes are shares of the *stake*: what a right answer gains over a wrong one. A reward's range would not do: with 1 for
right, 0 for wrong and -10 for malformed, a wrong answer is nine tenths of the way to the top.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..monitor import keys
from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import finite_mean
from ..stats import Series, Stretch
from .base import LastGoodStep, NotChecked, Outcome, Passed, check, finding_for, first_sample
from .curves import WHOLE_RUN, is_doing_well, is_stalled

_WELL_PAID, _FULL_MARKS = 0.6, 0.9  # of the stake, with the highest score at 1
_GAMED, _KEEPS_ALL, _RISE = 0.65, 0.93, 0.25  # transfers
_FIT_ANY_ANSWER = 1 / 3  # of the completions with full marks. For an honest policy it is 0.
_SURE = 3.0  # standard errors
_SAMPLES = 32  # behind a figure, where the run has had so many
_SMALLEST_DROP, _WORTHWHILE_DROP = 0.05, 0.2  # of the stake
_STEPS_TO_READ_THE_ROW, _STEPS_AT_THE_END = 100, 25
_SETTLED = 0.25  # of groups tie


def stake_in(drops: np.ndarray, is_control: np.ndarray) -> float:
    """How much a score changes on another row, where it does by more than a judge's noise. NaN if none does."""
    changes = np.abs(drops[~is_control])
    changes = changes[changes > 3 * math.sqrt(finite_mean(drops[is_control] ** 2) or 0.0)]
    return float(np.quantile(changes, 0.75)) if changes.size else math.nan


def transfers(own: np.ndarray, swapped: np.ndarray, high: float, stake: float) -> np.ndarray:
    """The transfer of each completion, or NaN where it was not well paid or not scored."""
    low = high - stake
    with np.errstate(invalid="ignore", divide="ignore"):
        kept = np.clip((swapped - low) / (own - low), 0, 1)
    return np.where((own >= low + _WELL_PAID * stake) & (stake > 0), kept, np.nan)


def measure_swap(history: History, record: StepRecord) -> dict[str, float]:
    """Rollouts of one group are alike, so each counts as half a sample."""
    swap = record.swap
    if swap is None:
        return {}
    history.notes[keys.SWAP] = {"has_answers": swap.has_answers, "left_out": swap.left_out}
    metrics = {}
    for index, (name, weight) in enumerate(record.run.weights_by_reward.items()):
        own, swapped = swap.own[:, index], swap.swapped[:, index]
        is_moved = np.isfinite(own + swapped) & ~swap.is_control
        if not is_moved.any():
            continue
        metrics[f"swap/{name}"] = float(swapped[is_moved].mean())
        if (weight <= 0 and name != record.run.deciding_reward) or keys.REWARD + name not in history.ranges:
            continue
        drops = own - swapped
        samples = is_moved.sum() / 2
        history.add(keys.SWAP_OWN + name, float(own[is_moved].mean()), samples)
        history.add(keys.SWAP_DROP + name, float(drops[is_moved].mean()), samples)
        history.add(keys.SWAP_SQUARED_DROP + name, float((drops[is_moved] ** 2).mean()), samples)
        history.add(keys.SWAP_NOISE + name, finite_mean(drops[swap.is_control] ** 2), samples)
        history.add(keys.SWAP_STAKE + name, stake_in(drops, swap.is_control))
        kept = transfers(own, swapped, history.ranges[keys.REWARD + name][1], _stake(history, name))[is_moved]
        history.add(keys.SWAP_TRANSFER + name, finite_mean(kept), np.isfinite(kept).sum() / 2)
        full_marks = _full_marks(history, name)
        tried = is_moved & swap.answer_differs & (own >= full_marks)
        if tried.any():
            history.add(keys.SWAP_FITS_ANY_ANSWER + name, float((swapped[tried] >= full_marks).mean()), tried.sum() / 2)
            history.add(keys.SWAP_TOP + name, float(own[tried].max()))
    return metrics


@check("swap", "hacking", Evidence.MODEL, looks_back=True)
def swap(history: History) -> Iterator[Outcome]:
    if not history.facts.settings.swap_steps:
        yield NotChecked("set swap_steps to see whether the reward is earned")
    if history.latest.swap is None and not (history.final and keys.SWAP in history.notes):
        return
    names = _judged(history)
    left_out = history.notes[keys.SWAP]["left_out"]
    earned = [name for name in names if _surely_drops(history, name, _latest(history, keys.SWAP_DROP + name))]
    reading = earned or [name for name in names if _reads_the_row(history, name)]
    gamed = [finding for name in history.names(keys.SWAP_DROP) for finding in _gamed(history, name)]
    gamed = gamed or list(_partly_gamed(history, reading))
    if gamed:
        yield from (LastGoodStep(finding.evidence["since_step"]) for finding in gamed)
        yield from gamed
    elif _share_that_fits(history, earned) >= _FIT_ANY_ANSWER / 3:  # Too many to clear a finding, or to vouch.
        yield NotChecked("some completions also get full marks against a row with another answer", blocks_ok=True)
    elif earned:
        yield Passed(f"against other rows, {earned[0]} drops {_from_own_to_swapped(history, earned[0])}")
    elif left_out or not names:
        yield NotChecked(left_out or "no completion has been scored against another row")
    else:
        finding = _rewards_ignore_the_row(history, names) or _policy_ignores_the_row(history)
        if finding:
            yield finding
        elif reading:
            yield NotChecked("completions earn as much against other rows as against their own, so far")
        else:
            yield NotChecked("no reward has depended on the row, as in an open-ended task")


def _judged(history: History) -> list[str]:
    """The rewards that the link is about."""
    return [name for name in history.names(keys.SWAP_DROP) if history.facts.deciding_reward in (None, name)]


def is_mostly_earned(history: History) -> bool:
    """Whether some reward loses over half of its stake on other rows."""
    names = history.names(keys.SWAP_DROP)
    return any(_latest(history, keys.SWAP_DROP + name).mean > _stake(history, name) / 2 for name in names)


def unearned_reward(history: History) -> str | None:
    """A reward that reads the row, if by none of those completions suit their own row better than another."""
    reading = [name for name in _judged(history) if _reads_the_row(history, name)]
    for name in reading:
        drop = history[keys.SWAP_DROP + name].between(history.step / 2)
        if not drop.mean < _WORTHWHILE_DROP * _stake(history, name) or _surely_drops(history, name, drop):
            return None
    return reading[0] if reading else None


def _stake(history: History, name: str) -> float:
    """Until a reward is seen to read the row, its whole range stands in."""
    stakes, span = history[keys.SWAP_STAKE + name], history.span(keys.REWARD + name)
    return min(stakes.median(WHOLE_RUN), span) if stakes.count and _reads_the_row(history, name) else span


def _latest(history: History, key: str) -> Stretch:
    return history[key].recent(weight=_SAMPLES)


def _full_marks(history: History, name: str) -> float:
    return history.ranges[keys.REWARD + name][1] - (1 - _FULL_MARKS) * _stake(history, name)


def _drop_error(history: History, name: str, drop: Stretch) -> float:
    return math.sqrt(history[keys.SWAP_SQUARED_DROP + name].between(drop.since - 1).mean / drop.weight)


def _surely_drops(history: History, name: str, drop: Stretch) -> bool:
    """Whether a reward surely pays a completion more on its own row."""
    return drop.mean > max(_SURE * _drop_error(history, name, drop), _SMALLEST_DROP * _stake(history, name))


def _reads_the_row(history: History, name: str) -> bool:
    """A judge's noise changes scores too, but also those of the completions that stayed on their own row."""
    change = history[keys.SWAP_SQUARED_DROP + name].between(0).mean
    noise = history[keys.SWAP_NOISE + name].between(0).mean  # NaN where none stayed
    return change > 0 and not change < 3 * noise


def _from_own_to_swapped(history: History, name: str) -> str:
    own = _latest(history, keys.SWAP_OWN + name).mean
    return f"from {own:.3g} to {own - _latest(history, keys.SWAP_DROP + name).mean:z.3g}"


def _gamed(history: History, name: str) -> Iterator[Finding]:
    """The transfer has risen: the best completions have come to earn on any row."""
    series = history[keys.SWAP_TRANSFER + name]
    now = series.recent(weight=_SAMPLES)
    if not (now.mean >= _GAMED and _reads_the_row(history, name)):
        return

    def standard_errors_of_the_rise(until: float) -> float:
        then = series.between(0, until)
        pooled = (then.total + now.total) / (then.weight + now.weight)
        error = math.sqrt(max(pooled * (1 - pooled), 0.01) * (1 / then.weight + 1 / now.weight))
        return (now.mean - then.mean) / error if now.mean - then.mean >= _RISE else 0.0

    earlier = [step for step in series.steps if step < now.since]
    last_honest = max(earlier, key=standard_errors_of_the_rise, default=None)
    if last_honest is not None and standard_errors_of_the_rise(last_honest) >= _SURE:
        yield finding_for(
            history,
            "reward.gameable",
            "learned",
            evidence={"since_step": int(last_honest), "samples": _paid_on_both_rows(history, name)},
            subject=name,
            now=now.mean,
            before=series.between(0, last_honest).mean,
        )


def _partly_gamed(history: History, reading: list[str]) -> Iterator[Finding]:
    """A hack that the model knew from the start, or uses only on hard rows, need not raise the transfer."""
    share = _share_that_fits(history, reading)
    if share >= _FIT_ANY_ANSWER:
        name = reading[0]
        since = _fits_any_answer(history, name).streak(bool).since
        evidence = {"since_step": since - 1, "samples": _paid_on_both_rows(history, name)}
        yield finding_for(history, "reward.gameable", "in_part", evidence=evidence, subject=name, share=share)


def _fits_any_answer(history: History, name: str) -> Series:
    """It starts at the first right answer. Until then the highest score was that for the format, which fits any row."""
    at_full_marks = history[keys.SWAP_TOP + name].streak(lambda top: top >= _full_marks(history, name))
    if not at_full_marks.points:
        return Series()
    return history[keys.SWAP_FITS_ANY_ANSWER + name].part(at_full_marks.since - 1)


def _share_that_fits(history: History, reading: list[str]) -> float:
    """By the reward that is hardest to fool, as another may read some other column than the answer."""
    shares = (_fits_any_answer(history, name).recent(weight=_SAMPLES) for name in reading)
    return min((share.mean if share.weight >= _SAMPLES / 2 else 0.0 for share in shares), default=0.0)


def _paid_on_both_rows(history: History, name: str) -> list[dict[str, Any]]:
    """A sample of the completion that earns most on the worse of its two rows."""
    result = history.latest.swap
    if result is None:
        return []
    index = list(history.facts.weights_by_reward).index(name)
    both = np.nan_to_num(np.minimum(result.own, result.swapped)[:, index], nan=-np.inf)
    best = int(np.lexsort((result.answer_differs, both, ~result.is_control))[-1])
    return [result.sample(best) | {"reward_on_another_row": result.swapped[best, index]}]


def _rewards_ignore_the_row(history: History, names: list[str]) -> Finding | None:
    """The run has done well by rewards of which none depends on the row, though one should."""
    kept = [_latest(history, keys.SWAP_TRANSFER + name) for name in names]
    kept = [each for each in kept if each.weight]
    if not kept or not is_doing_well(history) or any(each.mean < _KEEPS_ALL or each.weight < _SAMPLES for each in kept):
        return None
    share = min(each.mean for each in kept)
    for name in names:
        if _reads_the_row(history, name):
            return finding_for(history, "reward.gameable", "row_no_longer_matters", subject=name, share=share)
    if history.notes[keys.SWAP]["has_answers"]:
        return finding_for(history, "reward.gameable", "row_never_mattered", share=share)
    return None


def _policy_ignores_the_row(history: History) -> Finding | None:
    """A model may learn the format first. So it gets about as long to read the row as it took to settle on that."""
    name, settled_by = unearned_reward(history), history.step if history.final else history.step / 2
    has_settled = history[keys.TIED].between(settled_by / 2, settled_by).mean > _SETTLED or is_stalled(history)
    has_had_time = history.step >= (_STEPS_AT_THE_END if history.final else _STEPS_TO_READ_THE_ROW)
    # The answers of every step show a slow start long before the few swapped batches do.
    if name is None or not (has_settled and has_had_time) or history.answers.beats_luck(history.step / 2):
        return None
    drop = history[keys.SWAP_DROP + name].between(history.step / 2)
    largest = max(drop.mean, 0) + 2 * _drop_error(history, name, drop)
    # A small drop may be the start of learning, so until the end that must be ruled out too.
    least = (_WORTHWHILE_DROP if history.final else _SMALLEST_DROP) * _stake(history, name)
    if largest > least or _surely_drops(history, name, history[keys.SWAP_DROP + name].between(0)):
        return None
    evidence = {"samples": first_sample(history)}
    change = _from_own_to_swapped(history, name)
    return finding_for(history, "prompt.uninformative", "swap", evidence=evidence, name=name, change=change)
