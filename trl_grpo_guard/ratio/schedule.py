"""Decides when a gap is worth the cost of experiments."""

from dataclasses import dataclass

from ..monitor.records import GapDiagnosis
from .rounding import EXACT_FLOOR

_GROWTH = 1.5
_FREE_RUNS = 3
_PAUSE_STEPS = 10
_NOT_UNDONE = {"ratio.unexplained", "ratio.stale_sampler", "ratio.dropout"}


@dataclass
class ExperimentSchedule:
    """Experiments run when the gap first passes the floor, and again each time that it has grown by half."""

    examined_gap: float = 0.0
    largest_gap: float = 0.0  # of all that were examined
    smallest_gap: float | None = None
    runs: int = 0
    last_step: int = 0
    cured_below: float = 0.0  # Under this gap, the fault that was last found may be gone.

    def is_due(self, step: int, gap: float) -> bool:
        self.smallest_gap = gap if self.smallest_gap is None else min(gap, self.smallest_gap)
        if gap <= EXACT_FLOOR:
            self.examined_gap = 0.0
            return False
        paused = self.runs >= _FREE_RUNS and step < self.last_step + _PAUSE_STEPS and gap < 3 * self.largest_gap
        # A gap that has shrunk a lot may have lost a cause, and then its finding should clear.
        if paused or max(self.examined_gap / 10, self.cured_below) < gap <= _GROWTH * self.examined_gap:
            return False
        self.examined_gap, self.runs, self.last_step = gap, self.runs + 1, step
        self.largest_gap = max(gap, self.largest_gap)
        return True

    def note(self, diagnosis: GapDiagnosis) -> None:
        """In 16 bits a cure leaves the rounding behind, so the gap may not shrink by much."""
        codes = {cause.code for cause in diagnosis.causes}
        left = diagnosis.noise_floor if codes & _NOT_UNDONE else diagnosis.remaining
        self.cured_below = (
            0.0 if codes == {"ratio.precision"} else min((left * diagnosis.gap) ** 0.5, 0.8 * diagnosis.gap)
        )

    def is_at_its_best(self, gap: float) -> bool:
        return self.smallest_gap is not None and gap <= 1.25 * self.smallest_gap + 1e-5
