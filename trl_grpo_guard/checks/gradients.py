"""What the gradients say of a run: how much reward it gains, and whether its learning rate suits it.

Each fresh batch says how much the updates before it lowered its loss. This turns that into reward, and into how far an
update moves the policy. `monitor/steering.py` goes by the same numbers.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..monitor import keys
from ..monitor.history import History, Meter
from ..monitor.records import Agreement, Evidence, StepRecord
from ..monitor.rollouts import moments
from ..monitor.text import as_typed
from .base import Outcome, Passed, check, finding_for
from .curves import has_gained, is_doing_well, is_zero_sum, spread_of, trend_of

OFF, FAR_OFF = 2, 6  # times the good rate, either way
_SUMMED_LOSSES = ("luspo", "rloo")  # These add a completion's tokens up, and the others take a mean.
_LITTLE = 0.25  # of the rollouts' std, over the whole run
_SHORTEST_PLAN = 100  # A trial of a few steps is judged by what so many would gain.
_FEWEST_BATCHES = 5
_FOLLOWS, _GROUPS = 0.5, 24  # A sound loss orders a group's rollouts at least so well, from −1 to 1.
_WEAK_KL = 0.2  # of an advantage


class _Batch(NamedTuple):
    """What turns a drop in the loss into a gain in reward."""

    rollouts: float  # in the update
    trained_share: float  # of the rows that were drawn or passed over
    reward_per_advantage: float
    advantage_size: float  # the root mean square


def measure_direction(history: History, record: StepRecord) -> None:
    """The KL term pulls on a token by about β √(2 KL), and rightly works against the rewards."""
    facts, logged, direction = record.run, record.logged, record.direction
    if direction is None:
        return
    pull = record.metrics.get("kl/beta", 0.0) * math.sqrt(2 * abs(logged.kl or 0.0))
    if facts.settings.kl_mode == "reward":
        pull *= history[keys.LENGTH].latest
        advantage = spread_of(history, keys.TRAINING)
    elif pull and (record.rollouts is None or facts.objective.top_entropy_quantile < 1):
        return  # Where a reused batch is clipped, or a mask drops a row's advantage, that pull is all that is left.
    else:
        advantage = _usual_advantage(record)
    key = keys.DIRECTION if pull <= _WEAK_KL * advantage else keys.DIRECTION_UNDER_KL
    history.add(key, direction.agreement, direction.groups)


def _usual_advantage(record: StepRecord) -> float:
    """Each is weighted by its size, as pairs of rollouts are. Unless each group is scaled, it can be far below 1."""
    advantages = None if record.rollouts is None else record.rollouts.advantages
    sizes = np.abs(np.nan_to_num(1.0 if advantages is None else advantages))
    return float((sizes**2).sum() / sizes.sum()) if sizes.any() else 1.0


@check("direction", "updates", Evidence.MODEL)
def wrong_direction(history: History) -> Iterator[Outcome]:
    latest, under_kl = (history[key].recent(weight=_GROUPS) for key in (keys.DIRECTION, keys.DIRECTION_UNDER_KL))
    is_reversed = latest.mean < -_FOLLOWS and latest.weight >= _GROUPS / 6
    if is_reversed or (latest.mean < _FOLLOWS / 2 and latest.weight >= (_GROUPS / 3 if history.final else _GROUPS)):
        since = history[keys.DIRECTION].streak(lambda agreement: agreement < 0.99).since
        values = {"evidence": {"since_step": since}, "groups": latest.weight, "share": (1 + latest.mean) / 2}
        yield finding_for(history, "update.wrong_direction", None if is_reversed else "unrelated", **values)
    elif under_kl.mean < _FOLLOWS and under_kl.weight >= _GROUPS and under_kl.since >= latest.since:
        beta = history.latest.metrics.get("kl/beta", 0.0)
        yield finding_for(history, "kl.holds_back", share=(1 + under_kl.mean) / 2, beta=beta, lower=beta / 10)
    elif latest.mean > _FOLLOWS:
        yield Passed()


def measure_gradients(history: History, record: StepRecord) -> dict[str, float]:
    if record.has_help:
        history.meter = replace(history.meter or Meter(), gain=math.nan)
    if not record.agreements or history.facts.no_gradients:
        return {}
    meter = history.meter = history.meter or Meter()
    meter.peak, meter.momentum = record.agreements[-1].peak, record.agreements[-1].momentum
    if not history.facts.settings.adaptive_learning_rate:  # A schedule need not declare its peak.
        meter.peak = max(meter.peak, history[keys.LEARNING_RATE].part(history.resumed_at).highest)
    batch = _batch_of(record)
    # A drop in the loss is a gain only as far as the loss follows the rewards.
    direction = history[keys.DIRECTION].recent(weight=_GROUPS).mean
    sign = 1
    if direction < _FOLLOWS / 2:
        sign = -1 if direction < -_FOLLOWS else 0
    for agreement in (replace(each, drop=sign * each.drop) for each in record.agreements):
        if not math.isfinite(agreement.drop):
            continue
        meter.travelled += 0.0 if agreement.is_late else (agreement.distance / agreement.rates) ** 2
        if batch is None or not agreement.drop:  # Ties are part of a run, and gain nothing.
            meter.slopes.add(0.0)
        else:
            _add_agreement(meter, history, agreement, batch)
    gain = {} if math.isnan(meter.gain) else {"learning/gain": meter.gain}
    return {"learning/evidence": meter.test.evidence} | gain


def _add_agreement(meter: Meter, history: History, agreement: Agreement, batch: _Batch) -> None:
    objective, logged = history.facts.objective, history.latest.logged
    length = logged.length or 1.0
    loss_scale = _loss_scale(history, length)
    # A trainer logs the norm of one step beside the means of many.
    norm = history[keys.GRAD_NORM].latest if logged.steps == 1 else history[keys.GRAD_NORM].median(8)
    clipped_by = norm / objective.max_grad_norm if norm > objective.max_grad_norm > 0 else 1.0
    advantage_gain = agreement.drop * clipped_by * loss_scale  # the mean of advantage times the change in log-prob

    beta = history.latest.metrics.get("kl/beta", objective.beta)
    kl = max(history[keys.KL].median(1), 0.0)
    if not (beta and math.isfinite(kl)):
        beta = kl = 0.0
    if meter.first_kl is None:
        meter.first_kl = meter.kl = kl
    paid_for_kl = beta * length * (kl - meter.kl)
    meter.kl = kl
    # A rollout is part of its own baseline, which shrinks its advantage.
    group_size = history.facts.group_size or 2
    to_reward = batch.reward_per_advantage * batch.trained_share * group_size / (group_size - 1)
    gain = 0.0 if agreement.is_late else (advantage_gain + paid_for_kl) * to_reward  # The tie before has counted.
    meter.gain += gain
    meter.slopes.add(gain / agreement.rates)
    per_distance = advantage_gain * math.sqrt(batch.rollouts) / batch.advantage_size / agreement.distance
    meter.movements.add(per_distance * (math.sqrt(meter.travelled) or agreement.distance / agreement.rates))

    # The other terms of the loss add to the drop too. Cauchy-Schwarz bounds that by the movement, as it does the noise.
    # A KL term can only take away, but for what the KL was at the start.
    per_token = math.sqrt(batch.rollouts / length) / batch.advantage_size
    by_entropy = abs(objective.entropy_coef) * loss_scale * per_token
    could_add = by_entropy + beta * math.sqrt(2 * meter.first_kl) * length * per_token
    meter.doubt = by_entropy + beta * math.sqrt(2 * kl) * length * per_token
    meter.test.add(agreement.drop / agreement.distance, could_add, meter.doubt)
    if history[keys.ENTROPY].count:
        # A policy that is falling apart gains entropy, and that is no reason to go faster.
        entropy = history[keys.ENTROPY].median(5) * history[keys.LENGTH].median(5)
        meter.entropy = min(meter.entropy or entropy, entropy)
    meter.judged_at, meter.travelled = history.step, 0.0


def _loss_scale(history: History, length: float) -> float:
    """What the loss is divided by, against a plain sum over each completion's tokens."""
    objective = history.facts.objective
    if objective.loss_type in _SUMMED_LOSSES:
        return 1.0
    if objective.loss_type == "dr_grpo":
        return history.facts.max_completion_length or length
    if objective.loss_type == "cispo":  # It caps each token's weight, and a cap under 1 scales the whole gradient.
        return length / (min(objective.epsilon_high or objective.epsilon, 1.0) or 1.0)
    return length


