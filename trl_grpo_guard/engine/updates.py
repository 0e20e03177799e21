"""Whether the optimizer may take its step."""

import math

from ..core.records import Update
from ..core.settings import RunSettings


def decide_on_update(gradient_norm: float, has_tokens: bool, has_scaler: bool, settings: RunSettings) -> Update:
    non_finite = not math.isfinite(gradient_norm) and not has_scaler
    nothing_left = settings.group_routing and not has_tokens
    return Update(
        non_finite,
        skipped=nothing_left or (non_finite and settings.skip_non_finite),
        gradient_not_checked="the fp16 scaler skips non-finite updates itself" if has_scaler else "",
    )
