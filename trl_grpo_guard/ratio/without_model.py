"""What the two sets of log-probs show by themselves, where no experiment can be run."""

from dataclasses import replace
from typing import Any

import torch

from ..monitor.records import Cause, GapDiagnosis
from .rounding import EXACT_FLOOR, judge_by_size
from .tokens import as_tensors, compared, ratio_metrics, ratio_totals

_FEWEST_TOKENS = 8


def diagnose_logps(trainer_logps: Any, sampler_logps: Any, mask: Any) -> tuple[GapDiagnosis | None, dict[str, float]]:
    """The diagnosis, and the ratio's metrics. There are none where no token can be compared."""
    if trainer_logps is None or sampler_logps is None:
        raise ValueError("trainer_logps and sampler_logps are compared with each other, so give both.")
    trainer, sampler, mask = as_tensors(trainer_logps, sampler_logps, mask)
    if not (metrics := ratio_metrics(ratio_totals(trainer, sampler, mask).read())):
        return None, {}
    gap = metrics["sampler_gap"]
    if gap <= EXACT_FLOOR:
        return GapDiagnosis(gap, gap, EXACT_FLOOR, [], []), metrics
    tokens = int(compared(trainer, sampler, mask).sum())
    diagnosis = judge_by_size(gap, "there is no model to experiment on", signed=metrics["kl"], tokens=tokens)
    padded = torch.nn.functional.pad(sampler.masked_fill(~mask, torch.nan), (1, 1), value=torch.nan)
    for offset, shifted in ((-1, padded[:, :-2]), (1, padded[:, 2:])):
        gaps = (trainer - shifted).abs()[compared(trainer, shifted, mask)]
        if len(gaps) >= _FEWEST_TOKENS and (left := float(gaps.mean())) < 0.4 * gap:
            cause = Cause("ratio.token_shift", gap - left, {"offset": offset, "wrong_logits": False})
            return replace(diagnosis, remaining=left, causes=[cause], not_run=""), metrics
    return diagnosis, metrics
