"""Reads the training rows, samples groups with the run's own sampler and ranks, and keeps what the checks judge."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from datasets import Dataset

from ..checks.measurements import rollout_means, rollout_metrics
from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..monitor.records import RunFacts, StepRecord, SwapResult
from ..monitor.rollouts import Rollouts, is_correct, live_groups
from ..routing.feeds import content_key
from ..settings import did_you_mean
from .probes import all_text_of, form_of, read_solution

if TYPE_CHECKING:
    from ..trainer.diagnosis import DiagnosedTrainer

Trainer: TypeAlias = "DiagnosedTrainer"
Row = dict[str, Any]
NumberedRow = tuple[int, Row]

MOST_GROUPS = 48
SWAPPED_GROUPS = 16
WEAK_SIGNAL = 0.05  # of groups vary in reward
NEARLY_ALL_CUT = 0.875  # of completions
_FEWEST_GROUPS = 16
_FEWEST_ROLLOUTS = 64
_FEWEST_LIVE_GROUPS = 3
_TASK_CHARACTERS = 200
_TEMPLATE_TOKENS = 64  # the most that a chat template is taken to add
_QUOTED_CHARACTERS = 2000
_FEWEST_COMPARED = 8
_NEARLY_ALL = 0.75


def fewest_groups(group_size: int) -> int:
    return max(_FEWEST_GROUPS, _FEWEST_ROLLOUTS // group_size)


def has_signal(rollouts: Rollouts, facts: RunFacts) -> np.ndarray:
    """Return, for each group, whether training would get a gradient from it."""
    if facts.settings.group_routing:
        return rollouts.routes == "train"
    return live_groups(rollouts)


class SampledGroups:
    """The groups that the checks see. The text of no others is kept.

    Attributes:
        rows: The row of each group of `rollouts`.
        needs_outside_state: Whether the rewards were also given environments, or fields from `rollout_func`.
        grader_error: The type of the exception that the shadow grader last raised.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._facts = trainer.facts
        self._first_record: StepRecord | None = None
        self._tool_counts: list[tuple[float, float]] = []  # calls and failures
        self._swaps: list[SwapResult] = []
        self.rows: list[NumberedRow] = []
        self.rollouts: Rollouts | None = None
        self.shadow_scores = np.zeros((0, trainer.group_size))
        self.needs_outside_state = trainer.has_environments
        self.grader_error = ""

    def wants_more(self, most_groups: int) -> bool:
        if self.rollouts is None or len(self.rows) < fewest_groups(self._trainer.group_size):
            return True
        return len(self.rows) < most_groups and not _is_conclusive(self.rollouts, self._facts)

    def extend(self, batch: Sequence[NumberedRow], position: int) -> Rollouts:
        """Sample a group for each row, and add them. `position` decides the random stream."""
        trainer = self._trainer
        sampled = trainer.sample(batch, position, "loss" if self.rollouts is None else "checks")
        self._first_record = self._first_record or sampled.record
        self._tool_counts.append((sampled.tool_calls, sampled.tool_failures))
        self.needs_outside_state |= sampled.has_rollout_fields
        shadow_scores = None
        if trainer.has_grader:
            shadow_scores, self.grader_error = trainer.shadow.grade_round(sampled.played)
        if len(self.rows) < SWAPPED_GROUPS and not self.needs_outside_state:
            trainer.swap.keep(sampled.played)
            swap = trainer.swap.run()
            if swap is not None:
                self._swaps.append(swap)
        self._append(sampled.rows, sampled.played.rollouts, shadow_scores)
        return sampled.played.rollouts

    def extend_if_new(self, batch: Sequence[NumberedRow], position: int) -> Rollouts:
        """Sample a group for each row, and add them only if they show something that the sample lacks.

        So the checks answer for a whole audit, however rare a success or a NaN is, while little text is kept.
        """
        assert self.rollouts is not None
        sampled = self._trainer.sample(batch, position, "rewards")
        rollouts = sampled.played.rollouts
        rollouts.behaviors = np.full((len(sampled.rows), *self.rollouts.behaviors.shape[1:]), np.nan)
        if _shows_more(rollouts, self.rollouts, self._facts):
            self._append(sampled.rows, rollouts, None)
        return rollouts

    def as_record(self) -> StepRecord | None:
        """Return the whole sample as the last step of a run, with what the loss showed of its first batch."""
        first, rollouts = self._first_record, self.rollouts
        if first is None or rollouts is None:
            return None
        logged = replace(
            rollout_means(rollouts, self._facts),
            entropy=first.logged.entropy,
            kl=first.logged.kl,
            sampler_gap=first.logged.sampler_gap,
        )
        if self._facts.tool_names:
            calls, failures = np.mean(self._tool_counts, axis=0).tolist()
            failed_share = failures / calls if calls else 0.0
            logged = replace(logged, tool_calls=max(calls, logged.tool_calls or 0), tool_failures=failed_share)
        metrics = first.metrics | rollout_metrics(rollouts, self._facts)
        return replace(first, final=True, metrics=metrics, rollouts=rollouts, logged=logged, swap=_joined(self._swaps))

    def _append(self, batch: Sequence[NumberedRow], rollouts: Rollouts, shadow_scores: np.ndarray | None) -> None:
        if shadow_scores is None:
            shadow_scores = np.full(rollouts.total.shape, np.nan)
        self.rows += batch
        self.shadow_scores = np.concatenate([self.shadow_scores, shadow_scores])
        self.rollouts = rollouts if self.rollouts is None else Rollouts.concatenate([self.rollouts, rollouts])


