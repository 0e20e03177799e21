"""The link "progress": is it learning? By the scores, which show a bad run whatever the cause, and by the gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..monitor import keys
from ..monitor.findings import Finding
from ..monitor.history import History, once_a_step
from ..monitor.records import Evidence
from ..stats import Fall, Series, Trend
from . import gradients
from .base import LastGoodStep, NotChecked, Outcome, Passed, check, finding_for
from .curves import (
    WHOLE_RUN,
    from_to,
    is_doing_well,
    is_falling,
    is_flat,
    is_stalled,
    is_warming_up,
    is_zero_sum,
    may_be_rising,
    rises,
    scores_of,
    spread_of,
    trend_of,
)
from .measurements import SOLVED, is_solved
from .swap import unearned_reward

_SCORE_NAMES = {keys.TRAINING: "the reward", keys.EVALUATION: "the evaluation reward", keys.SHADOW: "the shadow score"}
# What else may have moved with a fall. A jump does its harm in a step or two, and a shift lasts.
_JUMPS = {keys.LEARNING_RATE: "the learning rate", keys.GRAD_NORM: "the gradient norm", keys.KL: "the KL"}
_SHIFTS = {keys.ENTROPY: "entropy", keys.LENGTH: "the mean length", keys.TRUNCATED: "the share cut off"}
_STEPS_BEFORE_A_FALL = 6  # in which its cause may lie
_USUAL_POINTS = 20
_HARDLY_MOVED, _MOVED = 0.003, 0.03  # KL a token
_SHORTEST_PLATEAU = 30  # steps
_WORTH_GOING_ON = 0.2  # of the rise so far
_BATCHES_TO_GIVE_UP = 40
_SOME_AGREEMENT = 0.45  # of full agreement


@check("collapse", "progress", looks_back=True)
def collapse(history: History) -> Iterator[Outcome]:
    yield Passed()
    for name, fall in (history.dips | history.falls).items():
        yield LastGoodStep(_last_good_step(name, fall), fall_is_likely=name == keys.TRAINING and is_falling(history))
    if history.falls:  # That of a held-out score alone has other causes.
        yield _collapse_finding(history, keys.TRAINING if keys.TRAINING in history.falls else min(history.falls))


def _last_good_step(score: str, fall: Fall) -> int:
    """A step's training rewards are earned by the weights of the step before."""
    return fall.since - 2 if score == keys.TRAINING else fall.since - 1


def _collapse_finding(history: History, name: str) -> Finding:
    facts, rollouts, fall = history.facts, history.latest.rollouts, history.falls[name]
    has_model = history.has(Evidence.MODEL)
    other_changes = "; ".join(_other_changes(history, fall.since))
    last_good_step = _last_good_step(name, fall)
    checkpoint = facts.checkpoints.newest_until(last_good_step) if facts.checkpoints else None
    cases = ["with_other_changes"] if other_changes else []
    if checkpoint:
        cases.append("checkpoint")
    if name != keys.TRAINING:
        cases.append("held_out")
    elif not (other_changes or has_model):
        cases.append("reward_alone")
    elif last_good_step <= 0:
        cases.append("from_the_start")
    elif has_model:
        cases.append("rollback_is_on" if facts.settings.max_rollbacks else "rollback_is_off")
    worst = rollouts.samples_where(rollouts.total == np.fmin.reduce(rollouts.total, axis=None), 1) if rollouts else []
    return finding_for(
        history,
        "progress.collapse",
        *cases,
        evidence={
            "from": fall.before,
            "to": fall.after,
            "since_step": fall.since,
            "last_good_checkpoint": checkpoint,
            "samples": worst,
        },
        subject="" if name == keys.TRAINING else name.replace("_", " "),
        score=_in_words(name).capitalize(),
        change=from_to(fall),
        other_changes=other_changes,
        last_good_step=max(last_good_step, 0),
    )


