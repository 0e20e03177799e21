"""Reads what a sampler returned: its log-probs against a trainer's, its shape, and tokens that it did not choose.

Tensors are (rows, tokens), and ρ = trainer / sampler. KL, k3, χ² and ESS are defined as in verl.
"""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..monitor.errors import InputError
from ..monitor.records import Cause, GapDiagnosis
from ..monitor.rollouts import as_text
from ..monitor.text import quoted
from ..stats.totals import Totals
from .rounding import EXACT_FLOOR, judge_by_size

# Histograms, unlike quantiles, can be summed over ranks. The first and last bins take the tails.
GAP_EDGES = np.logspace(-8, 2, 201)
RATIO_EDGES = np.linspace(-0.025, 2.025, 42)
_LARGEST_LOG_RATIO = 20.0
_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_PROBABILITY_EDGES = (0.0, 0.01, 0.1, 0.5, 0.9, 1.0)
_FEWEST_FOR_A_SHIFT = 8  # tokens

_IMPROBABLE_LOGP = -2.3  # a probability of 0.1
_NAMES_FOR_ENV_MASK = {
    f"{word}_mask{plural}"
    for word in ("tool", "loss", "env", "environment", "completion", "response", "action", "assistant")
    for plural in ("", "s")
}


def compared(trainer: Tensor, sampler: Tensor, mask: Tensor) -> Tensor:
    """Return the mask of the tokens for which both log-probs are finite."""
    return mask & (trainer - sampler).isfinite()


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

    turns = (np.diff(mask.numpy().astype(int), axis=1, prepend=0) == 1).cumsum(axis=1)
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
    padded = torch.nn.functional.pad(sampler.masked_fill(~mask, torch.nan), (1, 1), value=torch.nan)
    for offset, shifted in ((-1, padded[:, :-2]), (1, padded[:, 2:])):
        gaps = (trainer - shifted).abs()[compared(trainer, shifted, mask)]
        remaining = float(gaps.mean())
        if len(gaps) >= _FEWEST_FOR_A_SHIFT and remaining < 0.4 * gap:
            cause = Cause("ratio.token_shift", gap - remaining, {"offset": offset})
            return replace(diagnosis, remaining=remaining, causes=[cause], not_run=""), metrics
    return diagnosis, metrics


def validate_rollout(output: Any, rows: int) -> None:
    """Raise `ValueError`, naming the field and the row, when `rollout_func` returned the wrong shape."""
    if not isinstance(output, Mapping):
        raise InputError(f"rollout_func must return a dict, not {type(output).__name__}.")
    for field in ("prompt_ids", "completion_ids", "logprobs", "env_mask"):
        if field not in output:  # TRL names a missing key itself.
            continue
        if output[field] is None and field in ("logprobs", "env_mask"):
            continue
        values = output[field]
        if _length(values) != rows:
            raise InputError(
                f"rollout_func returned {field} with {_describe(values, 'rows')}, for {rows} prompts. It needs one "
                "row for each prompt that it was given, repeats included."
            )
        completions = None if field.endswith("_ids") else output.get("completion_ids")
        for row, entries in enumerate(values):
            problem = _row_problem(field, entries, None if completions is None else len(completions[row]))
            if problem:
                raise InputError(f"rollout_func returned a bad {field} in row {row}: {problem}.")
    for field, values in output.items():
        if isinstance(values, list) and len(values) != rows:
            raise InputError(f"rollout_func returned {field} with {len(values)} rows, for {rows} prompts.")


def _length(values: Any) -> int | None:
    """Return the length of a list or an array, and None for anything else."""
    if isinstance(values, str | Mapping):
        return None
    try:
        return len(values)
    except TypeError:
        return None


def _describe(values: Any, unit: str) -> str:
    return f"a {type(values).__name__} in place of a list" if _length(values) is None else f"{len(values)} {unit}"


def _row_problem(field: str, entries: Any, expected: int | None) -> str | None:
    if not _length(entries):
        return f"it has {_describe(entries, 'tokens')}"
    if expected is not None and len(entries) != expected:
        return f"it has {len(entries)} values, and completion_ids has {expected}"
    entries = as_list(entries)
    kind, noun = (numbers.Integral, "token id") if field.endswith("_ids") else (numbers.Real, "number")
    one_of_each_type = {type(entry): entry for entry in entries}.values()
    for entry in one_of_each_type:
        is_scalar = isinstance(entry, kind) or getattr(entry, "ndim", None) == 0
        if not is_scalar and not (entry is None and field == "logprobs"):
            return f"it must hold one {noun} a token, not {quoted(entry, 60)}"
    if field == "env_mask" and not all(entry in (0, 1) for entry in entries):
        return "it must hold 1 for the model's tokens and 0 for all others"
    return None


