"""What a row audit says, as plain data for the terminal, the page and JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.stats import betabinom, binomtest

from ..monitor.records import RunFacts
from ..monitor.rollouts import moments
from .rows import EXAMPLES, STATUSES, TIED, TOO_EASY, TOO_HARD, UNSCORED, USEFUL, Graded, RowTally

_MOST_TASKS, _MOST_ROWS_NAMED = 200, 200
_WORTH_ADVICE = 0.2


@dataclass(frozen=True)
class Setting:
    """What is known beside the sampled rows.

    Attributes:
        dataset_rows: `None` for a stream, or where an environment makes the tasks.
        prompt_keys: A hash of each prompt in the dataset, where all could be read.
    """

    dataset_rows: int | None
    planned_groups: int | None
    solution_column: str | None
    prompt_keys: np.ndarray | None


def summarize(graded: Graded, tally: RowTally, facts: RunFacts, setting: Setting) -> dict[str, Any]:
    rows, status = graded.rows, graded.status
    status_of = dict(zip(rows["row"].tolist(), status, strict=True))
    rates, size = graded.pass_rate, facts.group_size or 1
    bins = min(size, 16)
    return {
        "rows": len(rows),
        "dataset_rows": setting.dataset_rows,
        "group_size": size,
        "pass_mark": graded.pass_mark,
        "pass_mark_is_given": facts.settings.success_is_defined,
        "shares": _shares(status),
        "useful_without_a_pass": int(((status == USEFUL) & (rates == 0)).sum()),
        "tasks": _by_task(graded, tally.tasks) if facts.settings.task_column else [],
        "task_count": len(tally.tasks) if facts.settings.task_column else 0,
        "pass_rates": np.bincount(np.rint(rates[np.isfinite(rates)] * bins).astype(int), minlength=bins + 1).tolist(),
        "examples": {
            name: [
                {key: value for key, value in example.items() if key != "kind"}
                for example in tally.examples
                if status_of[example["row"]] == name
            ][:EXAMPLES]
            for name in STATUSES
        },
        "waste": _waste(graded, setting.planned_groups),
        "advice": _advice(graded, facts, setting.solution_column),
        "lengths": _lengths(rows[rows["sampled"]], facts.max_completion_length),
        "prompts": _prompts(graded, facts, setting),
        "rewards": _advantage_shares(graded, facts),
        "opposed": _opposed(graded, facts),
    }


def _shares(status: np.ndarray) -> dict[str, dict[str, float]]:
    shares = {}
    for name in STATUSES:
        count = int((status == name).sum())
        low, high = binomtest(count, len(status)).proportion_ci(method="wilson")
        shares[name] = {"rows": count, "share": count / len(status), "low": low, "high": high}
    return shares


def _by_task(graded: Graded, tasks: Mapping[str, int]) -> list[dict[str, Any]]:
    """The largest first."""
    names, of_row = list(tasks), graded.rows["task"]
    counts = np.bincount(of_row)
    return [
        {"task": names[task], "rows": int(counts[task]), "shares": _shares(graded.status[of_row == task])}
        for task in sorted(range(len(names)), key=lambda task: (-counts[task], names[task]))[:_MOST_TASKS]
    ]


def _waste(graded: Graded, planned_groups: int | None) -> dict[str, Any]:
    tokens, dead = graded.rows["lengths"].sum(axis=1), graded.status != USEFUL
    size = graded.total.shape[1]
    return {
        "groups": float(dead.mean()),
        "tokens": float(tokens[dead].sum() / max(tokens.sum(), 1)),
        "planned_rollouts": planned_groups and planned_groups * size,
        "wasted_rollouts": planned_groups and round(planned_groups * size * dead.mean()),
        "wasted_tokens": planned_groups and round(planned_groups * tokens[dead].sum() / len(tokens)),
    }


def _advice(graded: Graded, facts: RunFacts, solution_column: str | None) -> list[str]:
    status, settings, size = graded.status, facts.settings, graded.total.shape[1]
    share = {name: float(np.mean(status == name)) for name in STATUSES}
    advice = []
    failing = graded.rows["truncated"][graded.rows["sampled"] & (graded.pass_rate == 0)]
    if failing.size and failing.mean() >= _WORTH_ADVICE and len(failing) >= len(status) / 10:
        advice.append(
            f"A longer cap: in rows that never pass, {failing.mean():.0%} of rollouts are cut off. Raise "
            "max_completion_length. That will not help if they ramble on where a short answer is wanted."
        )
    if share[USEFUL] and 1 - share[USEFUL] >= _WORTH_ADVICE and not settings.group_routing:
        advice.append(
            f"Routing: group_routing=True leaves out the {1 - share[USEFUL]:.0%} of groups with no signal, and passes "
            "over their rows when they come again."
        )
    if (gain := min(_gain_from_twice_the_group(graded.passed), 1 - share[USEFUL])) >= 0.05:
        advice.append(
            f"More generations: with num_generations={2 * size}, about {gain:.0%} more of the rows would have both a "
            "pass and a failure, at twice the cost."
        )
    if share[TOO_HARD] + share[TIED] >= _WORTH_ADVICE and not settings.hint_column:
        column = f"={solution_column!r}" if solution_column else ""
        advice.append(
            f"Hints: {share[TOO_HARD] + share[TIED]:.0%} of rows tie short of a pass. With routing, "
            f"hint_column{column} starts them from part of a worked solution."
        )
    if share[TOO_EASY] >= 0.5:
        advice.append(f"Harder rows: the model already passes {share[TOO_EASY]:.0%} of these every time.")
    if share[UNSCORED] >= _WORTH_ADVICE:
        advice.append(f"Scores: {share[UNSCORED]:.0%} of rows got none. Mend the reward, or remove those rows.")
    return advice


def _gain_from_twice_the_group(passed: np.ndarray) -> float:
    """The fall in the share of groups that tie, with rows' chances of a pass as Beta(a, b), fitted by moments."""
    rates, size = passed[np.isfinite(passed).all(axis=1)].mean(axis=1), passed.shape[1]
    if not rates.size or not 0 < (mean := float(rates.mean())) < 1:
        return 0.0
    alike = float(np.clip((size * rates.var() / (mean * (1 - mean)) - 1) / (size - 1), 1e-3, 1 - 1e-6))
    a, b = np.array([mean, 1 - mean]) * (1 / alike - 1)
    now, then = (betabinom.pmf([0, count], count, a, b).sum() for count in (size, 2 * size))
    return float(now - then)


