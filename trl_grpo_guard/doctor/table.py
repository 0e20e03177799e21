"""The table of a row audit, and its summary as plain data. It keeps numbers for each row, and a few examples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
from scipy.stats import betabinom, binomtest

from ..monitor.records import RunFacts
from ..monitor.rollouts import Rollouts, moments
from ..objective.advantages import STD_EPSILON
from ..routing.groups import success_column, weighted_total
from .sampling import RowFacts, TrainingRows, has_signal

STATUSES = ("useful", "too easy", "too hard", "tied", "unscored")
_EXAMPLES = 3  # of each status
_KINDS_OF_EXAMPLE = 24
_MOST_TASKS = 200
_MOST_ROWS_NAMED = 200
_WORTH_ADVICE = 0.2  # of the rows


@dataclass(frozen=True)
class Table:
    """The audited rows, in the order of the dataset. NaN is unscored.

    Attributes:
        rows: The fields of `RowFacts`, and `status`, `pass_rate`, `reward_mean`, `reward_std` and `truncated`.
        rewards: (rows, rollouts, functions). `lengths`, `total` and `passed` are (rows, rollouts).
        pass_mark_is_relative: It is only the top of what these rollouts earned, so some pass whatever they are worth.
    """

    facts: RunFacts
    rows: pandas.DataFrame
    rewards: np.ndarray
    lengths: np.ndarray
    total: np.ndarray
    passed: np.ndarray
    pass_mark: float
    pass_mark_is_relative: bool
    examples: list[dict[str, Any]]

    @property
    def is_useful(self) -> np.ndarray:
        return (self.rows["status"] == "useful").to_numpy()

    @property
    def is_too_long(self) -> pandas.Series:
        return ~self.rows["sampled"] | (self.rows["prompt_length"] >= (self.facts.context_length or math.inf))

    def for_users(self) -> pandas.DataFrame:
        columns = ["row", "pass_rate", "reward_mean", "reward_std", "truncated", "status"]
        if self.facts.settings.task_column:
            columns.append("task")
        return self.rows[columns]


class TableBuilder:
    def __init__(self, facts: RunFacts) -> None:
        size = facts.group_size or 0
        self._facts = facts
        self._group_type = np.dtype(
            [
                ("has_signal", bool),
                ("prompt_length", np.int64),
                ("rewards", np.float32, (size, len(facts.reward_names))),
                ("lengths", np.int32, (size,)),
                ("truncated", float),
            ]
        )
        self._rows: list[RowFacts] = []
        self._groups: list[np.ndarray] = []
        self._examples: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: Sequence[RowFacts], rollouts: Rollouts | None) -> None:
        """`rollouts` starts with a group for each of the rows that was sampled."""
        groups = np.zeros(len(rows), self._group_type)
        groups["rewards"] = groups["truncated"] = np.nan
        groups["prompt_length"] = [row.prompt_length for row in rows]
        places = [place for place, row in enumerate(rows) if row.sampled]
        if rollouts is not None and rollouts.tokens is not None:
            count = len(places)
            groups["has_signal"][places] = has_signal(rollouts, self._facts)[:count]
            groups["prompt_length"][places] = rollouts.tokens.prompt_length[:count].max(axis=1)
            groups["rewards"][places] = rollouts.rewards[:count]
            groups["lengths"][places] = rollouts.lengths[:count]
            groups["truncated"][places] = rollouts.truncated[:count].mean(axis=1)
            means = moments(rollouts.score)[1]
            for group, place in enumerate(places):
                kind = "useful" if groups["has_signal"][place] else _rounded(means[group])
                self._keep_example(kind, rows[place].row, rollouts, group)
        self._rows += rows
        self._groups.append(groups)

    def _keep_example(self, kind: str, row: int, rollouts: Rollouts, group: int) -> None:
        """A row's status is known only at the end, so keep a few examples of each reward at which groups tie."""
        has_room = kind == "useful" or kind in self._examples or len(self._examples) < _KINDS_OF_EXAMPLE
        if has_room and len(self._examples[kind]) < _EXAMPLES:
            best = int(np.nan_to_num(rollouts.total[group], nan=-np.inf).argmax())
            self._examples[kind].append({"row": row} | rollouts.sample(group, best))

    def build(self, right_score: float | None, stake: float) -> Table:
        """Give each row its status. `right_score` is what the verifier pays for a right answer, if that is known.

        `stake` is how far that is above a failure, with penalties left out.
        """
        facts = self._facts
        rows = pandas.DataFrame(self._rows).sort_values("row")
        groups = np.concatenate(self._groups)[rows.index]
        rewards = groups["rewards"].astype(float)
        total = weighted_total(rewards, facts.reward_weights)
        success = success_column(facts.settings, facts.reward_names)
        if success is None:
            score = total
            parts = [(rewards[..., i] * weight, weight) for i, weight in enumerate(facts.reward_weights) if weight]
        else:
            score = rewards[..., success]
            parts = [(score, 1.0)]
        ranges = [_usual_range(scores, weight, is_alone=len(parts) == 1) for scores, weight in parts]
        failure = sum(low for low, _ in ranges)
        full_marks = sum(high for _, high in ranges) if right_score is None else right_score

        is_from_0_to_1 = len(parts) == 1 and parts[0][1] == 1 and not ((score < 0) | (score > 1)).any()
        if facts.settings.success_is_defined or (is_from_0_to_1 and right_score is None):
            mark = facts.settings.success_threshold
            is_relative = False
        else:
            failure = max(failure, full_marks - stake)
            mark = full_marks - 0.1 * max(full_marks - failure, 0.0)
            is_relative = right_score is None
        passed = np.where(np.isfinite(score), score >= mark - 1e-6 * abs(mark), np.nan)
        pass_rate = moments(passed)[1]
        bottom = failure + 0.15 * (mark - failure)
        if mark > 0:
            bottom = max(bottom, 0.0)
        conditions = {
            "useful": groups["has_signal"],
            "unscored": np.isfinite(total).sum(axis=1) < 2,
            "too easy": pass_rate == 1,
            "too hard": (pass_rate == 0) & (moments(score)[1] <= bottom),
        }
        _, mean, std = moments(total)
        rows = rows.reset_index(drop=True).assign(
            prompt_length=groups["prompt_length"],
            status=np.select(list(conditions.values()), list(conditions), default="tied"),
            pass_rate=pass_rate,
            reward_mean=mean,
            reward_std=std,
            truncated=groups["truncated"],
        )
        examples = [example for of_one_kind in self._examples.values() for example in of_one_kind]
        return Table(facts, rows, rewards, groups["lengths"], total, passed, float(mark), is_relative, examples)