def as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def trailing_padding(ids: list[int], logps: Sequence[Any] | None, pad_id: int, stop_ids: Collection[int]) -> int:
    """Return how many pad or stop tokens were left on after a completion's end. One that was sampled is not counted."""
    filler = ids[-1] if ids[-1] in stop_ids else pad_id
    end = len(ids)
    while end and ids[end - 1] == filler:
        end -= 1
    has_stopped = end > 0 and ids[end - 1] in stop_ids
    if filler in stop_ids and not has_stopped and end < len(ids):
        end += 1  # The first of them is the real end-of-sequence token.
        has_stopped = True
    count = len(ids) - end
    has_zero_logps = logps is not None and not any(logps[end:]) and any(logps[:end])
    # Any one of these signs could be the model's own doing.
    signs = [has_stopped, has_zero_logps, count > 1]
    return count if sum(signs) >= 2 else 0


def unmasked_replies(
    extra_fields: Mapping[str, Any], completion_ids: Sequence[list[int]], logps: Sequence[list[Any]] | None
) -> list[list[int]]:
    """For each row of a rollout with no `env_mask`, the positions that its own data shows the model did not write."""
    for name, rows in extra_fields.items():
        excluded = _zeros_of_mask(name, rows, completion_ids)
        if excluded is None:
            continue
        # A mask that only serves a reward function excludes tokens that were really sampled.
        were_not_sampled = logps and not any(logps[row][i] for row, zeros in enumerate(excluded) for i in zeros)
        if were_not_sampled or name in _NAMES_FOR_ENV_MASK:
            return excluded
    runs = [_placeholder_runs(row) for row in logps or [[] for _ in completion_ids]]
    # A sampler that fails to score does so anywhere, while a template opens every reply with the same token.
    openings = Counter(ids[run[0]] for ids, row in zip(completion_ids, runs, strict=True) for run in row)
    if max(openings.values(), default=0) < max(2, 0.75 * openings.total()):
        return [[] for _ in runs]
    return [[index for run in row for index in run] for row in runs]


def _zeros_of_mask(name: str, rows: Any, completion_ids: Sequence[list[int]]) -> list[list[int]] | None:
    """If this field is a mask over the completions and has any zeros, return their positions in each row."""
    if "mask" not in name or _length(rows) != len(completion_ids):
        return None
    if any(_length(row) != len(ids) for row, ids in zip(rows, completion_ids, strict=True)):
        return None
    zeros = [[index for index, value in enumerate(as_list(row)) if value == 0] for row in rows]
    return zeros if any(zeros) else None


def _placeholder_runs(logps: list[Any]) -> list[list[int]]:
    """Return the runs, after the first token, of one value that no sampler reports: None, NaN, above 0 or far below."""
    values = [math.inf if logp is None or logp != logp else logp for logp in logps]
    runs = [(value, list(places)) for value, places in groupby(range(len(values)), key=values.__getitem__)]
    return [run for value, run in runs if len(run) > 1 and run[0] > 0 and not -30 < value <= 0]


def filler_tokens(sampler_logps: Tensor, mask: Tensor) -> Tensor:
    """Mark the trained tokens whose log-prob is exactly 0, which is how rollout code fills in what it did not sample.

    A lone 0 at either end is what log-probs that are off by one look like, so it does not count.
    """
    zero = (sampler_logps == 0) & mask
    inside, in_run = torch.zeros_like(zero), torch.zeros_like(zero)
    inside[:, 1:-1] = mask[:, :-2] & mask[:, 2:]
    in_run[:, 1:] |= zero[:, :-1]
    in_run[:, :-1] |= zero[:, 1:]
    return zero & (inside | in_run)


def filler_totals(trainer_logps: Tensor, filler: Tensor) -> dict[str, Tensor]:
    return {
        "filler/count": filler.sum(),
        "filler/gap": torch.where(filler, -trainer_logps, 0.0).sum(),
        "filler/improbable": (filler & (trainer_logps < _IMPROBABLE_LOGP)).sum(),
    }


def foreign_filler(totals: Mapping[str, Any]) -> tuple[int, float] | None:
    """If the filler tokens were not the model's, return their count and the trainer's mean log-prob of them.

    A truncating sampler also reports 0, but only for a token that is likely.
    """
    count, others = totals.get("filler/count", 0), totals.get("sampled/count", 0)
    if not count or not others:
        return None
    stands_out = totals["filler/gap"] / count > 2 * totals["sampled/gap"] / others
    is_foreign = stands_out and totals["filler/improbable"] >= 0.25 * count
    return (int(count), -totals["filler/gap"] / count) if is_foreign else None


def question_of(prompt: Any) -> str:
    """Return the part of a prompt that survives any template: its last message, with no spaces."""
    text = prompt if isinstance(prompt, str) else as_text(prompt[-1:]).partition(": ")[2]
    return "".join(text.split())


def is_of_another_row(decoded: str, own: str, questions: Collection[str]) -> bool:
    """Return whether a prompt asks another row's question. One that was only rewritten holds its own, or none."""
    text = "".join(decoded.split())
    if own in text:  # A short question may be there only as a part of a longer one.
        return any(len(other) > len(own) and own in other and other in text for other in questions)
    return any(other and other not in own and other in text for other in questions)
