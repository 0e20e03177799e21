"""Which way a run is going, by its scores: the training reward, each evaluation reward and the shadow score.

Every size here is a share of the std of single rollouts, or of what the run has gained. So none depends on units.
"""

import math
from dataclasses import replace

import numpy as np

from ..monitor import keys
from ..monitor.history import History, once_a_step
from ..monitor.records import Evidence
from ..stats import Fall, Series, Trend, find_fall
from .measurements import is_solved

LASTING_STEPS = 7  # A change that ends sooner is a dip, which runs often have and get over.
RUNAWAY_KL = 10  # times `kl_target`
WHOLE_RUN = 10**6  # points
_SMALLEST_RISE, _SMALLEST_COLLAPSE = 0.1, 0.45  # of the rollouts' std
_WIPE_OUT = 2  # times that std, which no choice of prompts does to a mean of several
_LARGE_FALL, _LARGE_AT_THE_END = 1.9, 1.6  # times the smallest collapse. One last look gives chance only one try.
_STEADY_FALL = 5  # times the std of the change from one step to the next
_SHARE_OF_THE_GAIN = 0.25  # that a collapse must lose
_SLOW_RISE, _WORTHWHILE_RISE = 0.25, 0.4  # of the rollouts' std, over the whole run
_STEPS_TO_STALL, _LONGEST_WAIT = 100, 300
_GROUPS_TO_COMPARE, _GROUPS_TO_RECOVER = 16, 48
_USUAL_POINTS = 12  # before a fall
_ROUNDING = 1e-6


def scores_of(history: History) -> list[str]:
    """The keys of the scores that this run has, the most trusted first."""
    names = [keys.SHADOW, *(keys.EVALUATION + rest for rest in history.names(keys.EVALUATION)), keys.TRAINING]
    return [name for name in names if history[name].count]


def spread_of(history: History, name: str, points: int = 48) -> float:
    """The usual std of single rollouts. Where that is not logged, or most groups tie, a guess from the means."""
    spreads = history[keys.SPREAD + name]
    usual = spreads.median(points)
    if usual > 0:
        return usual
    if name != keys.TRAINING and history[keys.TRAINING].count and not spreads.count:
        return spread_of(history, keys.TRAINING)
    # Where most groups tie, a step has about one. Else it has a few, and their mean varies less than they do.
    times = 1 if spreads.count else 2
    return times * float(np.std(history[name].tail(points))) if history[name].count else 0.0


def trend_of(history: History, name: str) -> Trend:
    return history.trend(name, _known_noise(history, name))


def from_to(change: Fall | Trend) -> str:
    """Such as "from 0.12 to 0.48", with enough decimals to show the change whatever the scale."""
    size = abs(change.after - change.before)
    decimals = min(max(2, 1 - math.floor(math.log10(size or 1))), 12) if size < 100 else 0
    return f"from {change.before:z.{decimals}f} to {change.after:z.{decimals}f}"


def follow_falls(history: History) -> None:
    """Bring `history.dips` and `history.falls` up to date."""
    for name in scores_of(history):
        series = history[name]
        if series.end < history.latest.step and name != keys.TRAINING and not history.final:
            continue
        history.dips.pop(name, None)
        least = _least_collapse(history, name)
        if name in history.falls:
            _follow_recovery(history, name, least)
            continue
        dip = find_fall(series, least / 2, _known_noise(history, name))
        if dip is None:
            continue
        history.dips[name] = dip if dip.size > least else replace(dip, evidence=-math.inf)
        if dip.size > least and _is_a_collapse(history, name, dip, least):
            history.falls[name] = dip


def is_falling(history: History, name: str = keys.TRAINING) -> bool:
    """Whether a fall is too likely to call the run well, though it may be only a dip."""
    return name in history.falls or (name in history.dips and history.dips[name].is_likely)


def has_fallen(history: History) -> bool:
    return keys.TRAINING in history.falls


@once_a_step
def rises(history: History) -> dict[str, Trend]:
    """The scores that have surely risen."""
    trends = {name: trend_of(history, name) for name in scores_of(history)}
    return {
        name: trend
        for name, trend in trends.items()
        if trend.is_rising and trend.change > _SMALLEST_RISE * spread_of(history, name)
    }


def is_doing_well(history: History) -> bool:
    """Whether it has learned, or had nothing left to learn. Much that would else be a fault is then harmless."""
    if is_falling(history):
        return False
    return bool(rises(history)) or is_solved(history) or (is_zero_sum(history) and has_gained(history))


def has_gained(history: History) -> bool:
    """Whether the gradients show a gain that would count as a rise in the curve."""
    meter = history.meter
    return bool(meter and meter.test.is_above and meter.gain > _SMALLEST_RISE * spread_of(history, keys.TRAINING))


def is_zero_sum(history: History) -> bool:
    """Whether rollouts differ and yet the mean never moves, as with a win rate or a rank within the group."""
    series = history[keys.TRAINING]
    return series.count >= 8 and series.highest - series.lowest < 1e-3 * history[keys.SPREAD + keys.TRAINING].highest


def is_flat(history: History) -> bool:
    """Whether no score has moved, though there was something to learn and time to learn it."""
    series = history[keys.TRAINING]
    planned = history.facts.planned_steps or 2 * _LONGEST_WAIT
    # A long run is expected to start slowly.
    wait = _STEPS_TO_STALL // 2 if history.final else max(_STEPS_TO_STALL, min(planned // 2, _LONGEST_WAIT))
    if series.end - series.start < wait or series.count < 8 or history.falls or rises(history):
        return False
    was_down = history.notes.get(keys.RECOVERED_AT, 0) > history.step / 2
    is_done = history.has(Evidence.ROLLOUTS) and is_solved(history)
    is_moving = may_be_rising(history) or is_falling(history)
    return not (is_warming_up(history) or was_down or is_moving or is_done or is_zero_sum(history))


