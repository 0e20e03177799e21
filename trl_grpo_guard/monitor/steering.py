"""`adaptive_learning_rate`: chooses the rate by what the meter on the gradients has measured."""

import math

from ..checks.curves import WHOLE_RUN
from ..checks.updates import ALL_BUT_FROZEN
from . import keys
from .history import History
from .text import as_typed

_SOFT_START, _SAFE_RATE = 32, 1e-6
_GROWTH = 4  # the most that a batch multiplies the rate by
_ROUNDING_ENDS = 1e-4  # At this rate Adam moves most 16-bit weights.
_ODDS_TO_CLIMB = 40  # that the batches agree, before the rate may pass the user's own
_MARGIN = 0.2  # of full agreement. Where batches agree less than this, the rate falls.
_SLOWEST, _FASTEST = 0.1, 0.8  # the change in the rate's log for full agreement
_CEILING = 2.0  # times the good rate
_FLOOR = 1 / 30  # of the ceiling


def first_rate(given: float) -> float:
    """Where `adaptive_learning_rate` starts. Nothing is known yet, and the first few updates could ruin the policy."""
    return min(given, max(given / _SOFT_START, _SAFE_RATE))


def next_rate(history: History, lowered: float) -> float | None:
    """The next peak of the schedule under `adaptive_learning_rate`, so a warm-up and a decay keep their shape.

    Until batches agree, it goes no higher than the user's own rate. `lowered` is what rollbacks have done to the rate,
    which must not climb back.
    """
    update, meter = history.latest.update, history.meter
    if meter is None:
        return None
    rate, test = meter.peak, meter.test
    if test.is_above and meter.first_good_rate is None:
        meter.first_good_rate = meter.good_rate
    # As ties take over, updates move the policy less. That is no reason to go faster.
    good_rate = min(meter.good_rate, meter.first_good_rate or math.inf)
    ceiling = _CEILING * good_rate * lowered
    is_rounded_away = update and update.changed_share is not None and update.changed_share < ALL_BUT_FROZEN
    if is_rounded_away and 2 * rate < _ROUNDING_ENDS * lowered:
        rate *= 2
        history.notes[keys.GIVEN_RATE] = max(history.notes[keys.GIVEN_RATE], rate)
    elif meter.judged_at == history.step and not (test.is_above or test.odds > _ODDS_TO_CLIMB):
        rate = min(_GROWTH * rate, _rate_on_trust(history.notes[keys.GIVEN_RATE], good_rate) * lowered)
    elif meter.judged_at == history.step:
        speed = min(max(math.log(ceiling / rate) / 4, _SLOWEST), _FASTEST)
        agreement = min(max(test.latest, -1.5), 1.5)
        floor = min(_GROWTH * rate, _FLOOR * ceiling)
        rate = min(max(rate * math.exp(speed * (agreement - _MARGIN)), floor), ceiling)
    history.add(keys.STEERED_RATE, rate, 1)
    return rate


def _rate_on_trust(given: float, good_rate: float) -> float:
    """The user's own rate, up to the ceiling. One far above it says nothing, and gives way to the good rate."""
    ceiling = _CEILING * good_rate
    if given <= ceiling:
        return given
    return max(ceiling * ceiling / given, good_rate)


def rate_found(history: History, has_a_problem: bool) -> list[str]:
    """What the last verdict says of `adaptive_learning_rate`. Only a run that went well vouches for its rate."""
    rates = history[keys.STEERED_RATE].part(history.resumed_at)  # A rollback has disowned the earlier ones.
    if not rates.count or history.meter is None:
        return []
    if not history.meter.test.is_above:
        return ["adaptive_learning_rate found no rate at which the batches surely agree."]
    if has_a_problem or keys.RECOVERED_AT in history.notes:
        return []
    return [f"The rate that it found, for the next run: learning_rate={as_typed(rates.median(WHOLE_RUN))}."]
