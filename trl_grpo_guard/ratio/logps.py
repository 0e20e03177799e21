"""Compares a sampler's log-probs with a trainer's, token by token.

Tensors are (rows, tokens), and ρ = trainer / sampler. KL, k3, χ² and ESS are defined as in verl.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..monitor.records import Cause, GapDiagnosis
from ..objective.loss import turn_numbers
from ..stats.totals import Totals
from .rounding import EXACT_FLOOR, judge_by_size

# Histograms, unlike quantiles, can be summed over ranks. The first and last bins take the tails.
GAP_EDGES = np.logspace(-8, 2, 201)
RATIO_EDGES = np.linspace(-0.025, 2.025, 42)
_LARGEST_LOG_RATIO = 20.0
_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_PROBABILITY_EDGES = (0.0, 0.01, 0.1, 0.5, 0.9, 1.0)
_FEWEST_FOR_A_SHIFT = 8  # tokens


def compared(trainer: Tensor, sampler: Tensor, mask: Tensor) -> Tensor:
    """Return the mask of the tokens for which both log-probs are finite."""
    return mask & (trainer - sampler).isfinite()


def shifted_by_one(sampler: Tensor, mask: Tensor) -> dict[int, Tensor]:
    """Return, for the offsets -1 and 1, the sampler's log-prob that many places on. It is NaN where there is none."""
    padded = torch.nn.functional.pad(sampler.masked_fill(~mask, torch.nan), (1, 1), value=torch.nan)
    return {-1: padded[:, :-2], 1: padded[:, 2:]}


def ratio_totals(trainer: Tensor, sampler: Tensor, mask: Tensor) -> Totals:
    """Return the sums from which `ratio_metrics` is worked out. Nothing here waits for the device."""
    mask = compared(trainer, sampler, mask).flatten()
    exact = torch.float32 if trainer.device.type == "mps" else torch.float64
    log_ratio = torch.where(mask, (trainer.to(exact) - sampler.to(exact)).flatten(), 0.0)
    gap = log_ratio.abs()
    weight = mask.to(exact)
    bounded = log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    ratio = bounded.exp() * weight

    def histogram(values: Tensor, edges: np.ndarray) -> Tensor:
        bins = ((values - edges[0]) / (edges[1] - edges[0])).clamp(0, len(edges) - 2).long()
        return weight.new_zeros(len(edges) - 1).scatter_add_(0, bins, weight)

    sums = {
        "count": weight.sum(),
        "gap": gap.sum(),
        "log_ratio": log_ratio.sum(),
        "k3": (bounded.expm1() - bounded).sum(),
        "ratio": ratio.sum(),
        "squares": ratio.square().sum(),
        "gap_bins": histogram(gap.log10(), np.log10(GAP_EDGES)),
        "ratio_bins": histogram(ratio, RATIO_EDGES),
    }
    return Totals(sums, {"gap_max": gap.max()})


def ratio_metrics(totals: Mapping[str, Any]) -> dict[str, float]:
    """Return the ratio's metrics from `ratio_totals`, summed over a step. There are none without a token."""
    count = totals["count"]
    if not count:
        return {}
    metrics = {
        "sampler_gap": totals["gap"] / count,
        "sampler_gap_max": totals["gap_max"],
        "kl": -totals["log_ratio"] / count,
        "k3": totals["k3"] / count,
        "chi2": totals["squares"] / count - 1,
        "ess": totals["ratio"] ** 2 / (totals["squares"] * count),
    }
    below = np.cumsum(totals["gap_bins"])
    for name, quantile in _QUANTILES.items():
        index = int(np.searchsorted(below, quantile * count))
        middle = np.sqrt(GAP_EDGES[index] * GAP_EDGES[index + 1]) if index else 0.0
        metrics[f"sampler_gap_{name}"] = min(middle, totals["gap_max"])
    return {name: float(value) for name, value in metrics.items()}


@dataclass(frozen=True)
class RatioAudit:
    """How far a sampler and a trainer disagree. A gap is the mean of |log ρ|.

    Attributes:
        tokens: How many were compared. Masked and non-finite ones are not.
        kl: E[−log ρ].
        k3: E[ρ − log ρ − 1].
        chi2: E[ρ²] − 1.
        ess: E[ρ]² / E[ρ²], which is 1 when they agree.
        by_position: The gap over ranges of positions, such as `"4-7"`.
        by_probability: The gap over ranges of the sampler's probability.
        by_turn: The gap in each unbroken run of unmasked tokens, from `"1"`.
        worst: (row, position) of the tokens with the largest gap, worst first.
    """

    tokens: int
    gap: float
    gap_max: float
    gap_p50: float
    gap_p90: float
    gap_p99: float
    kl: float
    k3: float
    chi2: float
    ess: float
    by_position: dict[str, float]
    by_probability: dict[str, float]
    by_turn: dict[str, float]
    worst: list[tuple[int, int]]


