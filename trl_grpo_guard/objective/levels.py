"""What one ratio covers. Tensors are (rows, tokens); `mask` is true on the model's own tokens."""

import torch
from torch import Tensor

GRANULARITIES = ("token", "turn", "sequence")


def turn_numbers(mask: Tensor) -> Tensor:
    """Number each unbroken run of model tokens from 1. Other tokens get 0."""
    starts = mask.clone()
    starts[:, 1:] &= ~mask[:, :-1]
    return starts.cumsum(dim=1) * mask


def segment_mean(values: Tensor, mask: Tensor, level: str) -> Tensor:
    """Give each token the mean over its turn or its sequence, and 0 outside the mask.

    On log-ratios this is the log of GSPO's ratio (arXiv 2507.18071, equation 7).
    """
    values = torch.where(mask, values, 0.0)
    if level == "token":
        return values
    segments = turn_numbers(mask) if level == "turn" else mask.long()
    empty = values.new_zeros(len(values), values.size(1) + 1)
    sums = empty.scatter_add(1, segments, values)
    sizes = empty.scatter_add(1, segments, mask.to(values.dtype))
    return (sums / sizes.clamp(min=1)).gather(1, segments)


def old_logps_for_level(logps: Tensor, old_logps: Tensor, mask: Tensor, level: str) -> Tensor:
    """Old log-probs under which a token-level loss sees each segment's ratio, with a gradient for each token.

    This is GSPO-token (arXiv 2507.18071, equation 14): sg[s] · π / sg[π].
    """
    logps = logps.detach()
    return logps - segment_mean(logps - old_logps, mask, level)


def drift_totals(log_ratio: Tensor, advantages: Tensor, mask: Tensor, low: float, high: float) -> dict[str, Tensor]:
    """Sums over tokens of how far the policy has moved since sampling, and of what each level would clip."""
    log_ratio = torch.where(mask, log_ratio, 0.0).clamp(-20, 20)
    totals = {"policy/approx_kl": (log_ratio.expm1() - log_ratio).sum()}
    for level in GRANULARITIES:
        mean = segment_mean(log_ratio, mask, level)
        change = mean.expm1()
        totals[f"policy/{level}/squares"] = mean.square().sum()
        totals[f"policy/{level}/clipped"] = torch.where(
            advantages > 0, change > high, (change < -low) & (advantages < 0)
        ).sum()
    return totals
