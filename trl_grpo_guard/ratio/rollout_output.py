"""Looks at what rollout code returned: its shape, tokens that the model did not choose, and prompts of other rows."""

import math
import numbers
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..monitor.errors import InputError
from ..monitor.rollouts import as_text
from ..monitor.text import quoted

_IMPROBABLE_LOGP = -2.3  # a probability of 0.1
_NAMES_FOR_ENV_MASK = {
    f"{word}_mask{plural}"
    for word in ("tool", "loss", "env", "environment", "completion", "response", "action", "assistant")
    for plural in ("", "s")
}


def validate_rollout(output: Any, rows: int) -> None:
    """Raise `InputError`, naming the field and the row, when `rollout_func` returned the wrong shape."""
    if not isinstance(output, Mapping):
        raise InputError(f"rollout_func must return a dict, not {type(output).__name__}.")
    for field in ("prompt_ids", "completion_ids", "logprobs", "env_mask"):
        if field not in output:  # TRL names a missing key itself.
            continue
        values = output[field]
        if values is None and field in ("logprobs", "env_mask"):
            continue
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