def _as_tensors(trainer_logps: Any, sampler_logps: Any, mask: Any) -> tuple[Tensor, Tensor, Tensor]:
    trainer, sampler = (torch.as_tensor(logps).detach().cpu().double() for logps in (trainer_logps, sampler_logps))
    mask = torch.ones_like(trainer).bool() if mask is None else torch.as_tensor(mask).cpu().bool()
    if trainer.dim() != 2 or not trainer.shape == sampler.shape == mask.shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (trainer, sampler, mask))
        raise ValueError(f"trainer_logps, sampler_logps and mask must share one (rows, tokens) shape, not {shapes}.")
    return trainer, sampler, mask


def audit_ratio(trainer_logps: Tensor, sampler_logps: Tensor, mask: Tensor | None = None) -> RatioAudit:
    """Audit the log-probs of the sampled tokens, from any training loop.

    Args:
        trainer_logps: (rows, tokens), scored with the weights that sampled.
        sampler_logps: (rows, tokens), as the sampler reported them. NaN marks one that is unknown.
        mask: (rows, tokens), non-zero on the tokens that are trained. By default all are.
    """
    trainer, sampler, mask = _as_tensors(trainer_logps, sampler_logps, mask)
    valid = compared(trainer, sampler, mask)
    if not valid.any():
        raise ValueError("No token can be compared: each is masked, or has a log-prob that is not finite.")
    metrics = ratio_metrics(ratio_totals(trainer, sampler, mask).read())
    gaps = (trainer - sampler).abs()[valid].numpy()
    rows, positions = np.nonzero(valid.numpy())

    def gap_by(bins: np.ndarray, label: Callable[[int], str]) -> dict[str, float]:
        return {label(int(index)): float(gaps[bins == index].mean()) for index in np.unique(bins)}

    turns = turn_numbers(mask).numpy()
    octaves = np.frexp(positions)[1]  # 0, 1, 2-3, 4-7 and so on
    edges = _PROBABILITY_EDGES
    probability_bins = np.digitize(sampler[valid].exp(), edges[1:-1])
    p50, p90, p99 = np.quantile(gaps, list(_QUANTILES.values())).tolist()
    return RatioAudit(
        tokens=len(gaps),
        gap=metrics["sampler_gap"],
        gap_max=metrics["sampler_gap_max"],
        gap_p50=p50,
        gap_p90=p90,
        gap_p99=p99,
        kl=metrics["kl"],
        k3=metrics["k3"],
        chi2=metrics["chi2"],
        ess=metrics["ess"],
        by_position=gap_by(octaves, lambda n: f"{2 ** (n - 1)}-{2**n - 1}" if n > 1 else str(n)),
        by_probability=gap_by(probability_bins, lambda n: f"{edges[n]}-{edges[n + 1]}"),
        by_turn=gap_by(turns[rows, positions], str),
        worst=[(int(rows[i]), int(positions[i])) for i in np.argsort(-gaps, kind="stable")[:8]],
    )


def diagnose_logps(trainer_logps: Any, sampler_logps: Any, mask: Any) -> tuple[GapDiagnosis | None, dict[str, float]]:
    """Return what the log-probs show with no model to experiment on, and the ratio's metrics, if any token compares."""
    if trainer_logps is None or sampler_logps is None:
        raise ValueError("trainer_logps and sampler_logps are compared with each other, so give both.")
    trainer, sampler, mask = _as_tensors(trainer_logps, sampler_logps, mask)
    metrics = ratio_metrics(ratio_totals(trainer, sampler, mask).read())
    if not metrics:
        return None, {}
    gap = metrics["sampler_gap"]
    if gap <= EXACT_FLOOR:
        return GapDiagnosis(gap, gap, EXACT_FLOOR, [], []), metrics
    tokens = int(compared(trainer, sampler, mask).sum())
    diagnosis = judge_by_size(gap, "there is no model to experiment on", signed=metrics["kl"], tokens=tokens)
    for offset, shifted in shifted_by_one(sampler, mask).items():
        gaps = (trainer - shifted).abs()[compared(trainer, shifted, mask)]
        remaining = float(gaps.mean())
        if len(gaps) >= _FEWEST_FOR_A_SHIFT and remaining < 0.4 * gap:
            cause = Cause("ratio.token_shift", gap - remaining, {"offset": offset})
            return replace(diagnosis, remaining=remaining, causes=[cause], not_run=""), metrics
    return diagnosis, metrics
