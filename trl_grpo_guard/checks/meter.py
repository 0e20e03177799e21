"""Turns what fresh batches say of the updates, which is in units of the loss, into reward and into movement."""

import math
from typing import NamedTuple

import numpy as np

from ..monitor.history import History, Meter
from ..monitor.records import Agreement, StepRecord
from ..monitor.rollouts import moments

_NOT_BY_TOKEN = ("luspo", "rloo")  # These losses add a completion's tokens up, and the others take a mean.


class _Batch(NamedTuple):
    """What turns a drop in the loss into a gain in reward."""

    rollouts: float  # in the update
    trained_share: float  # of those that were generated
    reward_per_advantage: float
    advantage_size: float  # the root mean square


def measure(history: History, record: StepRecord) -> None:
    if not record.agreements or history.facts.no_gradients:
        return
    meter = history.meter = history.meter or Meter()
    meter.peak, batch = record.agreements[-1].peak, _batch_of(record)
    for agreement in record.agreements:
        if not math.isfinite(agreement.drop):
            continue
        if batch is None or not agreement.drop:  # Ties are part of a run, and gain nothing.
            meter.slopes.add(0.0)
        else:
            _add(meter, history, agreement, batch)
    record.metrics |= {"learning/evidence": meter.test.evidence, "learning/gain": meter.gain}


def _add(meter: Meter, history: History, agreement: Agreement, batch: _Batch) -> None:
    facts, objective, logged = history.facts, history.facts.objective, history.latest.logged
    length, size = logged.length or 1.0, facts.group_size or 2
    tokens = {"dr_grpo": facts.max_completion_length or length, **dict.fromkeys(_NOT_BY_TOKEN, 1.0)}
    per_loss = tokens.get(objective.loss_type, length)
    if objective.loss_type == "cispo":  # It caps each token's weight, and a cap under 1 scales the whole gradient.
        per_loss /= min(objective.epsilon_high or objective.epsilon, 1.0) or 1.0
    # A trainer logs the norm of one step beside the means of many.
    norm = history["grad_norm"].latest if logged.steps == 1 else history["grad_norm"].median(8)
    clipped_by = norm / objective.max_grad_norm if norm > objective.max_grad_norm > 0 else 1.0
    pull = agreement.drop * clipped_by * per_loss  # the mean of advantage times the change in log-prob

    beta, kl = history.latest.metrics.get("kl/beta", objective.beta), max(history["kl"].median(1), 0.0)
    if not (beta and math.isfinite(kl)):
        beta, kl = 0.0, 0.0
    if meter.first_kl is None:
        meter.first_kl = meter.kl = kl
    paid_for_kl, meter.kl = beta * length * (kl - meter.kl), kl
    # A rollout is part of its own baseline, which shrinks its advantage.
    to_reward = batch.reward_per_advantage * batch.trained_share * size / (size - 1)
    meter.gain += (pull + paid_for_kl) * to_reward
    meter.slopes.add((pull + paid_for_kl) * to_reward / agreement.rates)
    meter.movements.add(pull * math.sqrt(batch.rollouts) / batch.advantage_size / agreement.rates)

    # The other terms of the loss add to the drop too. Cauchy-Schwarz bounds that by the movement, as it does the noise.
    # A KL term can only take away, but for what the KL was at the start.
    per_token = math.sqrt(batch.rollouts / length) / batch.advantage_size
    by_entropy = abs(objective.entropy_coef) * per_loss * per_token
    above, meter.doubt = (by_entropy + beta * math.sqrt(2 * each) * length * per_token for each in (meter.first_kl, kl))
    meter.test.add(agreement.drop / agreement.distance, above, meter.doubt)
    if history["entropy"].count:  # A policy that is falling apart gains entropy, and that is no reason to go faster.
        entropy = history["entropy"].median(5) * history["length"].median(5)
        meter.entropy = min(meter.entropy or entropy, entropy)
    meter.judged_at = history.step


def _batch_of(record: StepRecord) -> _Batch | None:
    """`None` where every group ties."""
    facts, logged, rollouts = record.run, record.logged, record.rollouts
    size = facts.batch_size or 1
    if rollouts is None or rollouts.advantages is None:
        if not logged.reward_std or (live := 1 - (logged.tied or 0.0)) <= 0:
            return None
        per_advantage = 1.0 if facts.objective.scale_rewards == "none" else logged.reward_std
        return _Batch(size, 1.0, per_advantage, logged.reward_std / per_advantage * math.sqrt(live))
    trained = rollouts.routes == "train" if facts.settings.group_routing else np.ones(len(rollouts.routes), bool)
    rewards = np.nan_to_num(rollouts.total - moments(rollouts.total)[1][:, None])[trained]
    advantages = np.nan_to_num(rollouts.advantages)[trained]
    if not (together := float((rewards * advantages).sum())) > 0:
        return None
    per_advantage, squares = float((rewards**2).sum()) / together, float((advantages**2).mean())
    return _Batch(min(size, rewards.size), float(trained.mean()), per_advantage, math.sqrt(squares))
