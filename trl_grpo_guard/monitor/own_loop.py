"""Builds a record from plain lists, whose groups may differ in size."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..checks.metrics import rollout_means, rollout_metrics
from ..routing.groups import route_groups
from ..settings import RunSettings
from .logged import Logged, numbers_in
from .records import Evidence, RunFacts, StepRecord
from .rollouts import Rollouts, as_text
from .text import quoted


def record_from(
    facts: RunFacts,
    step: int,
    groups: tuple[Any, Any, Any, Any, Any],
    logps: tuple[Any, Any, Any],
    logs: Mapping[str, Any],
) -> tuple[StepRecord, dict[str, float]]:
    """Of the arguments of `Watch.step`: the record, and the row that a trainer would log."""
    record, row = StepRecord(step, False, {}, None, facts), numbers_in(logs)
    if groups[0] is not None:
        record.rollouts = rollouts_from_groups(*groups, facts.settings)
        record.metrics |= rollout_metrics(record.rollouts, facts)
        row = rollout_means(record.rollouts, facts).as_row() | row
    elif any(given is not None for given in groups):
        raise ValueError("prompts, completions, lengths and truncated describe rewards, so give rewards too.")
    record.logged = Logged.from_row(row, steps=1)
    if logps[0] is not None or logps[1] is not None:
        from ..ratio.tokens import diagnose_logps

        record.diagnosis, ratio_metrics = diagnose_logps(*logps)
        record.metrics |= {f"ratio/{name}": value for name, value in ratio_metrics.items()}
        record.logged = replace(record.logged, sampler_gap=ratio_metrics.get("sampler_gap"))
    given = {Evidence.ROLLOUTS: record.rollouts, Evidence.LOG_PROBS: record.diagnosis}
    facts.evidence |= {evidence for evidence, value in given.items() if value is not None}
    return record, row


def rollouts_from_groups(
    rewards: Any,
    prompts: Sequence[Any] | None,
    completions: Sequence[Sequence[Any]] | None,
    lengths: Any,
    truncated: Any,
    settings: RunSettings,
) -> Rollouts:
    """`prompts` has one entry for each group. The others have a list for each group, or are `None`."""
    sizes = _sizes("rewards", rewards)
    if not sizes or not all(sizes):
        raise ValueError("rewards needs at least one group, and a reward in every group.")
    for name, given in (("completions", completions), ("lengths", lengths), ("truncated", truncated)):
        if given is not None and _sizes(name, given) != sizes:
            raise ValueError(f"{name} has groups of {_sizes(name, given)}, and rewards has groups of {sizes}.")
    if prompts is not None and (isinstance(prompts, str) or len(prompts) != len(sizes)):
        raise ValueError(f"prompts needs one entry for each of the {len(sizes)} groups.")

    present = np.arange(max(sizes)) < np.array(sizes)[:, None]
    non_finite = present & ~np.isfinite(_table("rewards", rewards, present, none_as=0.0))
    total = np.where(non_finite, np.nan, _table("rewards", rewards, present))
    texts = [list(group) for group in completions] if completions is not None else [[""] * size for size in sizes]
    hashes = None if completions is None else [list(map(_hash, group)) for group in texts]
    steps_vary = np.zeros(len(sizes), bool)
    return Rollouts(
        present=present,
        rewards=total[..., None],
        total=total,
        score=total,
        behaviors=np.zeros((*present.shape, 0)),
        lengths=_table("lengths", lengths, present),
        truncated=_table("truncated", truncated, present) > 0,
        prompts=[prompt for prompt in ([""] * len(sizes) if prompts is None else prompts) for _ in range(max(sizes))],
        completions=[text for group in texts for text in group + [""] * (max(sizes) - len(group))],
        routes=route_groups(total, total, steps_vary, settings),
        kinds=np.full(len(sizes), "fresh", object),
        tasks=[""] * len(sizes),
        non_finite=non_finite[..., None],
        steps_vary=steps_vary,
        prompt_hashes=np.where(present, 0.0, np.nan),
        completion_hashes=_table("completions", hashes, present),
        knows_truncation=truncated is not None,
    )


def _hash(completion: Any) -> int:
    if not isinstance(completion, str) and not all(isinstance(message, dict) for message in completion):
        raise ValueError(f"completions must be text or lists of messages, not {quoted(completion, 80)}.")
    return zlib.crc32(as_text(completion).encode(errors="replace"))


def _sizes(name: str, groups: Any) -> list[int]:
    try:
        if not any(isinstance(group, str) for group in groups):
            return [len(group) for group in groups]
    except TypeError:
        pass
    raise ValueError(f"{name} needs a list for each group, such as [[1, 0, 0], [0, 1]], not {quoted(groups, 80)}.")


def _table(name: str, groups: Any, present: np.ndarray, none_as: float = math.nan) -> np.ndarray:
    table = np.full(present.shape, np.nan)
    if groups is not None:
        rows = groups.tolist() if hasattr(groups, "tolist") else groups
        try:
            table[present] = [none_as if value is None else float(value) for group in rows for value in group]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold one number for each rollout: {error}.") from error
    return table