def _batch_of(record: StepRecord) -> _Batch | None:
    """Returns `None` where every group ties."""
    facts, logged, rollouts = record.run, record.logged, record.rollouts
    size = facts.batch_size or 1
    if rollouts is None or rollouts.advantages is None:
        varied = 1 - (logged.tied or 0.0)
        if not logged.reward_std or varied <= 0:
            return None
        per_advantage = 1.0 if facts.objective.scale_rewards == "none" else logged.reward_std
        return _Batch(size, 1.0, per_advantage, logged.reward_std / per_advantage * math.sqrt(varied))
    trained = rollouts.routes == "train" if facts.settings.group_routing else np.ones(len(rollouts.routes), bool)
    rewards = np.nan_to_num(rollouts.total - moments(rollouts.total)[1][:, None])[trained]
    advantages = np.nan_to_num(rollouts.advantages)[trained]
    product = float((rewards * advantages).sum())
    if not product > 0:
        return None
    per_advantage = float((rewards**2).sum()) / product
    advantage_size = math.sqrt(float((advantages**2).mean()))
    share = float(trained.sum() / (len(trained) + sum(record.passed_over.values())))
    return _Batch(min(size, rewards.size), share, per_advantage, advantage_size)


class Forecast(NamedTuple):
    """Of the gain in reward, to first order: the pace holds only while the policy is much as it is now."""

    in_100_steps: float
    steps: int
    low: float
    expected: float
    high: float


