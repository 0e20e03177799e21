"""The objective's metrics, from a step's sums over all ranks."""

import math
from typing import Any

import numpy as np

from .levels import GRANULARITIES


def objective_metrics(totals: dict[str, Any]) -> dict[str, float]:
    tokens = totals.get("tokens", 0)
    if not tokens:
        return {}
    metrics = {"policy/approx_kl": totals.get("policy/approx_kl", 0.0) / tokens}
    for level in GRANULARITIES:
        metrics[f"policy/{level}/spread"] = math.sqrt(totals.get(f"policy/{level}/squares", 0.0) / tokens)
        metrics[f"policy/{level}/clipped"] = totals.get(f"policy/{level}/clipped", 0.0) / tokens
    if "kl/sum" in totals:
        metrics |= {"kl/value": totals["kl/sum"] / tokens, "kl/max": totals["kl/token_max"]}
    if "kl/clamped" in totals:
        metrics["kl/clamped"] = totals["kl/clamped"] / tokens
    if "correction/weights" in totals:
        weights, squares = totals["correction/weights"], totals["correction/squares"]
        metrics["correction/kept"] = weights / tokens
        metrics["correction/ess"] = weights**2 / (squares * tokens) if squares else 0.0
        halves = kept_by_half(totals["correction/rows_by_length"], totals["correction/kept_by_length"])
        metrics["correction/kept_short"], metrics["correction/kept_long"] = halves
    return metrics


def kept_by_half(rows: np.ndarray, kept: np.ndarray) -> tuple[float, float]:
    """The mean weight of the shorter half of the rows, and of the longer half, from sums by length."""
    half = rows.sum() / 2
    short = np.clip(half - (rows.cumsum() - rows), 0, rows) / np.maximum(rows, 1)
    return float(kept @ short / half), float(kept @ (1 - short) / half)
