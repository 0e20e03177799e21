"""How large a gap rounding alone can make."""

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