def _rounded(reward: float) -> str:
    return f"{reward:.1g}" if abs(reward) < 0.5 else f"{reward:.2g}"


def _usual_range(scores: np.ndarray, weight: float, is_alone: bool) -> tuple[float, float]:
    """Return a usual failure's reward and full marks, by what loses and wins within groups, which no outlier moves."""
    scored = scores[np.isfinite(scores).any(axis=1)]
    if not scored.size:
        return 0.0, 0.0
    lowest, highest = np.nanmin(scored, axis=1), np.nanmax(scored, axis=1)
    varies = highest > lowest
    if varies.any():
        failure = min(float(np.median(lowest[varies])), float(lowest[~varies].min(initial=np.inf)))
        return failure, float(np.quantile(highest[varies], 0.75, method="higher"))
    low, high = float(lowest.min()), float(highest.max())
    if not is_alone:
        return low, high
    is_never_earned = low == high <= 0 < weight
    return min(low, 0.0), weight if is_never_earned else high


def summarize(table: Table, dataset: TrainingRows, planned_groups: int) -> dict[str, Any]:
    """Return the audit's figures, for the terminal, the page and `audit.json`."""
    facts, rows = table.facts, table.rows
    status_of = dict(zip(rows["row"], rows["status"], strict=True))
    tasks = rows.groupby("task")["status"]
    largest_tasks = tasks.size().sort_values(ascending=False, kind="stable")[:_MOST_TASKS]
    has_tasks = bool(facts.settings.task_column)
    by_task = [
        {"task": task, "rows": count, "shares": _shares(tasks.get_group(task))} for task, count in largest_tasks.items()
    ]
    return {
        "rows": len(rows),
        "dataset_rows": dataset.count,
        "group_size": facts.group_size or 1,
        "pass_mark": table.pass_mark,
        "pass_mark_is_given": facts.settings.success_is_defined,
        "shares": _shares(rows["status"]),
        "useful_without_a_pass": int((table.is_useful & (rows["pass_rate"] == 0)).sum()),
        "tasks": by_task if has_tasks else [],
        "task_count": tasks.ngroups if has_tasks else 0,
        "examples": {
            status: [example for example in table.examples if status_of[example["row"]] == status][:_EXAMPLES]
            for status in STATUSES
        },
        "waste": _waste(table, planned_groups),
        "advice": _advice(table, dataset.solution_column),
        "lengths": _lengths(table),
        "prompts": _prompts(table, dataset),
        "rewards": _advantage_shares(table),
    }


