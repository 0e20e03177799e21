"""Judges a gap by its size alone: whether rounding can make it, and whether it is worth experiments. No torch."""

from dataclasses import dataclass

from ..monitor.records import Cause, GapDiagnosis

EXACT_FLOOR = 1e-3  # Sampler and trainer agree to about 1e-6 in float32.
BF16_ROUNDING = 2.0**-8
TYPICAL_LOGIT = 20.0  # for where no logits are at hand
_GROWTH = 1.5
_FREE_RUNS, _PAUSE_STEPS = 3, 10  # After so many experiments, the next waits for so many steps.
_NOT_UNDONE = {"ratio.unexplained", "ratio.stale_sampler", "ratio.dropout"}


def noise_floor(rounding: float, logit_size: float = TYPICAL_LOGIT, least: float = EXACT_FLOOR) -> float:
    """Return the largest gap that rounding makes. `rounding` is the relative precision of the forward pass."""
    return max(least, rounding * (logit_size + 5))


def judge_by_size(
    gap: float, why_no_experiments: str, rounding: float = BF16_ROUNDING, signed: float = 0.0, tokens: float = 1
) -> GapDiagnosis:
    """Call a gap rounding or unexplained. `signed` is the mean of the differences, and `gap` that of their sizes."""
    floor = noise_floor(rounding)
    # Rounding errs to both sides alike.
    is_one_sided = gap > 5 * EXACT_FLOOR and abs(signed) > gap * (0.5 + 3 / tokens**0.5)
    cause = Cause("ratio.unexplained" if gap > floor or is_one_sided else "ratio.precision", gap)
    return GapDiagnosis(gap, gap, floor, [cause], [], not_run=why_no_experiments)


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
        """Take note of this step's gap, and return whether to run experiments on it."""
        self.smallest_gap = gap if self.smallest_gap is None else min(gap, self.smallest_gap)
        if gap <= EXACT_FLOOR:
            self.examined_gap = 0.0
            return False
        if self.runs >= _FREE_RUNS and step < self.last_step + _PAUSE_STEPS and gap < 3 * self.largest_gap:
            return False
        # A gap that has shrunk a lot may have lost a cause, and then its finding should clear.
        if max(self.examined_gap / 10, self.cured_below) < gap <= _GROWTH * self.examined_gap:
            return False
        self.examined_gap = gap
        self.runs += 1
        self.last_step = step
        self.largest_gap = max(gap, self.largest_gap)
        return True

    def note(self, diagnosis: GapDiagnosis) -> None:
        """Work out the gap under which the fault that was found may be gone."""
        codes = {cause.code for cause in diagnosis.causes}
        if codes == {"ratio.precision"}:
            self.cured_below = 0.0
            return
        # In 16 bits a cure leaves the rounding behind, so the gap may not shrink by much.
        after_a_cure = diagnosis.noise_floor if codes & _NOT_UNDONE else diagnosis.remaining
        self.cured_below = min((after_a_cure * diagnosis.gap) ** 0.5, 0.8 * diagnosis.gap)

    def is_at_its_best(self, gap: float) -> bool:
        return self.smallest_gap is not None and gap <= 1.25 * self.smallest_gap + 1e-5