def forecast(history: History, meter: Meter, fewest_steps: int = _SHORTEST_PLAN) -> Forecast:
    planned = history.facts.planned_steps
    steps = max(history.step, fewest_steps, 0 if history.final else planned or 0)
    rates = history[keys.LEARNING_RATE].tail(2)
    # A decay goes on to 0 at the planned end. Any other schedule is taken to stay at its peak.
    is_decaying = steps == planned and len(rates) == 2 and rates[1] < rates[0]
    mean_rate = rates[1] / 2 if is_decaying else meter.peak
    rates_ahead = mean_rate * (steps - history.step)
    low, high = (meter.gain + slope * rates_ahead for slope in meter.slopes.interval)
    return Forecast(100 * meter.peak * meter.slopes.mean, steps, low, (low + high) / 2, high)


def least_worthwhile_gain(history: History) -> float:
    return _LITTLE * spread_of(history, keys.TRAINING)


def gradients_prove_learning(history: History) -> bool:
    """Whether it learns enough to matter. The curve may be too noisy to show that, but must not speak against it."""
    meter = history.meter
    if meter is None or not (meter.test.is_above and meter.gain > 0):
        return False
    if not is_zero_sum(history) and trend_of(history, keys.TRAINING).interval[1] < meter.gain / 2:
        return False
    if history.final:
        return has_gained(history)
    return forecast(history, meter).expected > least_worthwhile_gain(history)


def overshoots(history: History, meter: Meter) -> bool:
    """A run that has learned all that it can jitters about its best, and that does not count."""
    if not meter.times_too_low < 1 / OFF or history.facts.settings.adaptive_learning_rate or is_doing_well(history):
        return False
    if meter.test.is_below:
        return True
    # Far too long a step lands where the gradient says nothing of it, and soon leaves no group with a signal.
    rewards = history[keys.TRAINING]
    lost = rewards.between(0, rewards.start + 2).mean - rewards.recent(_FEWEST_BATCHES).mean
    no_agreement = meter.test.count >= _FEWEST_BATCHES and meter.test.evidence < 1
    return meter.times_too_low < 1 / FAR_OFF and no_agreement and lost > least_worthwhile_gain(history)


def agreement_in_words(meter: Meter) -> str:
    return f"{meter.test.positive:,} of {meter.test.count:,} fresh batches agree with the update before them"


def rate_advice(meter: Meter) -> dict[str, Any]:
    """The values of the catalogue's phrase `try_the_good_rate`, and the agreement behind it."""
    rates = {"good_rate": as_typed(meter.good_rate), "rate": as_typed(meter.peak, digits=2)}
    return rates | {"agreement": agreement_in_words(meter)}


def rate_evidence(meter: Meter) -> dict[str, Any]:
    return {"evidence": meter.test.evidence, "learning_rate": float(as_typed(meter.good_rate))}
