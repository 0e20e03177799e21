"""What has been measured of a run so far, which is all that a built-in check can see."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from ..learned.answers import Answers
from ..stats import Fall, Running, Series, SignTest, Trend, find_trend
from .records import Evidence, RunFacts, StepRecord
from .rollouts import finite
from .storage import from_stored
from .text import private, redacted

# How far a well-tuned update moves the policy: the std of the change in a completion's log-prob, over the root of
# its entropy. That held within a factor of two for the entropies in this range, and is not carried beyond it.
_GOOD_MOVEMENT, _ENTROPIES = 0.07, (1.0, 25.0)
_USUAL_MOMENTUM = 0.9  # of the runs on which that was measured


@dataclass
class Meter:
    """What the gradients have said of a run so far.

    Attributes:
        gain: Of the reward so far, to first order. NaN once the run has had help: a stage's reward is not the task's,
            and no gradient shows what a task gains while it is out of reach.
        slopes: The gain of an update, over its learning rate. `movements` likewise, with a sign.
        entropy: Of a whole completion, the lowest that it has been.
        peak: Of the learning rate's schedule.
        momentum: The optimizer's.
        travelled: The sum of squares of each update's distance over its rate, since the latest batch with signal.
            Momentum goes on moving the weights through ties, and the next such batch answers for all of that.
        judged_at: The latest step that the test has taken.
        doubt: How much agreement a KL or entropy term could make or hide, in standard deviations.
        first_good_rate: `good_rate` as it was when the test became sure.
    """

    test: SignTest = field(default_factory=SignTest)
    gain: float = 0.0
    slopes: Running = field(default_factory=lambda: Running(0.98))
    movements: Running = field(default_factory=lambda: Running(0.95))
    entropy: float = 0.0
    peak: float = 0.0
    momentum: float = _USUAL_MOMENTUM
    travelled: float = 0.0
    judged_at: int = 0
    first_kl: float | None = None
    kl: float = 0.0
    doubt: float = 0.0
    first_good_rate: float | None = None

    @property
    def good_rate(self) -> float:
        """At which a batch with signal would move the policy as far as in a well-tuned run. NaN until that is known.

        Momentum spreads a batch's effect over many updates, so with less of it each one may go further.
        """
        movement = _GOOD_MOVEMENT * math.sqrt(min(max(self.entropy, _ENTROPIES[0]), _ENTROPIES[1]))
        movement *= _smoothing(self.momentum) / _smoothing(_USUAL_MOMENTUM)
        return movement / self.movements.std if self.movements.std else math.nan

    @property
    def times_too_low(self) -> float:
        """How many times the rate could be raised. Under 1, it is too high."""
        return self.good_rate / self.peak if self.peak else math.nan


def _smoothing(momentum: float) -> float:
    """The std of a moving average of independent values, over theirs."""
    return math.sqrt((1 - momentum) / (1 + momentum))


T = TypeVar("T")
TIMING = "seconds/"  # These series are not stored, as times differ from one machine to the next.
_NOTHING = Series()


class History:
    """Its size does not grow with the run, and what is stored of it holds no text.

    Attributes:
        latest: The record of the latest step.
        ranges: The lowest and highest value of single rollouts, by name.
        falls: Each score's collapse, from when it is sure until the score is back. `dips` are any sign of one.
        meter: What the gradients say, once a fresh batch has judged an update.
        slice_labels: What each slice's key stands for. These are values of the dataset, so they are not stored.
        answers: What the latest groups have answered. That is text, so it is not stored either.
        notes: What a measurement needs that is no series, as plain JSON values.
    """

    def __init__(self, facts: RunFacts) -> None:
        self.facts = facts
        self.step, self.resumed_at, self.final = 0, 0, False
        self.latest = StepRecord(0, False, {}, None, facts)
        self.ranges: dict[str, tuple[float, float]] = {}
        self.falls: dict[str, Fall] = {}
        self.dips: dict[str, Fall] = {}
        self.meter: Meter | None = None
        self.slice_labels: dict[str, str] = {}
        self.answers = Answers()
        self.notes: dict[str, Any] = {}
        self._series: dict[str, Series] = {}
        self._names: dict[str, list[str]] = {}
        self._trends: dict[tuple[str, int], tuple[int, Trend]] = {}
        self._cache: dict[Callable[..., Any], Any] = {}

    def __getitem__(self, name: str) -> Series:
        """Empty if nothing was measured under that name."""
        return self._series.get(name, _NOTHING)

    def names(self, prefix: str) -> list[str]:
        """What follows the prefix in the name of each series that has it."""
        if prefix not in self._names:
            self._names[prefix] = [name.removeprefix(prefix) for name in self._series if name.startswith(prefix)]
        return self._names[prefix]

    def has(self, evidence: Evidence) -> bool:
        return evidence in self.facts.evidence

    def span(self, name: str) -> float:
        """The width of a range, so that limits hold for values of any size."""
        low, high = self.ranges.get(name, (0.0, 0.0))
        return high - low

    def trend(self, name: str, noise: float = 0.0, since: int = 0) -> Trend:
        """A whole curve changes slowly, so until the end it is read only at every few points."""
        series = self[name]
        unread = 0 if self.final else series.count % (1 << min((series.count // 24).bit_length(), 5))
        key = name, bool(since)
        if self._trends.get(key, (None,))[0] != series.count - unread:
            read = series.part(since - 1, series.steps[-1 - unread]) if series.count else series
            self._trends[key] = series.count - unread, find_trend(read, noise)
        return self._trends[key][1]

    def move_to(self, step: int, final: bool) -> None:
        self.step, self.final = step, final
        self._cache.clear()

    def add(self, name: str, value: float | None, weight: float | None = None) -> None:
        """A mean at the present step. By default it weighs as many groups as the latest record has."""
        if value is not None:
            if name not in self._series:
                self._series[name] = Series()
                self._names.clear()
            weight = self.latest.groups if weight is None else weight
            self._series[name].add(self.step, value, weight, self.latest.logged.steps or 1)

    def widen(self, name: str, values: np.ndarray | list[float]) -> None:
        """Of an array, the values that are not finite are left out."""
        known = finite(values) if isinstance(values, np.ndarray) else values
        if known:
            low, high = self.ranges.get(name, (math.inf, -math.inf))
            self.ranges[name] = min(low, *known), max(high, *known)

    def state_dict(self) -> dict[str, Any]:
        return {
            "series": {name: each.state_dict() for name, each in self._series.items() if not name.startswith(TIMING)},
            "ranges": self.ranges,
            "falls": {name: asdict(fall) for name, fall in self.falls.items()},
            "meter": self.meter and asdict(self.meter),
            "notes": self.notes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._series = {name: Series.from_state(stored) for name, stored in state["series"].items()}
        self.ranges = {name: (float(low), float(high)) for name, (low, high) in state["ranges"].items()}
        self.falls = {name: Fall(**fall) for name, fall in state["falls"].items()}
        self._names.clear()
        meter = state.get("meter")
        if meter and meter["gain"] is None:  # JSON has no NaN.
            meter = meter | {"gain": math.nan}
        self.meter = from_stored(Meter, meter) if meter else None
        self.notes = dict(state["notes"])


def slice_key(label: str) -> str:
    """What stands for a label such as `source=gsm8k` in the names of series: its column, and a digest."""
    return f"{label.partition('=')[0]}={redacted(private(label))}"


def once_a_step(function: Callable[[History], T]) -> Callable[[History], T]:
    """Cache a pure function of the history, which several checks call, until the next step."""

    @wraps(function)
    def cached(history: History) -> T:
        if function not in history._cache:
            history._cache[function] = function(history)
        return history._cache[function]

    return cached