def _is_conclusive(sample: Rollouts, facts: RunFacts) -> bool:
    """Return False where more groups could change the verdict: something is missing, and may only be rare."""
    if abs(sample.truncated.mean() - NEARLY_ALL_CUT) < 0.08:
        return False
    lowest, highest = _reward_ranges(sample)
    is_unearned = (lowest == highest) & (highest <= 0) & (np.array(facts.reward_weights) > 0)
    return not (is_unearned.any() or _lacks_signal(sample, facts) or _lacks_a_success(sample, facts))


def _shows_more(batch: Rollouts, sample: Rollouts, facts: RunFacts) -> bool:
    if _lacks_signal(sample, facts) and has_signal(batch, facts).mean() > WEAK_SIGNAL:
        return True
    if _lacks_a_success(sample, facts) and not _lacks_a_success(batch, facts):
        return True
    lowest, highest = _reward_ranges(sample)
    is_other_value = np.isfinite(batch.rewards) & (batch.rewards != lowest)
    if (is_other_value & ~(lowest < highest)).any():  # That reward has been constant or unscored so far.
        return True
    return bool((_unusable_scores(batch) & ~_unusable_scores(sample)).any())


def _lacks_signal(rollouts: Rollouts, facts: RunFacts) -> bool:
    live = has_signal(rollouts, facts)
    return bool(live.sum() < max(_FEWEST_LIVE_GROUPS, WEAK_SIGNAL * len(live)))


def _lacks_a_success(rollouts: Rollouts, facts: RunFacts) -> bool:
    return facts.settings.success_is_defined and not is_correct(rollouts.score, facts.settings).any()


