"""Follows one score, such as the training reward, and says which way it is going."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from .changes import Change, Level, fall_from, gain_between_halves, peak_of, place_of_arrival, rise_of
from .curve import Curve

# A change that ends sooner than this is a dip, which runs often have and get over.
LASTING_STEPS = 7

# In standard errors. These tests are repeated all through a run, so the usual 2 would cry wolf.
_SURE_FALL, _LIKELY_FALL, _SIGN_OF_A_FALL = 3.8, 2.5, 0.5
_SURE_RISE, _LIKELY_RISE = 3.7, 3.2
# As shares of the score's scale.
_COLLAPSE, _SMALLEST_RISE = 0.25, 0.05


@dataclass
class Reading:
    """What the curve showed when it was last read."""

    scale: float = 0.0
    lowest: float = 0.0
    peak: Level | None = None
    rise: Change | None = None  # a sure one
    level_since: int | None = None  # the step from which it has stopped rising
    largest_rise: float | None = None  # that the noise could hide, while nothing hints at one
    dip: Change | None = None  # any sign of a fall
    fall: Change | None = None  # a sure and lasting one, until the score is back
    recovered_at: int = 0
    next_look: int = 0  # in points


@dataclass
class Score:
    """Args:
    lasting: The steps for which a fall must hold. It must also show in two points.
    """

    curve: Curve = field(default_factory=Curve)
    lasting: int = LASTING_STEPS
    reading: Reading = field(default_factory=Reading)

    @property
    def steps(self) -> int:
        return int(self.curve.steps[-1] - self.curve.steps[0])

    @property
    def is_falling(self) -> bool:
        """Too likely to call the run well, though perhaps only a dip."""
        dip = self.reading.dip
        return dip is not None and dip.errors >= _LIKELY_FALL and dip.size >= self._least_collapse()

    def add(self, step: int, steps: int, value: float, spread: float, groups: float) -> None:
        """Add the mean over `steps` steps, and at least `groups` groups. `spread` is the std of single rollouts."""
        reading, curve = self.reading, self.curve
        curve.groups_per_point += (groups - curve.groups_per_point) / (curve.points + 1)
        curve.add(step, steps, value, spread**2 / max(groups, 2), spread, reading.scale)
        reading.lowest = min(reading.lowest, value)
        if reading.peak is not None and reading.fall is not None:
            self._look_for_recovery(reading.fall)
        elif reading.peak is not None:
            self._look_for_a_fall(reading.peak)
        if curve.points >= reading.next_look:
            self.look_back()

    def look_back(self) -> None:
        """The whole curve changes slowly, so it is read ever more seldom."""
        reading, curve = self.reading, self.curve
        if not curve.points:
            return
        reading.next_look = curve.points + min(1 + curve.points // 16, 20)
        reading.scale, reading.peak = curve.scale(), peak_of(curve)
        rise = rise_of(curve)
        # A rise that was once sure stays so while it is likely, or the verdict would flicker.
        is_sure = rise and rise.errors >= (_LIKELY_RISE if reading.rise else _SURE_RISE)
        reading.rise = rise if rise and is_sure and rise.size > _SMALLEST_RISE * reading.scale else None
        reading.level_since = reading.largest_rise = None
        if reading.rise is not None:
            self._look_for_a_plateau(reading.rise)
        elif curve.end >= 4 and not (
            rise and rise.errors >= _LIKELY_RISE and rise.size > _SMALLEST_RISE * reading.scale
        ):
            gain, error = gain_between_halves(curve, 0)
            if gain <= max(2 * error, _SMALLEST_RISE * reading.scale / 4):
                reading.largest_rise = max(gain, 0.0) + 2 * error

    def settle(self) -> None:
        """At the end of a run there is no next point to wait for."""
        dip = self.reading.dip
        if dip and self.is_falling and dip.errors >= self._sure_fall():
            is_wiped_out = dip.lasted >= 2 and dip.size >= 2 * self._least_collapse()
            if is_wiped_out or dip.lasted >= self.lasting:
                self.reading.fall = self.reading.fall or dip
        self.look_back()

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve.state_dict(), "reading": asdict(self.reading)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        kinds: dict[str, type] = {"peak": Level, "rise": Change, "dip": Change, "fall": Change}
        nested = {name: kind(**value) for name, kind in kinds.items() if (value := state["reading"][name])}
        self.reading = Reading(**state["reading"] | nested)

    def _sure_fall(self) -> float:
        """The longer a run, the more chances its noise has had."""
        return _SURE_FALL + 0.35 * math.log(max(self.curve.points / 20, 1))

    def _least_collapse(self) -> float:
        reading = self.reading
        level, least = reading.peak.mean if reading.peak else 0.0, _COLLAPSE * reading.scale
        if reading.lowest >= 0 and 0 < 0.6 * level < least:  # A rare reward that is lost was never large.
            return 0.6 * level
        # A score that has hardly varied has a tiny scale, and a change in its third digit is no collapse.
        return max(least, min(0.1 * abs(level), 2 * least), 1e-4 * abs(level))

    def _look_for_a_fall(self, peak: Level) -> None:
        reading, curve, least = self.reading, self.curve, self._least_collapse()
        if reading.dip is None and curve.latest > peak.mean - least / 3:
            return
        dip = fall_from(curve, peak, reading.recovered_at, least / 3)
        reading.dip = dip if dip and dip.errors >= _SIGN_OF_A_FALL else None
        if reading.dip is None or reading.dip.errors < _LIKELY_FALL:
            return
        if (fall := fall_from(curve, peak, reading.recovered_at, least)) is not None:
            reading.dip = fall
            lasted = fall.lasted >= self.lasting and fall.lasted > curve.steps[-1] - curve.steps[-2]
            if lasted and fall.errors >= self._sure_fall() and curve.latest < peak.mean - fall.size / 2:
                reading.fall = fall

    def _look_for_recovery(self, fall: Change) -> None:
        curve, least = self.curve, self._least_collapse()
        # Enough points that noise alone does not lift them over the line.
        points = max(2, min(curve.noise * max(16 / fall.size**2, 6 / (least or fall.size) ** 2), 40))
        start = min(curve.place_of(curve.steps[-1] - self.lasting), max(curve.end - round(points), 0))
        start = max(start, min(curve.place_of(fall.since - 1), curve.end - 1))
        now = float(curve.mean(start, curve.end))
        if curve.steps[start] >= fall.since and now > fall.before - 0.5 * min(least, fall.size):
            self.reading.fall = self.reading.dip = None
            self.reading.recovered_at = int(curve.steps[start])
        elif now < fall.after:
            self.reading.fall = Change(fall.before, now, fall.errors, fall.since, fall.lasted)

    def _look_for_a_plateau(self, rise: Change) -> None:
        curve = self.curve
        start = place_of_arrival(curve, rise)
        level_steps = curve.steps[-1] - curve.steps[start]
        if level_steps >= max(30, 0.4 * self.steps) and curve.end - start >= 6:
            gain, error = gain_between_halves(curve, start)
            if gain <= max(2 * error, rise.size / 50) and gain + 2 * error <= rise.size / 4:
                self.reading.level_since = int(curve.steps[start]) + 1
