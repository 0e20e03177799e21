"""The link "updates": does each one change the weights, and does the policy move at a safe pace?"""

import math
from collections.abc import Iterator

from ..monitor import keys
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord, Update
from ..monitor.rollouts import finite_mean, successes
from ..objective.metrics import kl_target, level_without_effect
from . import gradients
from .answers import constant_of
from .base import Fatal, NotChecked, Outcome, Passed, check, finding_for, first_sample
from .curves import (
    LASTING_STEPS,
    RUNAWAY_KL,
    has_fallen,
    is_doing_well,
    is_falling,
    is_flat,
    is_stalled,
    rises,
    trend_of,
)
from .measurements import normalized_reward

_IN_A_ROW = 3
_OVERFLOW_STEPS = 20
_MOST_ROUNDED_AWAY, ALL_BUT_FROZEN = 1 / 3, 0.05  # shares of the weights that an update changes
_STEPS_TO_CLIMB = 30  # for adaptive_learning_rate
_MOVED_BETWEEN_STEPS = 2  # times as far as in the update before
_CLIPPING_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")

_LARGE_APPROX_KL = 0.1
_SUDDEN_STEPS = 10
_AGREEING = 2  # standard errors. A KL can climb before the gradients have had time for a proof.
_KL_FOR_NOTHING, _HELD_POINTS = 10, 15  # times the KL at which the reward had its gain, and for so long
_SPIKE = 10  # times the rest, and times `kl_target`
_SPIKES_THAT_MATTER, _SPIKE_STEPS = 5, 100
_HUGE_SPIKE = 1e3  # as a mean over a step's tokens

COLLAPSED_ENTROPY = 0.3  # nats
# For each kind of choice: the series of its entropy, and how many times under its peak is a collapse.
_ENTROPIES = {"tool": (keys.TOOL_ENTROPY, 2), "token": (keys.ENTROPY, 10)}
_EXPLOSION_FACTOR, _EXPLOSION_NATS = 1.6, 0.7  # above its lowest
_LEVEL_POINTS = 5  # over which a level must hold


@check("overshoot", "updates", looks_back=True)
def overshoot(history: History) -> Iterator[Outcome]:
    meter = history.meter
    if meter is None:
        return
    if not gradients.overshoots(history, meter):
        yield Passed(gradients.agreement_in_words(meter) if meter.test.is_above else "")
        return
    evidence, advice = gradients.rate_evidence(meter), gradients.rate_advice(meter)
    yield finding_for(history, "update.overshoot", evidence=evidence, times=1 / meter.times_too_low, **advice)


@check("reused_batch", "updates", Evidence.MODEL)
def reused_batch(history: History) -> Iterator[Outcome]:
    if history.facts.objective.reuses_batches:
        yield finding_for(history, "ratio.reused_batch")


def measure_entropy(history: History, record: StepRecord) -> None:
    rollouts, settings = record.rollouts, record.run.settings
    history.add(keys.TOOL_ENTROPY, record.metrics.get("entropy/tool"))
    if rollouts is None or not settings.success_is_defined:
        return
    fresh = successes(rollouts.score[rollouts.kinds == "fresh"], settings)
    rows = len(fresh) + sum(record.passed_over.values())
    if rows:
        solved = (finite_mean(fresh) or 0.0) * len(fresh) + record.passed_over.get("mastered", 0)
        history.add(keys.SOLVED_ROWS, solved / rows)


@check("entropy", "updates", looks_back=True)
def entropy_collapse(history: History) -> Iterator[Outcome]:
    """Low entropy is what a solved task looks like too, so this also asks that the run is stuck."""
    if constant_of(history):
        return
    is_back = True
    for choice, (key, times) in _ENTROPIES.items():
        series = history[key]
        now = series.recent(_LEVEL_POINTS, weight=_LEVEL_POINTS).mean
        if not (now < 2 * COLLAPSED_ENTROPY and series.count >= _LEVEL_POINTS):
            continue
        peak = series.smoothed(_LEVEL_POINTS).max()
        is_back &= now >= 0.8 * peak
        if now < min(COLLAPSED_ENTROPY, peak / times) and _is_stuck(history):
            evidence = {"over": f"{choice}s", "samples": first_sample(history)}
            yield finding_for(history, "entropy.collapse", evidence=evidence, choice=choice, peak=peak, now=now)
            return
    if is_back or (is_doing_well(history) and not _is_stuck(history)):
        yield Passed()


