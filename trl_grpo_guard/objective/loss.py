"""Terms of the loss: what one ratio covers, the KL penalty, and weights for a sampler that is not the trainer.

Settings of these that cannot work together are refused here. Tensors are (rows, tokens), and `mask` is true on the
model's own tokens.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..settings import RATIO_LEVELS, GuardSettings, require_choice
from ..stats.totals import Totals
from .metrics import GRANULARITIES, LENGTH_BINS

SEGMENT_LEVELS = ("sequence_token", "turn")
SPIKE_KL = 50.0  # A token above this is some 55 times less likely than under the reference.
_LARGEST_KL_LOG_RATIO = 40.0  # Keeps exp() finite, or its gradient would be NaN even under the cap.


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
    """Return old log-probs under which a token-level loss sees each segment's ratio, with a gradient for each token.

    This is GSPO-token (arXiv 2507.18071, equation 14): sg[s] · π / sg[π].
    """
    logps = logps.detach()
    return logps - segment_mean(logps - old_logps, mask, level)


def drift_totals(log_ratio: Tensor, advantages: Tensor, mask: Tensor, low: float, high: float) -> dict[str, Tensor]:
    """Return sums over tokens of how far the policy has moved since sampling, and of what each level would clip."""
    log_ratio = torch.where(mask, log_ratio, 0.0).clamp(-20, 20)
    totals = {"policy/approx_kl": (log_ratio.expm1() - log_ratio).sum()}
    for level in GRANULARITIES:
        mean = segment_mean(log_ratio, mask, level)
        change = mean.expm1()
        totals[f"policy/{level}/squares"] = mean.square().sum()
        is_clipped = ((advantages > 0) & (change > high)) | ((advantages < 0) & (change < -low))
        totals[f"policy/{level}/clipped"] = is_clipped.sum()
    return totals


def token_kl(logps: Tensor, ref_logps: Tensor, old_logps: Tensor | None = None, clamp: float | None = None) -> Tensor:
    """k3 = ref/π − log(ref/π) − 1 (Schulman, "Approximating KL Divergence"), capped at `clamp`.

    With `old_logps` it is weighted by π/old first, which is TRL's `use_bias_correction_kl`.
    """
    difference = ref_logps - logps
    if clamp is not None:
        difference = difference.clamp(max=_LARGEST_KL_LOG_RATIO)
    kl = difference.exp() - difference - 1
    if old_logps is not None:
        kl = kl * (logps - old_logps).exp()
    return kl if clamp is None else kl.clamp(max=clamp)


def log_ratio_by_row(logps: Tensor, ref_logps: Tensor, mask: Tensor, clamp: float | None) -> Tensor:
    """k1 = log(π/ref), summed over a row's tokens as in RLOO (arXiv 2402.14740). `clamp` bounds each on both sides.

    As a reward, its policy gradient is the gradient of the KL. That of k3 is not, and leaves the KL uncontrolled.
    """
    log_ratio = logps - ref_logps
    if clamp is not None:
        log_ratio = log_ratio.clamp(-clamp, clamp)
    return torch.where(mask, log_ratio, 0.0).sum(dim=1)


def kl_totals(kl: Tensor, mask: Tensor, clamp: float | None) -> Totals:
    """Return sums over tokens of an uncapped estimate, the few extreme tokens apart from the bulk."""
    kl = torch.where(mask, kl, 0.0)
    spikes = kl > SPIKE_KL
    sums = {
        "kl/sum": (kl if clamp is None else kl.clamp(max=clamp)).sum(),
        "kl/bulk": torch.where(spikes, 0.0, kl).sum(),
        "kl/spike_sum": torch.where(spikes, kl, 0.0).sum(),
        "kl/spikes": spikes.sum(),
    }
    if clamp is not None:
        sums["kl/clamped"] = (kl > clamp).sum()
    return Totals(sums, {"kl/largest": kl.max()})


def correction_weights(
    trainer_logps: Tensor, sampler_logps: Tensor, mask: Tensor, mode: str, low: float | None, high: float | None
) -> Tensor:
    """w = trainer / sampler, for each token or multiplied over the sequence, then truncated or zeroed past a bound.

    A token with no sampler log-prob counts as 1. The result is (rows, 1) in the sequence modes.
    """
    log_ratio = torch.where(mask, trainer_logps.detach() - sampler_logps, 0.0).nan_to_num(nan=0.0)
    if mode.startswith("sequence"):
        log_ratio = log_ratio.sum(dim=1, keepdim=True)
    weights = log_ratio.exp()
    low = 0.0 if low is None else low
    high = math.inf if high is None else high
    if mode.endswith("truncate"):
        return weights.clamp(low, high)
    return torch.where((weights < low) | (weights > high), 0.0, weights)


def correction_totals(weights: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Return sums of the weights, and of each row's mean weight by its length."""
    weights = torch.where(mask, weights, 0.0)
    lengths = mask.sum(dim=1)
    bins = (4 * lengths.clamp(min=1).log2()).long().clamp(max=LENGTH_BINS - 1)
    empty = weights.new_zeros(LENGTH_BINS)
    return {
        "correction/weights": weights.sum(),
        "correction/squares": weights.square().sum(),
        "correction/rows_by_length": empty.scatter_add(0, bins, (lengths > 0).to(weights.dtype)),
        "correction/kept_by_length": empty.scatter_add(0, bins, weights.sum(dim=1) / lengths.clamp(min=1)),
    }


