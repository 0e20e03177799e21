"""The training rows, as a diagnosis reads them."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..routing.feeds import content_key
from ..settings import did_you_mean
from .probes import all_text_of, form_of, read_solution
from .sampling import NumberedRow, Row, Trainer

_TASK_CHARACTERS = 200
_TEMPLATE_TOKENS = 64  # the most that a chat template is taken to add
_QUOTED_CHARACTERS = 2000
_FEWEST_COMPARED = 8
_NEARLY_ALL = 0.75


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
    """Attributes:
    count: `None` for a stream, or where an environment makes the tasks.
    too_long: By row, the tokens of each prompt read so far that would make the sampler raise.
    """

    def __init__(self, trainer: Trainer, solution_column: str | None) -> None:
        self._trainer = trainer
        self._dataset = trainer.dataset
        self._solution_column = solution_column
        self._task_column = trainer.watch.facts.settings.task_column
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
        limit = self._trainer.longest_prompt
        if limit is None or not self._is_only_text:
            return list(batch)
        for index, row in batch:
            # A token has at least one byte, so most prompts need not be tokenized.
            if len(all_text_of(row["prompt"]).encode(errors="replace")) + _TEMPLATE_TOKENS > limit:
                tokens = self._trainer.count_tokens(row["prompt"])
                if tokens > limit:
                    self.too_long[index] = tokens
        return [(index, row) for index, row in batch if index not in self.too_long]

    def describe(self, batch: Sequence[NumberedRow]) -> list[RowFacts]:
        """`batch` must have been through `that_fit`."""
        solutions = [read_solution(row.get(self._solution_column or "")) for _, row in batch]
        answers = [solution.core if solution else None for solution in solutions]
        described = []
        for place, (index, row) in enumerate(batch):
            prompt = all_text_of(row.get("prompt")) if self._solution_column else ""
            identity = row["prompt"] if self._is_only_text else row
            facts = RowFacts(
                row=index,
                task=str(row.get(self._task_column))[:_TASK_CHARACTERS] if self._task_column else "",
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