def _shares(statuses: pandas.Series) -> dict[str, dict[str, float]]:
    shares = {}
    for status in STATUSES:
        count = int((statuses == status).sum())
        low, high = binomtest(count, len(statuses)).proportion_ci(method="wilson")
        shares[status] = {"rows": count, "share": count / len(statuses), "low": low, "high": high}
    return shares


def _waste(table: Table, planned_groups: int) -> dict[str, Any]:
    rows, size = table.total.shape
    share = float(np.mean(~table.is_useful))
    tokens = table.lengths[~table.is_useful].sum()
    return {
        "groups": share,
        "tokens": float(tokens / max(table.lengths.sum(), 1)),
        "planned_rollouts": planned_groups * size if planned_groups else None,
        "wasted_rollouts": round(planned_groups * size * share) if planned_groups else None,
        "wasted_tokens": round(planned_groups * tokens / rows) if planned_groups else None,
    }


def _advice(table: Table, solution_column: str | None) -> list[str]:
    rows, settings = table.rows, table.facts.settings
    share = {status: float((rows["status"] == status).mean()) for status in STATUSES}
    without_signal = 1 - share["useful"]
    stuck = share["too hard"] + share["tied"]
    cut_when_failing = rows["truncated"][rows["pass_rate"] == 0]
    gain = min(_gain_from_twice_the_group(table.passed), without_signal)
    advice = []
    if len(cut_when_failing) >= len(rows) / 10 and cut_when_failing.mean() >= _WORTH_ADVICE:
        advice.append(
            f"A longer cap: in rows that never pass, {cut_when_failing.mean():.0%} of rollouts are cut off. Raise "
            "max_completion_length. That will not help if they ramble on where a short answer is wanted."
        )
    if share["useful"] and without_signal >= _WORTH_ADVICE and not settings.group_routing:
        advice.append(
            f"Routing: group_routing=True leaves out the {without_signal:.0%} of groups with no signal, and passes "
            "over their rows when they come again."
        )
    if gain >= 0.05:
        advice.append(
            f"More generations: with num_generations={2 * table.total.shape[1]}, about {gain:.0%} more of the rows "
            "would have both a pass and a failure, at twice the cost."
        )
    if stuck >= _WORTH_ADVICE and not (settings.group_routing and settings.solution_column):
        setting = f"solution_column={solution_column!r}" if solution_column else "solution_column"
        routing = "" if settings.group_routing else "With group_routing=True, "
        advice.append(
            f"Solutions: {stuck:.0%} of rows tie short of a pass. {routing}{setting} on the config teaches them from "
            "a right completion."
        )
    if share["too easy"] >= 0.5:
        advice.append(f"Harder rows: the model already passes {share['too easy']:.0%} of these every time.")
    if share["unscored"] >= _WORTH_ADVICE:
        advice.append(f"Scores: {share['unscored']:.0%} of rows got none. Mend the reward, or remove those rows.")
    return advice


