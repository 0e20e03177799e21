"""How large a gap rounding alone can make."""

from dataclasses import dataclass

from ..monitor.records import Cause, GapDiagnosis

EXACT_FLOOR = 1e-3  # Sampler and trainer agree to about 1e-6 in float32.
BF16_ROUNDING = 2.0**-8
_TYPICAL_LOGIT = 20.0  # for where no logits are at hand


def noise_floor(rounding: float, logit_size: float = _TYPICAL_LOGIT) -> float:
    """It grows with the size of the logits. `rounding` is the relative precision of the forward pass."""
    return max(EXACT_FLOOR, rounding * (logit_size + 5))


def is_one_sided(gap: float, signed: float, tokens: float) -> bool:
    """Rounding errs to both sides alike. `signed` is the mean of the differences, and `gap` that of their sizes."""
    return gap > 5 * EXACT_FLOOR and abs(signed) > gap * (0.5 + 3 / tokens**0.5)


def judge_by_size(
    gap: float, why_no_experiments: str, rounding: float = BF16_ROUNDING, signed: float = 0.0, tokens: float = 1
) -> GapDiagnosis:
    floor = noise_floor(rounding)
    is_fault = gap > floor or is_one_sided(gap, signed, tokens)
    cause = Cause("ratio.unexplained", gap) if is_fault else Cause("ratio.precision", gap, {"in_sampler": False})
    return GapDiagnosis(gap, gap, floor, [cause], [], not_run=why_no_experiments)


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
