"""Importance weights for a sampler that is not the trainer. Tensors are (rows, tokens)."""

import math

import torch
from torch import Tensor

from .length_bins import LENGTH_BINS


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
    low, high = 0.0 if low is None else low, math.inf if high is None else high
    if mode.endswith("truncate"):
        return weights.clamp(low, high)
    return torch.where((weights < low) | (weights > high), 0.0, weights)


def correction_totals(weights: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Sums of the weights, and of each row's mean weight by its length."""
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