def _is_stuck(history: History) -> bool:
    if history[keys.SOLVED_ROWS].count:
        solved = history[keys.SOLVED_ROWS].recent(_LEVEL_POINTS).mean
        return solved < 0.5 and not history.trend(keys.SOLVED_ROWS).is_rising
    if history.has(Evidence.ROLLOUTS):  # With no mark to reach, a run that has risen may be done.
        return normalized_reward(history) < 0.5 and not is_doing_well(history)
    return is_falling(history) or (is_stalled(history) and history.trend(keys.ENTROPY).is_falling)


@check("entropy_explosion", "updates", looks_back=True)
def entropy_explosion(history: History) -> Iterator[Outcome]:
    series = history[keys.ENTROPY]
    if not series.latest > series.lowest + _EXPLOSION_NATS / 2:
        yield Passed()
        return
    low = min(float(series.smoothed(3).min()), series.values[0])
    limit = max(_EXPLOSION_FACTOR * low, low + _EXPLOSION_NATS)
    if series.recent(LASTING_STEPS).mean < (low + limit) / 2:
        yield Passed()
    high = series.streak(lambda value: value > limit)
    is_pushed = history.facts.objective.entropy_coef > 0 and is_falling(history)
    has_lasted = high.points and (high.steps >= LASTING_STEPS or is_pushed or has_fallen(history))
    if has_lasted and not is_doing_well(history):  # More variety at no cost in reward is no fault.
        yield finding_for(history, "entropy.explosion", evidence={"since_step": high.since}, before=low, now=high.mean)


def measure_updates(history: History, record: StepRecord) -> dict[str, float]:
    update, grad_norm = record.update, record.logged.grad_norm
    if not history.has(Evidence.MODEL):
        if grad_norm is not None:
            history.add(keys.NON_FINITE, float(not math.isfinite(grad_norm)), 1)
    # An empty batch is skipped too, and says nothing about the gradients.
    elif update is not None and not update.gradient_not_checked and (update.non_finite or not update.skipped):
        history.add(keys.NON_FINITE, float(update.non_finite or bool(update.overflowed)), 1)
    if grad_norm == 0:
        history.add(keys.ZERO_GRADIENT_LOG_CHANCE, math.log(_chance_of_no_advantages(history, record)), 1)
    if update is not None and update.moved_between > _MOVED_BETWEEN_STEPS:
        history.add(keys.MOVED_BETWEEN_STEPS, update.moved_between)
    if update is None or update.changed_share is None:
        return {}
    history.add(keys.CHANGED_SHARE, update.changed_share, 1)
    return {"update/changed_share": update.changed_share}


def _chance_of_no_advantages(history: History, record: StepRecord) -> float:
    """How likely a sound run is to have a gradient of 0 at this step."""
    logged, loss = record.logged, record.loss
    if history.has(Evidence.MODEL):
        return 0.1 if loss is not None and loss.has_advantages and not loss.clipped else 1.0
    tied = logged.tied
    if tied is None:
        tied = 0.5 if logged.reward_std else 1.0
    truncated = logged.truncated or 0  # A trainer may mask what is cut off.
    if tied >= 1 or truncated > 0.9 or record.run.objective.scales_by_batch:
        return 1.0
    if logged.steps > 1:  # It logs the norm of one step beside the means of many.
        return max(0.1, tied, truncated)
    return max(0.1, truncated)


@check("non_finite_update", "updates")
def non_finite_update(history: History) -> Iterator[Outcome]:
    update, series = history.latest.update, history[keys.NON_FINITE]
    in_a_row = min(series.streak(bool).points, history.step - history.resumed_at)
    if not history.has(Evidence.MODEL):
        yield from _overflows(history, in_a_row)
    elif update is None:
        yield NotChecked("no update was made")
    elif update.non_finite_weights and not update.non_finite:
        share = update.non_finite_weights
        finding = finding_for(history, "update.non_finite", "weights", evidence={"share": share}, percent=100 * share)
        yield Fatal(finding) if history.facts.settings.skip_non_finite else finding
    elif update.gradient_not_checked:
        yield NotChecked(update.gradient_not_checked)
    elif update.overflowed is not None:
        yield from _overflows(history, in_a_row)
    elif update.non_finite:
        yield _non_finite_gradient(history, update, in_a_row)
    elif not update.skipped:
        yield Passed()


def _overflows(history: History, in_a_row: int) -> Iterator[Outcome]:
    """Where the trainer deals with them itself. An fp16 scaler overflows now and then by design."""
    latest = history[keys.NON_FINITE].tail(_OVERFLOW_STEPS)
    lost = round(sum(latest))
    if in_a_row >= (1 if history.final else _IN_A_ROW) or lost >= 2 * _IN_A_ROW:
        severity = "error" if in_a_row >= 2 * _IN_A_ROW or lost > _OVERFLOW_STEPS / 2 else "warning"
        yield finding_for(history, "update.non_finite", "from_logs", severity=severity, lost=lost, seen=len(latest))
    elif latest[-1:] == [0]:
        yield Passed()


