"""Samples groups with the run's own sampler, tools and ranks. The first few also go through the checks."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from trl.trainer.utils import split_pixel_values_by_grid, split_tensor_dict, unsplit_pixel_values_by_grid

from ....core.containment import Failures
from ....core.records import StepRecord
from ....core.rollouts import Rollouts
from ....core.totals import Totals
from ....engine.assembly import Round
from ....engine.examination import fewest_groups, is_clear
from ....health.metrics import rollout_means, rollout_metrics
from ...randomness import own_randomness
from ...ranks import Ranks
from .. import trl_logs
from ..extensions import Extensions
from ..observer import Observer
from ..rounds import TRLPolicy
from ..tally import StepTally
from ..tapped import TappedTrainer
from .dataset import Numbered, Row

T = TypeVar("T")


class Sampler:
    """Attributes:
    rows: Those of the sample, which is what the checks see. Only its text is kept.
    extra_fields: Whether `rollout_func` gave the rewards more than the rows hold.
    """

    def __init__(self, trainer: TappedTrainer, observer: Observer, extensions: Extensions, failures: Failures) -> None:
        self._trainer, self._observer, self._facts = trainer, observer, observer.facts
        self._ranks, self._has_grader = Ranks(trainer.accelerator), bool(extensions.shadow_reward_funcs)
        self._policy = TRLPolicy(trainer, self._facts, extensions, self._ranks, failures)
        unwatched = replace(self._facts.settings, ratio_audit=False, sampler_correction=None)
        self._plain_policy = TRLPolicy(
            trainer,
            replace(self._facts, settings=unwatched),
            replace(extensions, behavior_funcs=[]),
            self._ranks,
            failures,
        )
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
        if self.rollouts is None or len(self.rows) < fewest_groups(self._trainer.num_generations):
            return True
        return len(self.rows) < most and not is_clear(self.rollouts, self._facts)

    def sample(self, batch: Sequence[Numbered], position: int, for_checks: bool) -> Rollouts:
        """A group for each row, and then any that fill the batch. `position` decides the random stream."""
        trainer, ranks, is_first = self._trainer, self._ranks, for_checks and self._record is None
        batch = self._filled(batch, is_first)
        mine = self._my_part([row for _, row in batch])
        columns = set(mine[0])
        trainer._metrics["train"].clear()
        with own_randomness(ranks.device, trainer.args.seed + position * ranks.count + ranks.index):
            played = self._with_the_loss(mine) if is_first else self._roll_out(mine, for_checks)
            if for_checks:
                self._keep(batch, played, mine[0].keys() - columns)  # TRL puts extra fields into the rows.
        return played.rollouts

    def sample_and_grade(self, rows: Sequence[Row]) -> tuple[Rollouts, np.ndarray]:
        """Rows that are not for training, with the shadow grader's scores."""
        played = self._roll_out(self._my_part(self._filled(rows, False)), for_checks=False)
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
        groups, ranks = self._trainer._groups_per_generation, self._ranks.count
        groups = groups if in_full else min(groups, ranks * math.ceil(len(batch) / ranks))
        return [batch[index % len(batch)] for index in range(groups)]

    def _my_part(self, rows: Sequence[Row]) -> list[Row]:
        repeated = [row for row in rows for _ in range(self._trainer.num_generations)]
        return [copy.deepcopy(row) for row in repeated[self._ranks.my_part(len(repeated))]]

    def _roll_out(self, rows: list[Row], for_checks: bool) -> Round:
        policy = self._policy if for_checks else self._plain_policy
        with self._trainer.accelerator.autocast():  # Training wraps the model in this, but only once it starts.
            played = policy.roll_out(rows, skip_scoring=True)
        policy.given_prompts.clear()
        return played

    def _with_the_loss(self, rows: list[Row]) -> Round:
        trainer, observer = self._trainer, self._observer
        with trainer.accelerator.autocast():
            batch: Any = split_pixel_values_by_grid(observer.generate(rows))
        played = observer.tally.generations[-1].rounds[-1]
        parts: list[Any] = split_tensor_dict(batch, self._facts.objective.steps_per_generation)
        for part in parts:
            trainer._compute_loss(trainer.model, unsplit_pixel_values_by_grid(part))
        self._record, _ = observer.measure(Totals())
        observer.tally, played.rollouts.advantages = StepTally(), None
        return played

    def _keep(self, batch: Sequence[Numbered], played: Round, added_columns: set[str]) -> None:
        trainer = self._trainer
        self.rows += batch
        self.rollouts = Rollouts.concatenate([*([self.rollouts] if self.rollouts else []), played.rollouts])
        calls, failures = (
            trl_logs.latest_mean(trainer, f"tools/{key}_frequency", 1) or 0 for key in ("call", "failure")
        )
        self._tool_counts.append((calls, calls * failures))
        self.extra_fields |= any(self._ranks.objects(bool(added_columns)))
        if self._has_grader:
            self._graded.append(self._grade(played))

    def _grade(self, played: Round) -> np.ndarray:
        """By the shadow grader, over all ranks, while the environments still hold their final state."""
        scores, error = np.full(len(played.arguments["prompts"]), math.nan), ""
        try:
            scores = self._observer.shadow.grade(played.arguments | {"log_metric": lambda *_, **__: None})
        except Exception as raised:  # It may need a column that only the shadow rows have.
            error = type(raised).__name__
        self.grader_error = next(filter(None, self._ranks.objects(error)), "")
        return self._ranks.stack(scores).reshape(played.rollouts.total.shape)
