"""Three flat runs that look alike, told apart by the gradients: too slow, going nowhere, and overshooting."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..monitor.findings import Finding
from ..monitor.history import History, Meter
from . import course
from .base import Outcome, Passed, check
from .course import TRAINING, is_doing_well, spread_of, trend_of

FAR_OFF, _OFF = 6, 2  # times the good rate, either way
_FEWEST_BATCHES = 5
_LITTLE = 0.25  # of the rollouts' std, over the whole run
_SHORTEST_PLAN = 100  # A trial of a few steps is judged by what so many would gain.
_BATCHES_TO_GIVE_UP, _SOME_AGREEMENT = 40, 0.45  # The second is a share of full agreement.


class Forecast(NamedTuple):
    """Of the gain in reward, to first order: the pace holds only while the policy is much as it is now."""

    in_100_steps: float
    steps: int
    low: float
    expected: float
    high: float

    def __str__(self) -> str:
        return (
            f"To first order, {self.steps:,} steps in all will gain {self.expected:.2g} "
            f"({self.low:.2g} to {self.high:.2g})."
        )


def forecast(history: History, meter: Meter) -> Forecast:
    before, now = (history["learning_rate"].tail(2) * 2 or [meter.peak] * 2)[-2:]
    # A warm-up goes on to the peak, and a decay to 0.
    rate = meter.peak if now >= before else now / 2
    steps = max(history.step if history.final else history.facts.planned_steps or 0, history.step, _SHORTEST_PLAN)
    ahead = (
        meter.peak * (steps - history.step) if steps != history.facts.planned_steps else rate * (steps - history.step)
    )
    low, high = (meter.gain + slope * ahead for slope in meter.slopes.interval)
    return Forecast(100 * meter.peak * meter.slopes.mean, steps, low, (low + high) / 2, high)


@check("progress", looks_back=True)
def slow(history: History) -> Iterator[Outcome]:
    meter = history.meter
    if meter is None or history.facts.settings.adaptive_learning_rate:
        return
    if not (meter.test.is_above and meter.too_low > FAR_OFF) or is_doing_well(history):
        yield Passed()
        return
    ahead = forecast(history, meter)
    matters = ahead.expected > _LITTLE * spread_of(history, TRAINING)
    yield Finding(
        "progress.slow",
        "info" if matters else "warning",
        history.step,
        f"The model is learning, but {'far more slowly than it could' if matters else 'too slowly to matter'}: about "
        f"{ahead.in_100_steps:.2g} of reward in 100 steps.",
        _evidence(meter, f"{_agreement(meter)}. {ahead}")
        | {"gain_in_100_steps": ahead.in_100_steps, "forecast": [ahead.low, ahead.expected, ahead.high]},
        try_the_good_rate(meter),
    )


@check("progress", looks_back=True)
def no_direction(history: History) -> Iterator[Outcome]:
    if (meter := history.meter) is None:
        return
    test = meter.test
    low, high = test.scaled.interval
    is_aimless = test.count >= _BATCHES_TO_GIVE_UP and max(high + meter.doubt, -low) < _SOME_AGREEMENT
    if test.is_above or is_doing_well(history) or _overshoots(history, meter):
        yield Passed()
    elif is_aimless:
        # A well-tuned update ends where its direction is used up, so batches hardly agree there either.
        gains_little = meter.too_low > _OFF and forecast(history, meter).high < _LITTLE * spread_of(history, TRAINING)
        is_sure = gains_little or course.is_stalled(history)
        if is_sure or (history.final and course.is_flat(history)):
            yield Finding(
                "progress.no_direction",
                "warning" if is_sure else "info",
                history.step,
                "Rewards differ, yet the batches agree on no direction in which to change the model.",
                {"summary": f"{_agreement(meter)}, as by chance.", "evidence": test.evidence},
                "the learning rate is not the cause. Read some groups: does the reward rank the better completion "
                "higher, and does the prompt hold what is needed to earn it? If so, use more prompts in a step.",
            )


@check("updates", looks_back=True)
def overshoot(history: History) -> Iterator[Outcome]:
    if (meter := history.meter) is None:
        return
    if not _overshoots(history, meter):
        yield Passed(_agreement(meter) if meter.test.is_above else "")
        return
    yield Finding(
        "update.overshoot",
        "warning",
        history.step,
        f"The updates overshoot: each moves the policy about {1 / meter.too_low:.0f} times as far as a well-tuned one.",
        _evidence(meter, f"only {_agreement(meter)}."),
        try_the_good_rate(meter),
    )


def is_proved(history: History) -> bool:
    """That it learns enough to matter. The curve may be too noisy to show that, but must not speak against it."""
    if (meter := history.meter) is None or not meter.test.is_above or not meter.gain > 0:
        return False
    if not course.is_zero_sum(history) and trend_of(history, TRAINING).interval[1] < meter.gain / 2:
        return False
    if history.final:
        return course.has_gained(history)
    return forecast(history, meter).expected > _LITTLE * spread_of(history, TRAINING)


def proof(meter: Meter) -> str:
    return f"by the gradients it has gained about {meter.gain:.2g} of reward, as {_agreement(meter)}"


def why_no_proof(history: History) -> str:
    """To follow what the curve says."""
    if history.facts.no_gradients:
        return f"; the gradients were not checked, as {history.facts.no_gradients}"
    if (meter := history.meter) is None or not meter.test.is_above:
        return ""
    return f"; the gradients show a gain of about {meter.gain:.2g}"


def try_the_good_rate(meter: Meter) -> str:
    now = as_typed(meter.peak, digits=2)
    return f"try learning_rate={as_typed(meter.good_rate)} (now {now}), or set adaptive_learning_rate=True."


def as_typed(rate: float, digits: int = 1) -> str:
    mantissa, exponent = f"{rate:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def _overshoots(history: History, meter: Meter) -> bool:
    """A run that has learned all that it can jitters about its best, and that is no fault."""
    if not meter.too_low < 1 / _OFF or history.facts.settings.adaptive_learning_rate or is_doing_well(history):
        return False
    # Far too long a step lands where the gradient says nothing of it, and soon leaves no group with a signal.
    test, rewards = meter.test, history[TRAINING]
    loss = rewards.between(0, rewards.start + 2).mean - rewards.recent(_FEWEST_BATCHES).mean
    has_lost = loss > _LITTLE * spread_of(history, TRAINING)
    is_lost = meter.too_low < 1 / FAR_OFF and test.count >= _FEWEST_BATCHES and test.evidence < 1 and has_lost
    return test.is_below or is_lost


def _agreement(meter: Meter) -> str:
    return f"{meter.test.positive:,} of {meter.test.count:,} fresh batches agree with the update before them"


def _evidence(meter: Meter, summary: str) -> dict[str, Any]:
    return {"summary": summary, "evidence": meter.test.evidence, "learning_rate": float(as_typed(meter.good_rate))}