def _non_finite_gradient(history: History, update: Update, in_a_row: int) -> Outcome:
    gives_up = update.skipped and in_a_row >= history.facts.settings.max_skipped_updates
    finding = finding_for(
        history,
        "update.non_finite",
        "with_kl" if history.facts.objective.beta else None,
        "saved" if update.saved_batch else None,
        None if update.skipped else "applied",
        "too_often" if gives_up else None,
        evidence={"batch": update.saved_batch, "in_a_row": in_a_row},
    )
    return Fatal(finding) if gives_up else finding


@check("no_gradient", "updates")
def no_gradient(history: History) -> Iterator[Outcome]:
    norms, update = history[keys.GRAD_NORM], history.latest.update
    if update is not None and update.trainable == 0:
        yield finding_for(history, "update.no_gradient", "frozen")
    elif norms.latest == 0:
        since = norms.streak(lambda norm: norm == 0).since
        chance = math.exp(history[keys.ZERO_GRADIENT_LOG_CHANCE].between(since - 1).total)
        limit = 0.15 if history.final else 2e-3
        if norms.highest > 0:  # A run that has had a gradient gives chance many tries.
            limit = 2e-9
        if chance < limit:
            yield finding_for(history, "update.no_gradient")
    elif norms.count:
        yield Passed()


@check("update_effect", "updates")
def update_effect(history: History) -> Iterator[Outcome]:
    update, rates = history.latest.update, history[keys.LEARNING_RATE]
    steps_at_zero = rates.streak(lambda rate: rate == 0).points
    # A warm-up starts at 0, and a decay ends there.
    if steps_at_zero >= _IN_A_ROW or (history.final and steps_at_zero == rates.count > 1):
        yield finding_for(history, "update.no_effect", "zero_rate", steps=steps_at_zero)
    elif update is None:
        yield Passed()
    elif update.trainable and update.optimized == 0:
        yield finding_for(history, "update.no_effect", "other_parameters", trainable=update.trainable)
    elif update.changed_share is not None:
        yield from _rounded_away(history)
    elif rates.count and rates.tail(2)[0] == 0:  # The rate has just left 0.
        yield Passed()


def _rounded_away(history: History) -> Iterator[Outcome]:
    share = history[keys.CHANGED_SHARE].median(5)
    if share >= _MOST_ROUNDED_AWAY:
        yield Passed(f"an update changed {share:.0%} of the weights sampled")
    elif not history.facts.settings.adaptive_learning_rate or history.step > _STEPS_TO_CLIMB:
        yield finding_for(
            history,
            "update.no_effect",
            # The small weights still move, and may be enough. Whether they are is for `progress.slow` to say.
            "some_move" if share >= ALL_BUT_FROZEN else None,
            "adapter" if history.facts.has_adapter else None,
            "continuous_batching" if history.facts.sampler == "continuous batching" else None,
            evidence={"changed_share": share},
        )


@check("interference", "updates", Evidence.MODEL)
def interference(history: History) -> Iterator[Outcome]:
    """Between two steps the gradient should be cleared, and the weights should be left alone.

    Neither finding clears, as a callback that does this every hundred steps is quiet in between.
    """
    update = history.latest.update
    if update is None:
        return
    if update.had_old_gradient:
        yield finding_for(history, "update.interference", "gradient")
    if update.moved_between > _MOVED_BETWEEN_STEPS:
        # Once or twice may be meant.
        severity = "warning" if history[keys.MOVED_BETWEEN_STEPS].count >= _IN_A_ROW else "info"
        yield finding_for(history, "update.interference", "weights", severity=severity, times=update.moved_between)


@check("ratio_level", "updates", Evidence.MODEL)
def ratio_level(history: History) -> Iterator[Outcome]:
    """Says once when the level can have no effect, or when the clip range was made for another level."""
    objective = history.facts.objective
    words = level_without_effect(objective)
    if words:
        message, fix = words
        yield finding_for(history, "objective.no_effect", message=message, fix=fix)
    elif objective.reuses_batches and objective.loss_type in _CLIPPING_LOSSES:
        is_by_token = objective.importance_sampling_level == "token"
        if is_by_token and objective.epsilon < 0.01:
            yield finding_for(history, "objective.clip_range", "too_narrow")
        elif not is_by_token and objective.epsilon >= 0.1:
            yield finding_for(history, "objective.clip_range", "too_wide")


