"""`adaptive_learning_rate`. It moves the peak of the schedule, so a warm-up and a decay keep their shape."""

import math

from ..monitor.history import History
from .learning import as_typed

_SOFT_START, _SAFE_RATE = 32, 1e-6
_MARGIN = 0.2  # of full agreement. Where batches agree less than this, the rate falls.
_SLOWEST, _FASTEST = 0.1, 0.8  # the change in the rate's log for full agreement
_CEILING = 2.0  # times the good rate
_FLOOR = 1 / 30  # of the ceiling


def first_rate(given: float) -> float:
    """Nothing is known yet of how far an update moves the policy, and the first few could ruin it."""
    return min(given, max(given / _SOFT_START, _SAFE_RATE))


def next_rate(history: History, lowered: float) -> float | None:
    """`lowered` is what rollbacks have done to the rate, which must not climb back."""
    record, meter = history.latest, history.meter
    if meter is None:
        return None
    ceiling, rate = _CEILING * meter.good_rate * lowered, meter.peak
    if not record.agreements[-1].distance and meter.test.count == 0 and record.logged.grad_norm:
        rate *= 2  # 16-bit weights have rounded all of it away.
    elif meter.judged_at == record.step:
        speed = min(max(math.log(ceiling / rate) / 4, _SLOWEST), _FASTEST)
        moved = rate * math.exp(speed * (min(max(meter.test.latest, -1.5), 1.5) - _MARGIN))
        rate = min(max(moved, min(2 * rate, _FLOOR * ceiling)), ceiling)
    history.add("steered rate", rate, 1)
    record.metrics["learning/rate"] = rate
    return rate


def rate_found(history: History) -> list[str]:
    """A remark for the last verdict."""
    rates, meter = history["steered rate"], history.meter
    if not rates.count or meter is None:
        return []
    if not meter.test.is_above:
        return ["adaptive_learning_rate found no rate at which the batches surely agree."]
    return [f"The rate that it found, for the next run: learning_rate={as_typed(rates.median(10**6))}."]
