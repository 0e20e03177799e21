"""The training rows as a diagnosis reads them."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset

from ..monitor.errors import InputError
from ..monitor.findings import Finding
from ..routing.feeds import content_key
from ..settings import did_you_mean
from .protocols import Numbered, Row, Trainer
from .rows import RowNotes
from .solutions import all_text_of, form_of, read_solution

_TASK_CHARACTERS = 200
_TEMPLATE_TOKENS = 64
_QUOTED_CHARACTERS = 2000
_FEWEST_COMPARED, _NEARLY_ALL = 8, 0.75


def rows_wanted(rows: object) -> int | None:
    """0 for no audit, and `None` for every row."""
    if rows is None or (isinstance(rows, str) and rows == "all"):
        return 0 if rows is None else None
    if isinstance(rows, bool) or not isinstance(rows, Integral) or int(rows) < 1:
        raise InputError(f"rows must be a whole number above 0, or 'all', not {rows!r:.100}.")
    return int(rows)


class TrainingRows:
    def __init__(self, trainer: Trainer, solution_column: str | None) -> None:
        setup, self._task_column = trainer.setup, trainer.watch.facts.settings.task_column
        self._dataset, self._has_dataset, self._solution_column = setup.dataset, setup.has_dataset, solution_column
        self._seed, self._longest, self._count_tokens = setup.seed, setup.longest_prompt, trainer.count_tokens
        self.count = len(self._dataset) if setup.has_dataset and isinstance(self._dataset, Dataset) else None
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
        self._is_only_text = not (setup.has_environments or first.keys() & {"image", "images"})

    def one_pass(self) -> Iterator[Numbered]:
        """In a random order, even where training's is not, so that any first rows are a fair sample."""
        if not self._has_dataset:
            return enumerate(itertools.repeat(self._dataset[0]))
        if self.count is None:
            return enumerate(self._dataset)
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(self._seed)).numpy()
        return ((int(index), self._dataset[int(index)]) for index in order)

    def over_and_over(self) -> Iterator[Numbered]:
        while (first := next(rows := self.one_pass(), None)) is not None:
            yield first
            yield from rows

    def too_long(self, row: Row) -> int:
        """The tokens of a prompt that would make the sampler raise, and else 0."""
        if self._longest is None or not self._is_only_text:
            return 0
        if len(all_text_of(row["prompt"]).encode(errors="replace")) + _TEMPLATE_TOKENS <= self._longest:
            return 0
        tokens = self._count_tokens(row["prompt"])
        return tokens if tokens > self._longest else 0

    def notes(self, batch: Sequence[Numbered], too_long: Sequence[int]) -> list[RowNotes]:
        task_column = self._task_column
        solutions = [read_solution(row.get(self._solution_column or "")) for _, row in batch]
        answers = [solution.core if solution else None for solution in solutions]
        notes = []
        for place, (index, row) in enumerate(batch):
            text = all_text_of(row.get("prompt")) if self._solution_column else ""
            holds = [form_of(text, answer) is not None for answer in (answers[place], answers[place - 1])]
            key = content_key(row["prompt"] if self._is_only_text else row) if self._has_dataset else 0
            task = str(row.get(task_column))[:_TASK_CHARACTERS] if task_column else ""
            notes.append(RowNotes(index, task, key, holds[0], holds[1] and len(batch) > 1, too_long[place]))
        return notes

    def uninformative(self, sample: Sequence[Numbered], column: str | None, step: int) -> list[Finding]:
        """Whether the prompts of the sampled rows fail to tell them apart. `column` holds their answers, if any."""
        rows = list(dict(sample).values())
        if not (self._has_dataset and self._is_only_text) or len(rows) < _FEWEST_COMPARED:
            return []
        answers: dict[int, list[str]] = defaultdict(list)
        for row in rows:
            answers[content_key(row["prompt"])].append(repr(row.get(column or "")))
        most = max(map(len, answers.values()))
        in_conflict = sum(len(each) for each in answers.values() if len(set(each)) > 1)
        if most < _NEARLY_ALL * len(rows) and len(answers) > len(rows) / 8 and in_conflict < _NEARLY_ALL * len(rows):
            return []
        summary = f"{len(rows)} sampled rows have {len(answers)} distinct prompt{'s' * (len(answers) > 1)}"
        summary += f", and {in_conflict} share theirs with a row that has another {column!r}." if in_conflict else "."
        evidence = {"summary": summary, "samples": [{"prompt": all_text_of(rows[0]["prompt"])[:_QUOTED_CHARACTERS]}]}
        message = "The prompts hardly differ from row to row, so the model cannot see what each row asks."
        fix = "read a few rows of the prompt column. Look for a template that was never filled in, or a wrong column."
        return [Finding("prompt.uninformative", "warning", step, message, evidence, fix)]

    def prompt_keys(self) -> np.ndarray | None:
        """Of the whole dataset, as a sample seldom holds both of two copies."""
        dataset = self._dataset
        if self.count is None or not self._is_only_text or dataset.format["type"] == "custom":
            return None
        batches = dataset.with_format(None).select_columns("prompt").iter(batch_size=32)
        return np.fromiter((hash(repr(prompt)) for batch in batches for prompt in batch["prompt"]), np.int64)

    def write(self, rows: Sequence[int], folder: Path) -> Path | None:
        """As JSON lines, or as Parquet where they hold what JSON cannot, such as images."""
        if not (self._has_dataset and rows):
            return None
        if self.count is None:
            wanted = set(rows)
            chosen = self._dataset.take(max(rows) + 1).filter(lambda _, index: index in wanted, with_indices=True)
        else:
            chosen = self._dataset.select(rows)
            chosen = chosen if chosen.format["type"] == "custom" else chosen.with_format(None)
        path = folder / "useful.jsonl"
        try:
            with path.open("x", encoding="utf-8") as file:
                file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in chosen)
        except (TypeError, ValueError):
            path.unlink()
            chosen.to_parquet(str(path := path.with_suffix(".parquet")))
        return path
