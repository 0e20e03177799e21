"""What the gradients have said of a run so far."""

import math
from dataclasses import dataclass, field

from ..stats import Running, SignTest

# How far a well-tuned update moves the policy: the std of the change in a completion's log-prob, over the root of
# its entropy. That held within a factor of two for the entropies in this range, and is not carried beyond it.
_GOOD_MOVEMENT, _ENTROPIES = 0.07, (1.0, 25.0)


@dataclass
class Meter:
    """Attributes:
    gain: Of the reward so far, to first order.
    slopes: The gain of an update, over its learning rate. `movements` likewise, with a sign.
    entropy: Of a whole completion, the lowest that it has been.
    peak: Of the learning rate's schedule.
    judged_at: The latest step that the test has taken.
    doubt: How much agreement a KL or entropy term could make or hide, in standard deviations.
    """

    test: SignTest = field(default_factory=SignTest)
    gain: float = 0.0
    slopes: Running = field(default_factory=lambda: Running(0.98))
    movements: Running = field(default_factory=lambda: Running(0.95))
    entropy: float = 0.0
    peak: float = 0.0
    judged_at: int = 0
    first_kl: float | None = None
    kl: float = 0.0
    doubt: float = 0.0

    @property
    def good_rate(self) -> float:
        """At which an update would move the policy as far as a well-tuned one does. NaN until that is known."""
        movement = _GOOD_MOVEMENT * math.sqrt(min(max(self.entropy, _ENTROPIES[0]), _ENTROPIES[1]))
        return movement / self.movements.std if self.movements.std else math.nan

    @property
    def too_low(self) -> float:
        """How many times the rate could be raised. Under 1, it is too high."""
        return self.good_rate / self.peak if self.peak else math.nan