def _other_changes(history: History, since: int) -> Iterator[str]:
    """A phrase for each other value that moved with a fall."""
    for key, name in (_JUMPS | _SHIFTS).items():
        series = history[key]
        if series.count < 2:
            continue
        split = max(since - _STEPS_BEFORE_A_FALL - 1, series.steps[0])
        before, after = series.part(until=split), series.part(split)
        usual, now = before.median(_USUAL_POINTS), after.median(3)
        if key in _JUMPS:
            has_jumped = after.highest > 3 * max(before.tail(_USUAL_POINTS)) > 0
            if has_jumped and not (key == keys.LEARNING_RATE and _is_a_warm_up(series, after)):
                times = after.highest / (usual or before.highest)
                yield f"{name} reached {after.highest:.2g}, {times:.3g} times its usual size"
        elif key == keys.TRUNCATED:
            if abs(now - usual) > 0.25:
                yield f"{name} went from {usual:.0%} to {now:.0%}"
        elif (now < usual / 1.5 or now > usual * 1.5) and abs(now - usual) > 0.05:
            yield f"{name} went from {usual:.3g} to {now:.3g}"


def _is_a_warm_up(rates: Series, latest: Series) -> bool:
    """Whether the rate has only ever risen, up to the highest of the `latest`."""
    until_the_peak = rates.part(until=latest.steps[np.argmax(latest.values)])
    return all(earlier < later for earlier, later in pairwise(until_the_peak.values))


@check("stall", "progress", looks_back=True)
def stall(history: History) -> Iterator[Outcome]:
    if gradients.gradients_prove_learning(history):
        yield Passed()
        return
    if not is_flat(history):
        if history.falls or rises(history) or is_solved(history) or history.final:
            yield Passed()
        return
    kl = history[keys.KL].median(10)
    is_sure = is_stalled(history) or (history.final and 0 < kl < _HARDLY_MOVED and not is_solved(history))
    if not (is_sure or history.final):
        return
    series = history[keys.TRAINING]
    advice, values = _advice_on_a_stall(history, kl)
    yield finding_for(
        history,
        "progress.stalled",
        advice,
        None if is_sure else "unsure",
        evidence={"largest_rise": trend_of(history, keys.TRAINING).largest_rise},
        steps=series.end - series.start,
        mean=series.between(series.start).mean,
        **values,
    )


def _advice_on_a_stall(history: History, kl: float) -> tuple[str | None, dict[str, Any]]:
    """The case of the fix, and its values. It speaks of the rate only where the policy's movement shows."""
    tied = history[keys.TIED].recent(20).mean
    if tied > 0.85 and not kl > _MOVED:
        return "ties", {"tied": tied}
    meter = history.meter
    if meter and meter.times_too_low > gradients.FAR_OFF:
        return "small_updates", gradients.rate_advice(meter)
    if meter and meter.test.count:
        return "large_updates", {}
    if 0 < kl < _HARDLY_MOVED:  # The KL grows with the square of the rate.
        return "small_kl", {"kl": kl, "times": float(f"{math.sqrt(_MOVED / kl):.1g}")}
    if kl > _MOVED:
        return "large_kl", {"kl": kl}
    return None, {}


@check("plateau", "progress", looks_back=True)
def plateau(history: History) -> Iterator[Outcome]:
    lately, rise = _latest_trend(history), rises(history).get(keys.TRAINING, Trend())
    if _is_level(history):
        evidence = {"since_step": rise.arrived, "largest_rise": lately.largest_rise}
        yield finding_for(history, "progress.plateau", evidence=evidence, change=from_to(rise))
    elif lately.is_rising and lately.gain > _WORTH_GOING_ON * rise.change / 2:
        yield Passed()