def refuse_impossible_objective(args: Any, settings: GuardSettings, has_step_rewards: bool = False) -> None:
    """Raise `ValueError` for the first impossible combination. `args` is a `GRPOConfig`."""
    level = args.importance_sampling_level
    require_choice("importance_sampling_level", level, RATIO_LEVELS)
    vespo = args.loss_type == "vespo"
    corrected = settings.sampler_correction is not None
    unbounded = args.vllm_importance_sampling_clip_min is None and args.vllm_importance_sampling_clip_max is None
    no_reference = "needs a reference model, and there is none with beta=0. Set beta above 0, or adaptive_beta=True."
    refusals = [
        (settings.kl_mode == "reward" and not args.beta, f"kl_mode='reward' {no_reference}"),
        (settings.kl_clamp is not None and not args.beta, f"kl_clamp {no_reference}"),
        (settings.reference_from_policy and not args.beta, f"reference_from_policy {no_reference}"),
        (
            settings.adaptive_beta and not args.beta,
            "adaptive_beta was set after the config was built, with beta=0. Pass it to GuardedGRPOConfig(...).",
        ),
        (
            vespo and level in SEGMENT_LEVELS,
            f"importance_sampling_level={level!r} cannot work with loss_type='vespo', which forms its own "
            "sequence weight. Use importance_sampling_level='token'.",
        ),
        (
            vespo and corrected,
            "sampler_correction cannot work with loss_type='vespo', which needs the correction inside its own "
            "sequence weight. Choose another loss_type.",
        ),
        (
            vespo and has_step_rewards,
            "step_reward_funcs cannot work with loss_type='vespo', whose sequence weight needs one advantage for "
            "each completion. Choose another loss_type.",
        ),
        (
            level == "sequence" and has_step_rewards,
            "step_reward_funcs cannot work with importance_sampling_level='sequence', which spreads one gradient "
            "evenly over the completion. Use 'sequence_token'.",
        ),
        (
            corrected and args.use_vllm and args.vllm_importance_sampling_correction,
            "sampler_correction would be applied on top of TRL's own correction for vLLM. Remove it and set "
            "vllm_importance_sampling_mode, or set vllm_importance_sampling_correction=False.",
        ),
        (
            corrected and args.use_transformers_continuous_batching and not args.use_vllm,
            "sampler_correction needs the sampler's log-probs, and continuous batching returns none. Set "
            "use_transformers_continuous_batching=False.",
        ),
        (
            corrected and unbounded,
            "sampler_correction needs a bound: set vllm_importance_sampling_clip_max or "
            "vllm_importance_sampling_clip_min.",
        ),
    ]
    for applies, reason in refusals:
        if applies:
            raise ValueError(reason)
