"""The KL penalty. Tensors are (rows, tokens)."""

import torch
from torch import Tensor

from ..stats.totals import Totals

SPIKE_KL = 50.0  # A token above this is some 55 times less likely than under the reference.
_LARGEST_LOG_RATIO = 40.0  # Keeps exp() finite, or its gradient would be NaN even under the cap.


def token_kl(logps: Tensor, ref_logps: Tensor, old_logps: Tensor | None = None, clamp: float | None = None) -> Tensor:
    """k3 = ref/π − log(ref/π) − 1 (Schulman, "Approximating KL Divergence"), capped at `clamp`.

    With `old_logps` it is weighted by π/old first, which is TRL's `use_bias_correction_kl`.
    """
    difference = ref_logps - logps
    if clamp is not None:
        difference = difference.clamp(max=_LARGEST_LOG_RATIO)
    kl = difference.exp() - difference - 1
    if old_logps is not None:
        kl = kl * (logps - old_logps).exp()
    return kl if clamp is None else kl.clamp(max=clamp)


def log_ratio_by_row(logps: Tensor, ref_logps: Tensor, mask: Tensor, clamp: float | None) -> Tensor:
    """k1 = log(π/ref), summed over a row's tokens as in RLOO (arXiv 2402.14740). `clamp` bounds each on both sides.

    As a reward, its policy gradient is the gradient of the KL. That of k3 is not, and leaves the KL uncontrolled.
    """
    log_ratio = logps - ref_logps
    return torch.where(mask, log_ratio if clamp is None else log_ratio.clamp(-clamp, clamp), 0.0).sum(dim=1)


def kl_totals(kl: Tensor, mask: Tensor, clamp: float | None) -> Totals:
    """Sums over tokens of an uncapped estimate, the few extreme tokens apart from the bulk."""
    kl = torch.where(mask, kl, 0.0)
    spikes = kl > SPIKE_KL
    sums = {
        "kl/sum": (kl if clamp is None else kl.clamp(max=clamp)).sum(),
        "kl/bulk": torch.where(spikes, 0.0, kl).sum(),
        "kl/spike_sum": torch.where(spikes, kl, 0.0).sum(),
        "kl/spikes": spikes.sum(),
    }
    capped = {} if clamp is None else {"kl/clamped": (kl > clamp).sum()}
    return Totals(sums | capped, {"kl/largest": kl.max()})
