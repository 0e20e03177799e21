"""Reads the sums that the loss made in a step: its metrics, its evidence, and the next β. It needs no torch."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..monitor import keys
from ..monitor.history import History
from ..monitor.records import KLEvidence, LossEvidence, Objective
from ..settings import RunSettings

LENGTH_BINS = 64  # Quarter octaves, so up to 65,536 tokens.

GRANULARITIES = ("token", "turn", "sequence")

BETA_FACTOR = 1.5
_EARNED_STEPS = 20


def level_without_effect(objective: Objective) -> tuple[str, str] | None:
    """Return a message and its fix if the ratio's level is moot: with one update to a batch, every ratio is 1."""
    level = objective.importance_sampling_level
    if level == "token" or objective.reuses_batches:
        return None
    iterations = objective.gradient_accumulation_steps // objective.steps_per_generation + 1
    if level == "turn":
        narrow = "a clip range that suits a turn, such as epsilon=0.05"
    else:
        narrow = "for GSPO as published loss_type='grpo', epsilon=3e-4 and epsilon_high=4e-4"
    return (
        f"importance_sampling_level={level!r} changes nothing in this run.",
        f"set num_iterations={iterations} or more, so that a batch gets a second update, and {narrow}.",
    )


def kept_by_half(rows: np.ndarray, kept: np.ndarray) -> tuple[float, float]:
    """Return the mean correction weight of the shorter half of the rows and of the longer, from sums by length."""
    half = rows.sum() / 2
    short = np.clip(half - (rows.cumsum() - rows), 0, rows) / np.maximum(rows, 1)
    return float(kept @ short / half), float(kept @ (1 - short) / half)


def objective_metrics(totals: dict[str, Any]) -> dict[str, float]:
    """Return the metrics of a step, from its sums over all ranks."""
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
    """Return what the checks need of a step's loss, from its sums over all ranks. None where no token was trained."""
    tokens = totals.get("tokens", 0)
    if not tokens:
        return None
    kl = None
    if "kl/sum" in totals:
        value, bulk, excess = (totals[f"kl/{name}"] / tokens for name in ("sum", "bulk", "spike_sum"))
        kl = KLEvidence(value, bulk, excess, int(totals["kl/spikes"]), totals["kl/largest"], beta)
    correction = None
    if "correction/weights" in totals:
        correction = totals["correction/rows_by_length"], totals["correction/kept_by_length"]
    approx_kl = totals.get("policy/approx_kl", 0.0) / tokens
    clipped = totals.get("policy/token/clipped", 0.0) / tokens
    stops = int(totals["rows_with_stop"]), int(totals["rows_with_trained_stop"])
    return LossEvidence(int(tokens), approx_kl, clipped, kl, correction, filler, totals["with_advantage"] > 0, stops)


def kl_target(history: History) -> float:
    """Return the KL that β aims at. Unless the user gave it, it is raised to the KL that learning has needed."""
    settings = history.facts.settings
    if settings.kl_target_is_meant:
        return settings.kl_target
    return max(settings.kl_target, history.notes.get(keys.EARNED_KL, 0.0))


def steer(history: History, beta: float, kl: float | None, is_in_doubt: bool) -> float:
    """Return the next β, and keep in `history` the target that it aims at.

    Learning costs KL, and how much depends on the task. So a target that the user did not give follows the recent KL,
    and stands still while the run `is_in_doubt`. β then pulls back to where the run was last well, and no further.
    """
    settings = history.facts.settings
    follows = not (settings.kl_target_is_meant or is_in_doubt)
    if follows and history[keys.KL].count:
        history.notes[keys.EARNED_KL] = history[keys.KL].median(_EARNED_STEPS)
    return next_beta(beta, kl, replace(settings, kl_target=kl_target(history)), follows)


def next_beta(beta: float, kl: float | None, settings: RunSettings, target_follows: bool = False) -> float:
    """Raise β when the KL is over 1.5 × the target, and lower it when under half, as in PPO's adaptive penalty."""
    if kl is None or not math.isfinite(kl):
        return beta
    target = settings.kl_target
    if kl > 1.5 * target:
        beta *= BETA_FACTOR
    elif kl < 0.5 * target or target_follows:  # The KL never falls far under a target that follows it.
        beta /= BETA_FACTOR
    return min(max(beta, settings.beta_min), settings.beta_max)