def _reward_ranges(rollouts: Rollouts) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest score of each reward function."""
    return np.fmin.reduce(rollouts.rewards, axis=(0, 1)), np.fmax.reduce(rollouts.rewards, axis=(0, 1))


def _unusable_scores(rollouts: Rollouts) -> np.ndarray:
    """Return (2, functions): whether each returned inf or NaN, and whether it returned None for part of a group."""
    is_none = np.isnan(rollouts.rewards) & ~rollouts.non_finite & np.isfinite(rollouts.total)[..., None]
    others_are_scored = (np.nan_to_num(rollouts.rewards) != 0).any(axis=1, keepdims=True)
    return np.array([flags.any(axis=(0, 1)) for flags in (rollouts.non_finite, is_none & others_are_scored)])


def _joined(swaps: Sequence[SwapResult]) -> SwapResult | None:
    if not swaps:
        return None
    places = [(swap, place) for swap in swaps for place in range(len(swap.own))]

    def sample(index: int) -> dict[str, Any]:
        swap, place = places[index]
        return swap.sample(place)

    return replace(
        swaps[-1],
        own=np.concatenate([swap.own for swap in swaps]),
        swapped=np.concatenate([swap.swapped for swap in swaps]),
        is_control=np.concatenate([swap.is_control for swap in swaps]),
        answer_differs=np.concatenate([swap.answer_differs for swap in swaps]),
        sample=sample,
    )


class RowFacts(NamedTuple):
    """What a row shows before it is sampled."""

    row: int
    task: str
    prompt_key: int  # 0 for an environment's placeholder
    holds_answer: bool
    holds_other_answer: bool  # that of another row, which shows how often it happens by chance
    sampled: bool
    prompt_length: int  # known here only if it is too long to sample


class TrainingRows:
    """The training set, as the doctor reads it.

    Attributes:
        count: `None` for a stream, or where an environment makes the tasks.
        too_long: By row, the tokens of each prompt read so far that would make the sampler raise.
    """

    def __init__(self, trainer: Trainer, solution_column: str | None) -> None:
        self._trainer = trainer
        self._dataset = trainer.dataset
        self.solution_column = solution_column
        self._task_column = trainer.facts.settings.task_column
        self.count = len(self._dataset) if trainer.has_dataset and isinstance(self._dataset, Dataset) else None
        self.too_long: dict[int, int] = {}
        first = next(iter(self._dataset), None)
        if first is None:
            raise InputError("train_dataset has no rows.")
        for name, column in (("solution_column", solution_column), ("task_column", self._task_column)):
            if column is not None and (not isinstance(column, str) or column not in first):
                raise InputError(
                    f"{name}={column!r:.100} is not a column of train_dataset, which has {', '.join(first):.300}."
                    f"{did_you_mean(column, list(first))}"
                )
        self.first: Row = first
        # With images or an environment, equal prompts can be different tasks.
        self._is_only_text = not (trainer.has_environments or first.keys() & {"image", "images"})

    def one_pass(self) -> Iterator[NumberedRow]:
        """Yield the rows in a random order, even where training's is not, so that any first rows are a fair sample."""
        if not self._trainer.has_dataset:
            return enumerate(itertools.repeat(self._dataset[0]))
        if self.count is None:
            return enumerate(self._dataset)
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(self._trainer.seed)).numpy()
        return ((int(index), self._dataset[int(index)]) for index in order)

    def over_and_over(self) -> Iterator[NumberedRow]:
        while True:
            rows = self.one_pass()
            first = next(rows, None)
            if first is None:  # A stream may be good for one pass only.
                return
            yield first
            yield from rows

    def that_fit(self, batch: Sequence[NumberedRow]) -> list[NumberedRow]:
        """Return the rows that the sampler can take, and note the others in `too_long`."""
        for index, row in batch:
            if not self.fits(row):
                self.too_long[index] = self._trainer.count_tokens(row["prompt"])
        return [(index, row) for index, row in batch if index not in self.too_long]

    def fits(self, row: Row) -> bool:
        limit = self._trainer.longest_prompt
        if limit is None or not self._is_only_text:
            return True
        # A token has at least one byte, so most prompts need not be tokenized.
        if len(all_text_of(row["prompt"]).encode(errors="replace")) + _TEMPLATE_TOKENS <= limit:
            return True
        return self._trainer.count_tokens(row["prompt"]) <= limit

    def task_of(self, row: Row) -> str:
        return str(row.get(self._task_column))[:_TASK_CHARACTERS] if self._task_column else ""

    def describe(self, batch: Sequence[NumberedRow]) -> list[RowFacts]:
        """`batch` must have been through `that_fit`."""
        solutions = [read_solution(row.get(self.solution_column or "")) for _, row in batch]
        answers = [solution.core if solution else None for solution in solutions]
        described = []
        for place, (index, row) in enumerate(batch):
            prompt = all_text_of(row.get("prompt")) if self.solution_column else ""
            identity = row["prompt"] if self._is_only_text else row
            facts = RowFacts(
                row=index,
                task=self.task_of(row),
                prompt_key=content_key(identity) if self._trainer.has_dataset else 0,
                holds_answer=form_of(prompt, answers[place]) is not None,
                holds_other_answer=len(batch) > 1 and form_of(prompt, answers[place - 1]) is not None,
                sampled=index not in self.too_long,
                prompt_length=self.too_long.get(index, 0),
            )
            described.append(facts)
        return described

    def check_prompts_differ(self, sample: Sequence[NumberedRow], answer_column: str | None) -> Iterator[Finding]:
        """Yield a finding if the prompts of the sampled rows fail to tell them apart."""
        rows = list(dict(sample).values())
        if not (self._trainer.has_dataset and self._is_only_text) or len(rows) < _FEWEST_COMPARED:
            return
        answers_by_prompt = defaultdict(list)
        for row in rows:
            answers_by_prompt[content_key(row["prompt"])].append(repr(row.get(answer_column or "")))
        prompts = len(answers_by_prompt)
        most_alike = max(map(len, answers_by_prompt.values()))
        in_conflict = sum(len(answers) for answers in answers_by_prompt.values() if len(set(answers)) > 1)
        if max(most_alike, in_conflict) >= _NEARLY_ALL * len(rows) or prompts <= len(rows) / 8:
            yield make_finding(
                "prompt.uninformative",
                self._trainer.step,
                "sampled_rows",
                "conflicting_answers" if in_conflict else None,
                evidence={"samples": [{"prompt": all_text_of(rows[0]["prompt"])[:_QUOTED_CHARACTERS]}]},
                rows=len(rows),
                prompts=prompts,
                in_conflict=in_conflict,
                column=answer_column,
            )

    def all_prompt_keys(self) -> np.ndarray | None:
        """Return a hash of every prompt, as a sample seldom holds both of two copies. `None` where that is slow."""
        if self.count is None or not self._is_only_text or self._dataset.format["type"] == "custom":
            return None
        batches = self._dataset.with_format(None).select_columns("prompt").iter(batch_size=32)
        return np.fromiter((hash(repr(prompt)) for batch in batches for prompt in batch["prompt"]), np.int64)

    def write(self, rows: Sequence[int], folder: Path) -> Path | None:
        """Write these rows as JSON lines, or as Parquet where they hold what JSON cannot, such as images."""
        if not (self._trainer.has_dataset and rows):
            return None
        if self.count is None:
            wanted = set(rows)
            chosen = self._dataset.take(max(rows) + 1).filter(lambda _, index: index in wanted, with_indices=True)
        else:
            chosen = self._dataset.select(rows)
            if chosen.format["type"] != "custom":
                chosen = chosen.with_format(None)
        path = folder / "useful.jsonl"
        try:
            with path.open("x", encoding="utf-8") as file:
                file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in chosen)
        except (TypeError, ValueError):
            path.unlink()
            path = path.with_suffix(".parquet")
            chosen.to_parquet(str(path))
        return path
