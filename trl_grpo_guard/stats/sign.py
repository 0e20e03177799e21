"""Are values above 0 on the whole, or below? Each must be drawn after all earlier ones are known."""

import math
from dataclasses import dataclass, field

_STAKES = (0.125, 0.25, 0.5, 1.0, 2.0)
_SURE = math.log(200)
_MEMORY = 0.9  # of the values' size, which may change over a run
_WIDTH = 2.5  # standard errors


@dataclass
class Running:
    """A mean in which older values count less, by `memory` each time."""

    memory: float = 1.0
    weight: float = 0.0
    squared_weights: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.weight, self.squared_weights = self.memory * self.weight + 1, self.memory**2 * self.squared_weights + 1
        self.total, self.squares = self.memory * self.total + value, self.memory * self.squares + value * value

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0

    @property
    def size(self) -> float:
        """The root mean square."""
        return math.sqrt(self.squares / self.weight) if self.weight else 0.0

    @property
    def std(self) -> float:
        """Too large at first: it takes one further value to have been as far from the mean as they are from 0."""
        around_the_mean = max(self.squares - self.total * self.mean, 0.0)
        return math.sqrt((around_the_mean + self.size**2) / self.weight) if self.weight else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        half = _WIDTH * self.std * math.sqrt(self.squared_weights) / self.weight if self.weight else math.inf
        return self.mean - half, self.mean + half


@dataclass
class SignTest:
    """A test by betting. A gambler stakes a share of their wealth on each value's being positive, and wins by its tanh.

    Where values are as likely to be x as -x, wealth is a martingale, so by Ville's inequality it grows 200-fold in at
    most 1 series of 200, however often it is read. The mean over several stakes keeps that, and suits any signal.
    """

    positive: int = 0
    is_above: bool = False
    is_below: bool = False
    latest: float = 0.0  # as a multiple of the usual size
    sizes: Running = field(default_factory=lambda: Running(_MEMORY))
    scaled: Running = field(default_factory=Running)
    for_above: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))  # the log of each stake's wealth
    for_below: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))

    def add(self, value: float, may_be_above: float = 0.0, may_be_below: float = 0.0) -> None:
        """The margins are how far from 0 the mean may be for other reasons, in standard deviations."""
        noise = self.scaled.std or 1.0
        self.sizes.add(value)
        self.latest = scaled = value / self.sizes.size
        self.scaled.add(scaled)
        self.positive += value > 0
        self.is_above |= _bet(self.for_above, scaled - may_be_above * noise)
        self.is_below |= _bet(self.for_below, -scaled - may_be_below * noise)

    @property
    def count(self) -> int:
        return int(self.scaled.weight)

    @property
    def evidence(self) -> float:
        """It is about normal where there is nothing to find, and at most the root of the count."""
        return self.scaled.total / math.sqrt(self.scaled.squares or 1.0)


def _bet(log_wealth: list[float], outcome: float) -> bool:
    for index, stake in enumerate(_STAKES):
        log_wealth[index] += math.log1p(math.tanh(max(stake * outcome, -15.0)))
    return sum(math.exp(min(each - _SURE, 10.0)) for each in log_wealth) >= len(_STAKES)
