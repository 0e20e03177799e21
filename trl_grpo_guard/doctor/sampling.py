"""Samples groups with the run's own sampler, tools and ranks. The first few also go through the checks."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..checks.metrics import rollout_means, rollout_metrics
from ..monitor.records import StepRecord
from ..monitor.rollouts import Rollouts
from .conclusion import fewest_groups, is_clear
from .protocols import Numbered, Row, Sampled, Trainer

T = TypeVar("T")


class Sampler:
    """Attributes:
    rows: Those of the sample, which is what the checks see. Only its text is kept.
    extra_fields: Whether `rollout_func` gave the rewards more than the rows hold.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._facts, self._ranks = trainer, trainer.watch.facts, trainer.ranks
        self._group_size = self._facts.group_size or 1
        self._record: StepRecord | None = None
        self._graded: list[np.ndarray] = []
        self._tool_counts: list[tuple[float, float]] = []
        self.rows: list[Numbered] = []
        self.rollouts: Rollouts | None = None
        self.extra_fields = False
        self.grader_error = ""

    @property
    def graded(self) -> np.ndarray | None:
        """The shadow grader's scores of the sample."""
        return np.concatenate(self._graded) if self._graded else None

    def wants_more(self, most: int) -> bool:
        if self.rollouts is None or len(self.rows) < fewest_groups(self._group_size):
            return True
        return len(self.rows) < most and not is_clear(self.rollouts, self._facts)

    def sample(self, batch: Sequence[Numbered], position: int, for_checks: bool) -> Rollouts:
        """A group for each row, and then any that fill the batch. `position` decides the random stream."""
        trainer, ranks, is_first = self._trainer, self._ranks, for_checks and self._record is None
        batch = self._filled(batch, is_first)
        mine = self._my_part([row for _, row in batch])
        columns = set(mine[0])
        with trainer.seeded(trainer.setup.seed + position * ranks.count + ranks.index):
            played = trainer.sample(mine, "loss" if is_first else "checks" if for_checks else "rewards")
            if for_checks:
                self._keep(batch, played, mine[0].keys() - columns)
        return played.rollouts

    def sample_and_grade(self, rows: Sequence[Row]) -> tuple[Rollouts, np.ndarray]:
        """Rows that are not for training, with the shadow grader's scores."""
        played = self._trainer.sample(self._my_part(self._filled(rows, False)), "rewards")
        return played.rollouts, self._grade(played)

    def record(self) -> StepRecord | None:
        """The whole sample as one last step, with what the loss showed of its first batch."""
        record, rollouts = self._record, self.rollouts
        if record is None or rollouts is None:
            return None
        record.final, record.rollouts = True, rollouts
        record.metrics |= rollout_metrics(rollouts, self._facts)
        first, means = record.logged, rollout_means(rollouts, self._facts)
        record.logged = replace(means, entropy=first.entropy, kl=first.kl, sampler_gap=first.sampler_gap)
        if self._facts.tool_names:
            calls, failures = np.mean(self._tool_counts, axis=0).tolist()
            share = failures / calls if calls else 0.0
            record.logged = replace(record.logged, tool_calls=max(calls, means.tool_calls or 0), tool_failures=share)
        return record

    def _filled(self, batch: Sequence[T], in_full: bool) -> list[T]:
        """The loss needs a full batch, and vLLM's server as many whole groups on every rank."""
        groups, ranks = self._trainer.setup.groups, self._ranks.count
        groups = groups if in_full else min(groups, ranks * math.ceil(len(batch) / ranks))
        return [batch[index % len(batch)] for index in range(groups)]

    def _my_part(self, rows: Sequence[Row]) -> list[Row]:
        repeated = [row for row in rows for _ in range(self._group_size)]
        return [copy.deepcopy(row) for row in repeated[self._ranks.my_part(len(repeated))]]

    def _keep(self, batch: Sequence[Numbered], played: Sampled, added_columns: set[str]) -> None:
        self._record = self._record or played.record
        self.rows += batch
        self.rollouts = Rollouts.concatenate([*([self.rollouts] if self.rollouts else []), played.rollouts])
        self._tool_counts.append((played.tool_calls, played.tool_calls * played.tool_failures))
        self.extra_fields |= any(self._ranks.objects(bool(added_columns)))
        if self._trainer.setup.has_grader:
            self._graded.append(self._grade(played))

    def _grade(self, played: Sampled) -> np.ndarray:
        """By the shadow grader, over all ranks, while the environments still hold their final state."""
        scores, error = np.full(len(played.arguments["prompts"]), math.nan), ""
        try:
            scores = self._trainer.grade(played.arguments | {"log_metric": lambda *_, **__: None})
        except Exception as raised:  # It may need a column that only the shadow rows have.
            error = type(raised).__name__
        self.grader_error = next(filter(None, self._ranks.objects(error)), "")
        return self._ranks.stack(scores).reshape(played.rollouts.total.shape)