def _gain_from_twice_the_group(passed: np.ndarray) -> float:
    """Return the fall in the share of groups that tie, with rows' chances of a pass as a Beta fitted by moments."""
    size = passed.shape[1]
    rates = passed[np.isfinite(passed).all(axis=1)].mean(axis=1)
    mean = float(rates.mean()) if rates.size else 0.0
    if not 0 < mean < 1:
        return 0.0
    correlation = float(np.clip((size * rates.var() / (mean * (1 - mean)) - 1) / (size - 1), 1e-3, 1 - 1e-6))
    a, b = np.array([mean, 1 - mean]) * (1 / correlation - 1)
    tied_now, tied_then = (betabinom.pmf([0, count], count, a, b).sum() for count in (size, 2 * size))
    return float(tied_now - tied_then)


def _lengths(table: Table) -> dict[str, Any] | None:
    lengths = table.lengths[table.rows["sampled"]].ravel()
    if not lengths.size:
        return None
    return {
        "cap": table.facts.max_completion_length,
        "median": int(np.median(lengths)),
        "p90": int(np.quantile(lengths, 0.9)),
        "longest": int(lengths.max()),
        "truncated": float(table.rows["truncated"].mean()),
    }


def _prompts(table: Table, dataset: TrainingRows) -> dict[str, Any]:
    facts, rows = table.facts, table.rows.set_index("row")
    all_prompt_keys = dataset.all_prompt_keys()
    keys = rows["prompt_key"] if all_prompt_keys is None else pandas.Series(all_prompt_keys)
    too_long = table.is_too_long.set_axis(rows.index)
    full_length = rows["prompt_length"] + (facts.max_completion_length or 0)
    return {
        "longest": int(rows["prompt_length"].max()),
        "context": facts.context_length,
        "compared": len(keys),
        "duplicates": _rows_where(keys.duplicated() & (keys != 0)),
        "too_long": _rows_where(too_long),
        "no_room": _rows_where(~too_long & (full_length > (facts.context_length or math.inf))),
        "hold_their_answer": _rows_where(rows["holds_answer"]) if dataset.solution_column else None,
        "hold_another_answer": int(rows["holds_other_answer"].sum()),
    }


def _rows_where(flagged: pandas.Series) -> dict[str, Any]:
    return {"count": int(flagged.sum()), "rows": flagged.index[flagged][:_MOST_ROWS_NAMED].tolist()}


def _advantage_shares(table: Table) -> list[dict[str, Any]]:
    """Return each reward's share of the size of the advantages, scaled as the run scales them."""
    facts, objective = table.facts, table.facts.objective
    if len(facts.reward_names) < 2:
        return []
    # Each weighted reward less its group's mean. As in TRL, None counts as 0.
    if objective.multi_objective_aggregation == "normalize_then_sum":
        _, mean, std = moments(table.rewards)
        parts = np.nan_to_num((table.rewards - mean[:, None]) / (std[:, None] + STD_EPSILON)) * facts.reward_weights
    else:
        scored = np.where(np.isfinite(table.total)[..., None], np.nan_to_num(table.rewards), np.nan)
        parts = np.nan_to_num(scored - moments(scored)[1][:, None]).round(9) * facts.reward_weights
        if objective.scale_rewards == "group":
            scale = 1 / (np.nan_to_num(moments(table.total)[2]) + STD_EPSILON)
            if table.is_useful.any():
                scale[~table.is_useful] = 0  # Rewards that cancel in a tied group would be blown up.
            parts *= scale[:, None, None]
    sizes = np.abs(parts).sum(axis=(0, 1))
    means = moments(table.rewards.reshape(-1, len(sizes)), axis=0)[1]
    return [
        {"name": name, "weight": weight, "mean": float(mean), "share": float(size / (sizes.sum() or 1))}
        for name, weight, mean, size in zip(facts.reward_names, facts.reward_weights, means, sizes, strict=True)
    ]