def is_warming_up(history: History) -> bool:
    rates = history[keys.LEARNING_RATE].tail(2)
    return not history.final and len(rates) == 2 and rates[1] > rates[0]


def may_be_rising(history: History) -> str | None:
    """The most trusted score that seems to rise. A few evaluations seldom prove that, and yet speak against a stall."""
    for name in scores_of(history):
        trend = trend_of(history, name)
        errors = 2 if name == keys.TRAINING else 1
        if trend.gain > max(errors * trend.error, _SMALLEST_RISE * spread_of(history, name)):
            return name
    return None


@once_a_step
def is_stalled(history: History) -> bool:
    """Whether it is flat, and a worthwhile rise is ruled out."""
    if not is_flat(history) or is_solved(history):
        return False
    # A policy that is changing may be learning under the noise, and gets more time.
    share = _SLOW_RISE if history.trend(keys.ENTROPY).is_falling or not history.final else _WORTHWHILE_RISE
    return trend_of(history, keys.TRAINING).rules_out(share * spread_of(history, keys.TRAINING))


def _known_noise(history: History, name: str) -> float:
    """A held-out score is a mean over the same prompts each time, so its sampling error is all of its noise."""
    return 0.0 if name == keys.TRAINING else spread_of(history, name) / math.sqrt(history[name].recent().weight)


def _least_collapse(history: History, name: str) -> float:
    """The smallest fall of this score that would count as a collapse."""
    # Before and since, as a rare reward that is lost takes its spread with it.
    spread = (spread_of(history, name) + spread_of(history, name, LASTING_STEPS)) / 2
    trend = trend_of(history, name)
    gain = trend.change if trend.is_rising else 0.0
    return max(_SMALLEST_COLLAPSE * spread, _SHARE_OF_THE_GAIN * gain, _ROUNDING * abs(history[name].latest))


def _is_a_collapse(history: History, name: str, dip: Fall, least: float) -> bool:
    # At the end of a run there is no next step to wait for.
    is_large = dip.size > least * (_LARGE_AT_THE_END if history.final else _LARGE_FALL)
    has_lasted = name != keys.TRAINING or dip.steps >= LASTING_STEPS or (history.final and is_large)
    has_enough_points = dip.points >= 2 or (history.final and dip.steps >= LASTING_STEPS)
    if not (has_lasted and has_enough_points):
        return False
    if dip.is_sure or not dip.is_possible:
        return dip.is_sure
    return _is_beyond_the_prompts(history, name, dip, is_large) or _policy_has_changed(history, dip)


def _is_beyond_the_prompts(history: History, name: str, dip: Fall, is_large: bool) -> bool:
    """Hard prompts do not wipe a reward out, make most groups fail alike, or make a smooth curve slide far."""
    before = history[name].part(until=dip.since - 1).tail(_USUAL_POINTS)
    if len(before) < _USUAL_POINTS / 2:
        return False
    spread, noise = _usual_before(history[keys.SPREAD + name], dip), float(np.std(before))
    if spread > noise and dip.size > _WIPE_OUT * math.hypot(spread, noise):
        return True
    tied = history[keys.TIED].recent(LASTING_STEPS, _GROUPS_TO_RECOVER)
    has_enough_ties = name == keys.TRAINING and tied.weight >= _GROUPS_TO_RECOVER and tied.since >= dip.since
    took_the_signal = has_enough_ties and tied.mean > max(0.5, 1.5 * _usual_before(history[keys.TIED], dip))
    return is_large and (took_the_signal or dip.size > _STEADY_FALL * float(np.std(np.diff(history[name].values))))


def _policy_has_changed(history: History, dip: Fall) -> bool:
    """A few hard prompts can lower the reward. They do not send the KL up, or change how the policy writes in many."""
    points = max(dip.points, 3)
    kl = history[keys.KL]
    if kl.median(points) > max(RUNAWAY_KL * history.facts.settings.kl_target, 2 * _usual_before(kl, dip)):
        return True
    # An easy prompt has a low entropy too, and a run may begin with a few. Over a long time, learning lowers it.
    groups_before = history[keys.TRAINING].between(0, dip.since - 1).weight
    groups_since = history[keys.TRAINING].between(dip.since - 1).weight
    if groups_since < _GROUPS_TO_COMPARE or groups_before < _GROUPS_TO_COMPARE / 2 or points > 2 * _USUAL_POINTS:
        return False
    for series in (history[keys.ENTROPY], history[keys.LENGTH]):
        now, usual = series.median(points), _usual_before(series, dip)
        if now > 2 * usual or now < usual / 2:
            return True
    return False


def _usual_before(series: Series, dip: Fall) -> float:
    return series.part(until=dip.since - 1).median(_USUAL_POINTS)


def _follow_recovery(history: History, name: str, least: float) -> None:
    series, fall = history[name], history.falls[name]
    line = fall.before - min(least, fall.size) / 2
    steps = LASTING_STEPS if name == keys.TRAINING else 0
    lately = series.recent(steps, _GROUPS_TO_RECOVER)
    above = series.streak(lambda value: value > line)
    stays_above = above.points >= 2 and above.steps >= steps
    is_above_on_average = lately.points >= 2 and lately.mean > line and lately.since > fall.since
    if stays_above or is_above_on_average:
        del history.falls[name]
        history.notes[keys.RECOVERED_AT] = history.step
    elif lately.mean < fall.after:
        history.falls[name] = replace(fall, after=lately.mean)
