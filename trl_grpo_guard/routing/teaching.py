"""Chooses the solutions that are taught, and the batches that need no sampling.

A group with no success is taught from its row's solution, in the same update as the other groups. While nearly all
groups are like that, sampling finds little that the solutions do not show, so most batches are solutions alone.
Every rank runs the same teacher on the same gathered numbers, so all agree.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..monitor.errors import InputError
from ..monitor.records import RunFacts, TeachingEvidence
from ..monitor.rollouts import Rollouts, is_correct, moments, successes
from ..settings import did_you_mean
from ..stats.totals import Totals
from . import batches
from .batches import Batch, Collectives, rounded_up
from .feeds import Feed
from .ledger import Ledger, TaskStatus
from .lifecycle import MASTERED_RATE, UNSOLVED_RATE
from .scheduler import Draw
from .stages import Row

_FEWEST_GROUPS, _RECENT_GROUPS = 4, 8  # by which sampling is judged
_MOSTLY_UNSOLVED = 0.75  # of those groups
_LITTLE_SIGNAL = 0.1
_FIRST_GAP, _LONGEST_GAP = 4, 32  # A gap here is the batches of solutions between two that are sampled.
_RECENT_SOLUTIONS = 32  # over which their probability is averaged
_LOSS_STEPS = 32  # So many steps' loss is compared with that of as many before.
_STILL_FALLING = 0.9  # of the earlier loss
# Rows that may be read for each solution that is wanted. The short scan is for every step of a run that mostly samples.
_LONG_SCAN, _SHORT_SCAN = 256, 16
_TASKS_REMEMBERED = 256
_STUCK = (TaskStatus.RESTING, TaskStatus.STAGED, TaskStatus.BLOCKED)


@dataclass
class ScoredSolution:
    """A solution that went through the tools and the rewards as a rollout would."""

    score: float  # of the reward that decides success
    length: int  # in trained tokens
    fault: str  # why it cannot be taught whatever it scores, or ""
    sample: dict[str, Any]


@dataclass
class _TeacherState:
    """The names of the fields are stored."""

    success: list[float] = field(default_factory=list)  # of the latest groups on the real task
    signal: list[bool] = field(default_factory=list)  # whether each of the latest groups trained
    steps: list[list[float]] = field(default_factory=list)  # the latest that taught: solutions, loss and probability
    tasks: list[int] = field(default_factory=list)  # that were taught last
    gap: int = 0
    left_of_gap: int = 0
    has_usable_solutions: bool = True
    taught: int = 0
    rejected: int = 0


def has_solution(row: Row, column: str) -> bool:
    value = row.get(column)
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, list | tuple):
        return bool(value)
    return value is not None and not (isinstance(value, float) and math.isnan(value))


class Teacher:
    """Gives the solutions to train on, beside a sampled batch or in place of one.

    Args:
        score: Takes all ranks' rows, as many for each. Returns this rank's batch, and all ranks' solutions.
        feed: A cursor of its own over the training rows.
        groups: In one generation, over all ranks. A batch of solutions has as many prompts.
    """

    def __init__(
        self,
        score: Callable[[list[Row]], tuple[Batch, list[ScoredSolution]]],
        feed: Feed,
        ledger: Ledger | None,
        facts: RunFacts,
        groups: int,
        ranks: Collectives,
    ) -> None:
        self._score = score
        self._feed = feed
        self._ledger = ledger
        self._facts = facts
        self._groups = groups
        self._ranks = ranks
        self._column = str(facts.settings.solution_column)
        self._has_seen_the_column = False
        self._state = _TeacherState()
        # Since the last report:
        self._totals = Totals()
        self._rejection: dict[str, Any] | None = None
        self._lengths: tuple[float, float] | None = None

    @property
    def skips_sampling(self) -> bool:
        """Whether the solutions teach more than sampling would.

        That starts when nearly all groups fail. It ends when the solutions are learned, when the model succeeds in
        words of its own, or when their loss has stopped falling and the rewards have something else to offer.
        """
        if len(self._state.success) < _FEWEST_GROUPS or not self._state.has_usable_solutions:
            return False
        if not self._state.gap and np.mean(np.equal(self._state.success, 0)) < _MOSTLY_UNSOLVED:
            return False
        success = float(np.mean(self._state.success))
        if success >= MASTERED_RATE or self._are_learned:
            return False
        # Had it only the solutions' words, it would succeed as often as it writes them. The longer mean lags
        # behind a fast rise, and the shorter is noisy.
        if success > UNSOLVED_RATE + 2 * max(self._probability(_RECENT_SOLUTIONS), self._probability(_RECENT_GROUPS)):
            return False
        return self._loss_is_falling or bool(np.mean(self._state.signal) <= _LITTLE_SIGNAL)

    @property
    def is_working(self) -> bool:
        """Whether most batches are solutions alone, and their loss is falling."""
        return self._state.gap > 0 and self._state.has_usable_solutions and self._loss_is_falling

    @property
    def improving_tasks(self) -> Collection[int]:
        """The keys of the tasks that are being taught, and to some effect."""
        return self._state.tasks if self._loss_is_falling else ()

    def observe(self, rollouts: Rollouts) -> None:
        """Learn from a round how well sampling is doing."""
        success = self._success_on_the_real_task(rollouts)
        is_review = rollouts.kinds == "review"
        kept = max(_RECENT_GROUPS, self._groups)
        self._state.success = [*self._state.success, *success[np.isfinite(success) & ~is_review].tolist()][-kept:]
        self._state.signal = [*self._state.signal, *(rollouts.routes[~is_review] == "train").tolist()][-kept:]

    def needs_its_solution(self, draws: Sequence[Draw], rollouts: Rollouts) -> np.ndarray:
        """Return which groups have no success, and a solution to be taught from."""
        has_one = [has_solution(draw.row, self._column) for draw in draws]
        return (self._success_on_the_real_task(rollouts) == 0) & has_one

    def beside_sampling(self, draws: Sequence[Draw], rollouts: Rollouts) -> Batch | None:
        """Return the solutions to train on with a sampled batch."""
        unsolved = self.needs_its_solution(draws, rollouts)
        rows = [(draws[group].key, draws[group].row) for group in np.flatnonzero(unsolved).tolist()]
        if self.skips_sampling:
            self._state.gap = min(max(2 * self._state.gap, _FIRST_GAP), _LONGEST_GAP)
            rows += self._next_rows(self._groups - len(rows))
        else:
            self._state.gap = 0
            rows += self._rows_of_stuck_tasks()
        self._state.left_of_gap = self._state.gap
        return self._batch_of(rows, self._ranks.count, rollouts.lengths[unsolved])

    def without_sampling(self, step: int) -> Batch | None:
        """Return a batch of solutions alone, or `None` if this one is to be sampled."""
        objective = self._facts.objective
        steps_per_batch = math.ceil(objective.micro_steps_per_batch / objective.gradient_accumulation_steps)
        is_last = step + steps_per_batch > (self._facts.planned_steps or math.inf)  # The verdict needs its rewards.
        # The loss is noisy, so whether it still falls is asked only once a gap is over.
        if not (self._state.left_of_gap and self._state.has_usable_solutions) or is_last or self._are_learned:
            return None
        self._state.left_of_gap -= 1
        micro_batches = self._ranks.count * objective.steps_per_generation
        return self._batch_of(self._next_rows(rounded_up(self._groups, micro_batches)), micro_batches)

    def note_log_probs(self, batch: Batch, by_row: Tensor) -> None:
        """Take the log-likelihood of each of this rank's solutions in `batch`."""
        is_taught = batches.loss_mask(batch).any(dim=1)
        known = by_row.detach().float()
        self._totals += Totals(
            {"solutions": is_taught.sum(), "loss": -known.sum(), "probability": (known.exp() * is_taught).sum()}
        )

    def report(self) -> tuple[TeachingEvidence, dict[str, float]]:
        """End an optimizer step, on all ranks. Return evidence for the checks, and metrics."""
        totals = self._ranks.reduce(self._totals) if self._totals.sums else {"solutions": 0}
        count = int(totals["solutions"])
        metrics = {"teaching/solutions": float(count)}
        if count and math.isfinite(totals["loss"]):
            loss = float(totals["loss"] / count)
            probability = float(totals["probability"] / count)
            self._state.steps = [*self._state.steps, [count, loss, probability]][-2 * _LOSS_STEPS :]
            metrics |= {"teaching/loss": loss, "teaching/probability": probability}
        evidence = TeachingEvidence(
            count, self.is_working, self._state.taught, self._state.rejected, self._rejection, self._lengths
        )
        self._totals = Totals()
        self._rejection = self._lengths = None
        return evidence, metrics

    def describe(self) -> list[str]:
        """Return sentences for the verdict."""
        return [f"It taught {self._state.taught:,} solutions."] if self._state.taught else []

    def state_dict(self) -> dict[str, Any]:
        return {"feed": self._feed.state_dict(), **asdict(self._state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load_state_dict(state["feed"], ())
        self._state = _TeacherState(**{name: value for name, value in state.items() if name != "feed"})

    def _success_on_the_real_task(self, rollouts: Rollouts) -> np.ndarray:
        """Return each group's share of successes. It is NaN for a stage, and for a group that was not scored."""
        _, success, _ = moments(successes(rollouts.score, self._facts.settings))
        return np.where(rollouts.kinds == "stage", np.nan, success)

    @property
    def _are_learned(self) -> bool:
        return self._probability(_RECENT_SOLUTIONS) >= MASTERED_RATE

    def _probability(self, latest: int) -> float:
        """That the model wrote one of the `latest` solutions word for word, before it was trained on it."""
        solutions = total = 0.0
        for count, _, probability in reversed(self._state.steps):
            solutions += count
            total += count * probability
            if solutions >= latest:
                break
        return total / max(solutions, 1)

    @property
    def _loss_is_falling(self) -> bool:
        """The first few steps cannot tell, and get the benefit of the doubt."""
        losses = [loss for _, loss, _ in self._state.steps]
        half = len(losses) // 2
        return half < _FIRST_GAP or sum(losses[-half:]) < _STILL_FALLING * sum(losses[:half])

    def _next_rows(self, count: int, scan: int = _LONG_SCAN) -> list[tuple[int, Row]]:
        """Return the next rows that have a solution and are not mastered, each with the key of its task."""
        rows: list[tuple[int, Row]] = []
        for _ in range(scan * count):
            self._feed.forget()
            position = self._feed.advance()
            row = self._feed.row(position)
            self._has_seen_the_column |= self._column in row
            if not has_solution(row, self._column):
                continue
            key = self._feed.task_key(position, self._facts.settings.task_column) if self._ledger is not None else 0
            if self._status(key) != TaskStatus.MASTERED:
                rows.append((key, row))
            if len(rows) == count:
                break
        # A stream may not declare its columns.
        if count > 0 and scan == _LONG_SCAN and not (self._has_seen_the_column or self._state.taught):
            hint = did_you_mean(self._column, list(row))
            raise InputError(f"solution_column={self._column!r} is not in the dataset.{hint}")
        return rows

    def _rows_of_stuck_tasks(self) -> list[tuple[int, Row]]:
        """Routing seldom samples these while other tasks have signal, so their groups would seldom ask for help."""
        if self._ledger is None or not self._ledger.has_any(*_STUCK) or self._are_learned:
            return []
        return [(key, row) for key, row in self._next_rows(self._groups, _SHORT_SCAN) if self._status(key) in _STUCK]

    def _status(self, key: int) -> int | None:
        task = None if self._ledger is None else self._ledger.get(key)
        return None if task is None else task.status

    def _batch_of(
        self, rows: list[tuple[int, Row]], multiple_of: int, own_lengths: np.ndarray | None = None
    ) -> Batch | None:
        """Return this rank's share of the solutions. Those that fail, and copies that fill it up, are masked.

        `own_lengths` are those of the model's completions for the first rows.
        """
        if not rows:
            self._state.has_usable_solutions &= not self._state.gap
            return None
        size = rounded_up(len(rows), multiple_of)
        batch, solutions = self._score([rows[index % len(rows)][1] for index in range(size)])
        taught = np.zeros(size, bool)
        taught[: len(rows)] = self._accept(solutions[: len(rows)])
        self._state.has_usable_solutions = bool(taught.any())
        if not taught.any():
            return None
        self._state.taught += int(taught.sum())
        self._state.tasks += [rows[index][0] for index in np.flatnonzero(taught)]
        del self._state.tasks[:-_TASKS_REMEMBERED]
        lengths = np.array([solution.length for solution in solutions])
        if own_lengths is not None and taught[: len(own_lengths)].any():
            compared = np.flatnonzero(taught[: len(own_lengths)])
            self._lengths = float(lengths[compared].mean()), float(np.median(own_lengths[compared]))

        mine = torch.from_numpy(taught[self._ranks.my_part(size)]).to(batch["tool_mask"].device)
        groups = max(self._groups, int(taught.sum()))
        weight = token_weight(self._facts, groups, float(lengths[taught].mean()), self._ranks.count)
        return batch | {"tool_mask": batch["tool_mask"] * mine[:, None], batches.SOLUTION_WEIGHT: torch.tensor(weight)}

    def _accept(self, solutions: list[ScoredSolution]) -> list[bool]:
        """Return which can be taught, and count those that are rejected."""
        passes = [not each.fault and is_correct(each.score, self._facts.settings) for each in solutions]
        failed = [each for each, has_passed in zip(solutions, passes, strict=True) if not has_passed]
        # A judge that is down says nothing against a solution.
        rejected = [each for each in failed if each.fault or math.isfinite(each.score)]
        self._state.rejected += len(rejected)
        if rejected:
            self._rejection = {"fault": rejected[0].fault, "sample": rejected[0].sample}
        return passes


def token_weight(facts: RunFacts, groups: int, tokens: float, rank_count: int) -> float:
    """A solution of so many `tokens` weighs as one of the `groups` would if each rollout had an advantage of 1."""
    if facts.objective.loss_type == "luspo":  # It does not divide by a length.
        tokens = 1
    elif facts.objective.loss_type == "dr_grpo":
        tokens = facts.max_completion_length or tokens
    return rank_count / (groups * tokens)  # The ranks' gradients are averaged.