@once_a_step
def _latest_trend(history: History) -> Trend:
    """Of a reward that rose, since it arrived. A slow rise adds up, so its pace is carried over the whole run."""
    if keys.TRAINING not in rises(history) or is_falling(history) or history.step < 2 * _SHORTEST_PLATEAU:
        return Trend()
    since = min(history.step // 2, rises(history)[keys.TRAINING].arrived)
    trend = history.trend(keys.TRAINING, since=since)
    times = max(history.facts.planned_steps or 0, history.step) / (history.step - since)
    return replace(trend, gain=trend.gain * times, error=trend.error * times)


def _is_level(history: History) -> bool:
    """Whether every score that rose did so early, and the reward has surely gained little since."""
    risen = rises(history)
    have_arrived = keys.TRAINING in risen and all(rise.arrived <= 0.6 * history.step for rise in risen.values())
    return have_arrived and _latest_trend(history).rules_out(_WORTH_GOING_ON * risen[keys.TRAINING].change)


@check("progress", "progress")
def proof_of_learning(history: History) -> Iterator[Outcome]:
    """Gives the verdict its proof that the run learns, or the reason why there is none."""
    obstacle = _obstacle_to_a_proof(history)
    if obstacle:
        yield NotChecked(obstacle)
        return
    risen, meter, deciding = rises(history), history.meter, history.facts.deciding_reward
    if deciding and len(history.names(keys.REWARD)) > 1 and keys.SHADOW not in risen:  # The shadow score is of it too.
        trend = history.trend(keys.REWARD + deciding)
        if trend.is_rising:
            risen = {keys.REWARD + deciding: trend} | risen
        elif risen or gradients.gradients_prove_learning(history):
            yield NotChecked(f"the total reward has risen, but {deciding}, which decides success, has shown no rise")
            return
    if risen:
        name, rise = next(iter(risen.items()))
        gain = rise.change
        proof = f"{_in_words(name)} rose {from_to(rise)}, starting at step {rise.since}"
        if name == keys.TRAINING and _is_level(history):
            proof += f", and has been level since step {rise.arrived}"
    elif meter and gradients.gradients_prove_learning(history):
        name = keys.TRAINING
        gain = meter.gain
        proof = f"by the gradients it has gained about {gain:.2g} of reward, as {gradients.agreement_in_words(meter)}"
        trend = trend_of(history, keys.TRAINING)
        if trend.interval[0] > 0:
            proof = f"the reward went {from_to(trend)}, and {proof}"
    else:
        reason = _why_no_rise(history)
        if history.facts.no_gradients:
            reason += f"; the gradients were not checked, as {history.facts.no_gradients}"
        elif meter and meter.test.is_above and math.isfinite(meter.gain):
            reason += f"; the gradients show a gain of about {meter.gain:.2g}"
        yield NotChecked(reason)
        return
    gain_in_stds = gain / (spread_of(history, name, WHOLE_RUN) or gain)
    for other in sorted({*scores_of(history)} - risen.keys() - {keys.TRAINING}):
        if trend_of(history, other).rules_out(gain_in_stds * spread_of(history, other) / 2):
            yield NotChecked(f"{proof}, but {_in_words(other)} has not followed")
            return
    reason = history.answers.why_no_better_than_a_constant(history.span(keys.SCORE))
    if reason:
        yield NotChecked(f"{proof}, but {reason}")
    elif not history.final:
        yield Passed(proof)
    elif unearned_reward(history):
        yield NotChecked(f"{proof}, but completions earn as much against other rows")
    else:
        yield Passed(proof + _which_rewards_rose(history))


def _obstacle_to_a_proof(history: History) -> str:
    series = history[keys.TRAINING]
    if not scores_of(history):
        return "no reward was logged"
    if not history[keys.UPDATED].highest > 0:
        return "no update was made"
    if series.count and history.step - series.end > max(30, 3 * series.end / series.count):
        return f"no finite reward has been logged since step {series.end}"
    for name, dip in (history.dips | history.falls).items():
        if is_falling(history, name):
            return f"{_in_words(name)} went {from_to(dip)} at step {dip.since}, which may be a dip or a collapse"
    return ""


def _why_no_rise(history: History) -> str:
    steps = "1 step" if history.step == 1 else f"{history.step:,} steps"
    normalized = history[keys.NORMALIZED_REWARD]
    rising = may_be_rising(history)
    if rising and rising != keys.TRAINING:
        return f"{_in_words(rising)} went {from_to(trend_of(history, rising))}, in too few evaluations to be sure"
    if is_solved(history) and normalized.between(0, normalized.start + 5).mean > SOLVED:
        return "the reward has been near its top from the start, so there was little to learn"
    if is_solved(history) and not history.has(Evidence.ROLLOUTS):
        return "most groups tie at the best reward seen, and logs cannot tell whether that is solved or stuck"
    if is_zero_sum(history):
        return "the reward's mean never moves, as with a rank within the group, so it cannot show progress"
    if not history.final:
        return f"it is too early to tell after {steps}"
    trend = trend_of(history, keys.TRAINING)
    low, high = trend.interval
    if math.isinf(high):
        return f"the run is too short to show a rise, at {steps}"
    if low > 0:
        return f"the reward went {from_to(trend)} in {steps}, which a drift in the prompts could do too"
    return f"over {steps}, the reward changed by between {low:+.2g} and {high:+.2g}"


def _which_rewards_rose(history: History) -> str:
    """Such as " (format rose; accuracy did not)". All of a rise can be format, while what matters stands still."""
    weights = history.facts.weights_by_reward
    trends = {name: history.trend(keys.REWARD + name) for name in history.names(keys.REWARD) if weights.get(name, 1)}
    rewards = {
        "rose": [name for name, trend in trends.items() if trend.is_rising],
        "did not": [name for name, trend in trends.items() if not (trend.is_rising or trend.is_falling)],
        "fell": [name for name, trend in trends.items() if trend.is_falling],
    }
    if not rewards["rose"] or len(trends) < 2:
        return ""
    clauses = [f"{', '.join(names)} {verb}" for verb, names in rewards.items() if names]
    return f" ({'; '.join(clauses)})"


def _in_words(score: str) -> str:
    if score.startswith(keys.REWARD):
        return score.removeprefix(keys.REWARD)
    return _SCORE_NAMES.get(score) or f"the reward on {score.replace('_', ' ')}"


@check("slow", "progress", looks_back=True)
def slow(history: History) -> Iterator[Outcome]:
    """The curve is flat, and the gradients prove that it learns with far too low a rate."""
    meter = history.meter
    if meter is None or history.facts.settings.adaptive_learning_rate:
        return
    if is_warming_up(history) and history[keys.LEARNING_RATE].latest >= meter.peak:  # The peak is still to come.
        return
    if not (meter.test.is_above and meter.times_too_low > gradients.FAR_OFF) or is_doing_well(history):
        yield Passed()
        return
    ahead = gradients.forecast(history, meter)
    gains = {"gain_in_100_steps": ahead.in_100_steps, "forecast": [ahead.low, ahead.expected, ahead.high]}
    case = "gains_enough" if ahead.expected > gradients.least_worthwhile_gain(history) else None
    if math.isnan(meter.gain):
        case, gains = "with_help", {}
    planned = gradients.forecast(history, meter, fewest_steps=0)
    evidence, advice = gradients.rate_evidence(meter) | gains, gradients.rate_advice(meter)
    yield finding_for(history, "progress.slow", case, evidence=evidence, planned=planned, **advice)


@check("no_direction", "progress", looks_back=True)
def no_direction(history: History) -> Iterator[Outcome]:
    """The curve is flat, and fresh batches agree with the updates only as by chance."""
    meter = history.meter
    if meter is None:
        return
    if meter.test.is_above or is_doing_well(history) or gradients.overshoots(history, meter):
        yield Passed()
        return
    low, high = meter.test.scaled.interval
    if not (meter.test.count >= _BATCHES_TO_GIVE_UP and max(high + meter.doubt, -low) < _SOME_AGREEMENT):
        return
    # A well-tuned update ends where its direction is used up, so batches hardly agree there either.
    is_rate_low = meter.times_too_low > gradients.OFF
    gains_little = is_rate_low and gradients.forecast(history, meter).high < gradients.least_worthwhile_gain(history)
    is_sure = gains_little or is_stalled(history)
    if is_sure or (history.final and is_flat(history)):
        yield finding_for(
            history,
            "progress.no_direction",
            severity="warning" if is_sure else "info",
            evidence={"evidence": meter.test.evidence},
            agreement=gradients.agreement_in_words(meter),
        )