def measure_kl(history: History, record: StepRecord) -> None:
    settings, loss = record.run.settings, record.loss
    if loss is not None and loss.kl is not None:
        kl = loss.kl
        if settings.adaptive_beta:
            history.add(keys.BETA_IS_STUCK, float(kl.beta >= settings.beta_max and kl.value > 1.5 * kl_target(history)))
        if kl.excess > _SPIKE * max(kl.bulk, settings.kl_target) and kl.spikes <= max(3, 0.1 * loss.tokens):
            history.add(keys.KL_SPIKES, kl.bulk + kl.excess, 1)
    elif record.logged.kl is not None and len(history[keys.KL]) >= 3:
        # All that logs can show is a mean that stands far above both of its neighbours.
        before, middle, after = history[keys.KL].tail(3)
        if middle > _SPIKE * max(before, after, 5 * settings.kl_target):
            history.add(keys.KL_SPIKES, middle, 1)


@check("beta_bound", "updates", Evidence.MODEL, looks_back=True)
def beta_at_its_bound(history: History) -> Iterator[Outcome]:
    settings, loss = history.facts.settings, history.latest.loss
    if not settings.adaptive_beta or loss is None or loss.kl is None:
        return
    if loss.kl.beta < settings.beta_max:
        yield Passed()
    elif history[keys.BETA_IS_STUCK].streak(bool).points >= (1 if history.final else _IN_A_ROW):
        yield finding_for(history, "kl.beta_saturated", kl=loss.kl.value, target=kl_target(history))


@check("off_policy", "updates", Evidence.MODEL)
def off_policy(history: History) -> Iterator[Outcome]:
    loss = history.latest.loss
    if loss is None or not loss.approx_kl:  # a batch's first update
        return
    if loss.approx_kl > _LARGE_APPROX_KL:
        yield finding_for(history, "policy.off_policy", magnitude=loss.approx_kl, clipped=loss.clipped)
    elif history.latest.rollouts is None and loss.approx_kl < _LARGE_APPROX_KL / 10:
        yield Passed()


@check("kl_spike", "updates", looks_back=True)
def kl_spike(history: History) -> Iterator[Outcome]:
    """A lone spike does no harm, as the gradient is clipped. It matters when it keeps coming, or the reward falls."""
    if not history[keys.KL_SPIKES].count:
        return
    spikes = history[keys.KL_SPIKES].part(history.step - _SPIKE_STEPS)
    if not spikes.count:
        yield Passed()
        return
    is_recent = history.step - spikes.end < _SUDDEN_STEPS
    keep_coming = spikes.count >= _SPIKES_THAT_MATTER and (spikes.highest > _HUGE_SPIKE or not is_doing_well(history))
    does_harm = keep_coming or (is_recent and has_fallen(history))
    if not (does_harm or is_recent):
        return
    yield finding_for(
        history,
        "kl.spike",
        "harmful" if does_harm else None,
        None if history.facts.settings.kl_clamp is None else "capped",
        spikes=spikes,
        steps=min(history.step, _SPIKE_STEPS),
        usual=history[keys.KL].median(20),
    )


@check("kl_drift", "updates", looks_back=True)
def kl_drift(history: History) -> Iterator[Outcome]:
    """Learning costs KL. So where the user has set no target, only a sudden climb or one that buys nothing counts."""
    settings, series = history.facts.settings, history[keys.KL]
    has_model = history.has(Evidence.MODEL)
    points = 3 if has_model else 7  # A logged KL has its spikes in it.
    if series.count < points:
        return
    kl = series.median(points)
    limit = RUNAWAY_KL * settings.kl_target
    if kl < limit / 2:
        yield Passed()
        return
    is_suspect = settings.kl_target_is_meant or is_falling(history) or is_flat(history)
    buys_reward = history.meter is not None and history.meter.test.evidence > _AGREEING
    # Solutions have no KL term, and are meant to move the policy far.
    was_taught = history.latest.teaching is not None and history.latest.teaching.taught > 0
    if is_doing_well(history):
        arrived = max((rise.arrived for rise in rises(history).values()), default=history.step)
        earned = series.part(until=arrived + LASTING_STEPS).median(_HELD_POINTS)
        is_suspect |= series.median(_HELD_POINTS) > max(_KL_FOR_NOTHING * earned, limit)
    elif has_model and not (is_suspect or buys_reward or was_taught):
        is_sudden = series.streak(lambda value: value > 1.5 * settings.kl_target).steps <= _SUDDEN_STEPS
        is_suspect = is_sudden or not trend_of(history, keys.TRAINING).interval[0] > 0
    if kl > limit and is_suspect:
        yield finding_for(history, "kl.drift", "adaptive" if settings.adaptive_beta else None, magnitude=kl)