def _lengths(rows: np.ndarray, cap: int | None) -> dict[str, Any] | None:
    if not len(rows):
        return None
    lengths = rows["lengths"].ravel()
    end = max(cap or 0, int(lengths.max()), 1)
    width = math.ceil(end / 16)
    return {
        "cap": cap,
        "median": int(np.median(lengths)),
        "p90": int(np.quantile(lengths, 0.9)),
        "longest": int(lengths.max()),
        "truncated": float(rows["truncated"].mean()),
        "bin_width": width,
        "counts": np.bincount(np.maximum(lengths - 1, 0) // width, minlength=math.ceil(end / width)).tolist(),
    }


def _prompts(graded: Graded, facts: RunFacts, setting: Setting) -> dict[str, Any]:
    rows = graded.rows
    keys = rows["prompt_key"] if setting.prompt_keys is None else setting.prompt_keys
    is_copy = np.ones(len(keys), bool)
    is_copy[np.unique(keys, return_index=True)[1]] = False
    is_copy &= keys != 0  # An environment's placeholder has no key.
    context, lengths = facts.context_length or math.inf, rows["prompt_length"]
    too_long = graded.too_long(facts.context_length)
    no_room = ~too_long & (lengths + (facts.max_completion_length or 0) > context)
    return {
        "longest": int(lengths.max()),
        "context": facts.context_length,
        "compared": len(keys),
        "duplicates": _named(rows["row"][is_copy] if setting.prompt_keys is None else np.flatnonzero(is_copy)),
        "too_long": _named(rows["row"][too_long]),
        "no_room": _named(rows["row"][no_room]),
        "hold_their_answer": _named(rows["row"][rows["holds_answer"]]) if setting.solution_column else None,
        "hold_another_answer": int(rows["holds_other_answer"].sum()),
    }


def _named(rows: Sequence[int] | np.ndarray) -> dict[str, Any]:
    return {"count": len(rows), "rows": [int(row) for row in rows[:_MOST_ROWS_NAMED]]}


def _contributions(graded: Graded, facts: RunFacts) -> np.ndarray:
    """(rows, rollouts, F): each weighted reward less its group's mean. In a sum, as in TRL, None counts as 0."""
    rewards = graded.rows["rewards"].astype(float)
    if facts.objective.multi_objective_aggregation == "normalize_then_sum":
        _, mean, std = moments(rewards)
        return np.nan_to_num((rewards - mean[:, None]) / (std[:, None] + 1e-4)) * facts.reward_weights
    rewards = np.where(np.isfinite(graded.total)[..., None], np.nan_to_num(rewards), np.nan) * facts.reward_weights
    return np.nan_to_num(rewards - moments(rewards)[1][:, None]).round(9)


def _advantage_shares(graded: Graded, facts: RunFacts) -> list[dict[str, Any]]:
    """Of the summed size of all rewards' parts in the advantages, scaled as the run scales them."""
    if len(facts.reward_names) < 2:
        return []
    parts, objective = _contributions(graded, facts), facts.objective
    if objective.scale_rewards == "group" and objective.multi_objective_aggregation == "sum_then_normalize":
        std = np.nan_to_num(moments(graded.total)[2])
        parts = (
            parts * np.where(graded.rows["live"] | (not graded.rows["live"].any()), 1 / (std + 1e-4), 0)[:, None, None]
        )
    sizes = np.abs(parts).sum(axis=(0, 1))
    means = moments(graded.rows["rewards"].astype(float).reshape(-1, len(sizes)), axis=0)[1]
    return [
        {"name": name, "weight": weight, "mean": float(mean), "share": float(size / (sizes.sum() or 1))}
        for name, weight, mean, size in zip(facts.reward_names, facts.reward_weights, means, sizes, strict=True)
    ]


def _opposed(graded: Graded, facts: RunFacts) -> list[dict[str, Any]]:
    """Pairs whose parts correlate below −0.3 within the groups where both vary, by three standard errors."""
    parts, pairs = _contributions(graded, facts), []
    for first, second in combinations(range(parts.shape[2]), 2):
        both = parts[parts[..., first].any(axis=1) & parts[..., second].any(axis=1)]
        if len(both):
            ours, theirs = both[..., first].ravel(), both[..., second].ravel()
            correlation = float(ours @ theirs / np.sqrt((ours @ ours) * (theirs @ theirs)))
            if correlation < -max(0.3, 3 / math.sqrt(len(both) * (parts.shape[1] - 1))):
                names = [facts.reward_names[first], facts.reward_names[second]]
                pairs.append({"rewards": names, "correlation": correlation, "groups": len(both)})
    return pairs
