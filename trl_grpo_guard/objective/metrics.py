"""The objective's metrics and evidence, from a step's sums over all ranks."""

import math
from typing import Any

from ..monitor.records import KLEvidence, LossEvidence
from .length_bins import kept_by_half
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
        metrics |= {"kl/value": totals["kl/sum"] / tokens, "kl/max": totals["kl/largest"]}
    if "kl/clamped" in totals:
        metrics["kl/clamped"] = totals["kl/clamped"] / tokens
    if "correction/weights" in totals:
        weights, squares = totals["correction/weights"], totals["correction/squares"]
        metrics["correction/kept"] = weights / tokens
        metrics["correction/ess"] = weights**2 / (squares * tokens) if squares else 0.0
        halves = kept_by_half(totals["correction/rows_by_length"], totals["correction/kept_by_length"])
        metrics["correction/kept_short"], metrics["correction/kept_long"] = halves
    return metrics


def loss_evidence(totals: dict[str, Any], beta: float, filler: tuple[int, float] | None) -> LossEvidence | None:
    if not (tokens := totals.get("tokens", 0)):
        return None
    kl = correction = None
    if "kl/sum" in totals:
        value, bulk, excess = (totals[f"kl/{name}"] / tokens for name in ("sum", "bulk", "spike_sum"))
        kl = KLEvidence(value, bulk, excess, int(totals["kl/spikes"]), totals["kl/largest"], beta)
    if "correction/weights" in totals:
        correction = totals["correction/rows_by_length"], totals["correction/kept_by_length"]
    approx_kl, clipped = (totals.get(f"policy/{name}", 0.0) / tokens for name in ("approx_kl", "token/clipped"))
    stops = int(totals["rows_with_stop"]), int(totals["rows_with_trained_stop"])
    return LossEvidence(int(tokens), approx_kl, clipped, kl, correction, filler, totals["with_advantage"] > 0, stops)
