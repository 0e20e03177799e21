"""Chooses the solutions that are taught, and the batches that need no sampling.

A group with no success is taught from its row's solution, in the same update as the other groups. While nearly all
groups are like that, sampling finds little that the solutions do not show, so most batches are solutions alone.
Every rank runs the same teacher on the same gathered numbers, so all agree.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from .batches import Batch, rounded_up
from .feeds import Feed
from .ledger import MASTERED_RATE, UNSOLVED_RATE, Ledger, TaskStatus
from .scheduler import Draw
from .stages import Row

_FEWEST_GROUPS, _GROUPS = 4, 8  # by which sampling is judged
_MOSTLY_UNSOLVED = 0.75  # of those groups
_LITTLE_SIGNAL = 0.1
_FIRST_GAP, _LONGEST_GAP = 4, 32  # batches of solutions between two that are sampled
_SOLUTIONS = 32  # over which their probability is averaged
_LOSS_STEPS = 32  # So many steps' loss is compared with that of as many before.
_STILL_FALLING = 0.9  # of the earlier loss
# Rows that may be read for each solution that is wanted. The short scan is for every step of a run that mostly samples.
_LONG_SCAN, _SHORT_SCAN = 256, 16
_TASKS_REMEMBERED = 256
_STUCK = (TaskStatus.RESTING, TaskStatus.STAGED, TaskStatus.BLOCKED)


@dataclass
class Replay:
    """Solutions that went through the tools and the rewards as rollouts would. The lists have all ranks' rows."""

    batch: Batch  # this rank's rows
    scores: np.ndarray  # of the reward that decides success
    lengths: np.ndarray  # in trained tokens
    faults: list[str]  # why each cannot be taught whatever it scores, or ""
    samples: list[dict[str, Any]]


def has_solution(row: Row, column: str) -> bool:
    value = row.get(column)
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, list | tuple):
        return bool(value)
    return value is not None and not (isinstance(value, float) and math.isnan(value))


class Teacher:
    """Args:
    replay: Takes all ranks' rows, as many for each.
    feed: A cursor of its own over the training rows.
    groups: In one generation, over all ranks. A batch of solutions has as many prompts.
    """

    def __init__(
        self,
        replay: Callable[[list[Row]], Replay],
        feed: Feed,
        ledger: Ledger | None,
        facts: RunFacts,
        groups: int,
        rank_count: int,
        rank: int,
    ) -> None:
        self._replay, self._feed, self._ledger, self._facts = replay, feed, ledger, facts
        self._groups, self._rank_count, self._rank = groups, rank_count, rank
        self._column = str(facts.settings.solution_column)
        self._has_seen_the_column = False
        # These are stored:
        self._success: list[float] = []  # of the latest groups on the real task
        self._signal: list[bool] = []  # whether each of the latest groups trained
        self._steps: list[list[float]] = []  # of the latest steps that taught: solutions, their loss and probability
        self._tasks: deque[int] = deque(maxlen=_TASKS_REMEMBERED)  # that were taught last
        self._gap = 0
        self._left_of_gap = 0
        self._has_usable_solutions = True
        self._taught = 0
        self._rejected = 0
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
        if len(self._success) < _FEWEST_GROUPS or not self._has_usable_solutions:
            return False
        if not self._gap and np.mean(np.equal(self._success, 0)) < _MOSTLY_UNSOLVED:
            return False
        success = float(np.mean(self._success))
        if success >= MASTERED_RATE or self._are_learned:
            return False
        # Had it only the solutions' words, it would succeed as often as it writes them. The longer mean lags
        # behind a fast rise, and the shorter is noisy.
        if success > UNSOLVED_RATE + 2 * max(self._probability(_SOLUTIONS), self._probability(_GROUPS)):
            return False
        return self._loss_is_falling or bool(np.mean(self._signal) <= _LITTLE_SIGNAL)

    @property
    def is_working(self) -> bool:
        """Whether most batches are solutions alone, and their loss is falling."""
        return self._gap > 0 and self._has_usable_solutions and self._loss_is_falling

    def is_improving(self, task_key: int) -> bool:
        """Whether the task is being taught, and to some effect."""
        return task_key in self._tasks and self._loss_is_falling

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts) -> np.ndarray:
        """Learn from a round. Return which of its groups have no success, and a solution to be taught from."""
        judged, success, _ = moments(successes(rollouts.score, self._facts.settings))
        is_real = (rollouts.kinds != "stage") & (judged > 0)
        is_review = rollouts.kinds == "review"
        kept = max(_GROUPS, self._groups)
        self._success = [*self._success, *success[is_real & ~is_review].tolist()][-kept:]
        self._signal = [*self._signal, *(rollouts.routes[~is_review] == "train").tolist()][-kept:]
        return is_real & (success == 0) & [has_solution(draw.row, self._column) for draw in draws]

    def beside_sampling(self, draws: Sequence[Draw], rollouts: Rollouts, unsolved: np.ndarray) -> Batch | None:
        """Return the solutions to train on with a sampled batch. `unsolved` is what `observe` returned."""
        rows = [(draws[group].key, draws[group].row) for group in np.flatnonzero(unsolved).tolist()]
        if self.skips_sampling:
            self._gap = min(max(2 * self._gap, _FIRST_GAP), _LONGEST_GAP)
            rows += self._next_rows(self._groups - len(rows))
        else:
            self._gap = 0
            rows += self._rows_of_stuck_tasks()
        self._left_of_gap = self._gap
        return self._batch_of(rows, self._rank_count, rollouts.lengths[unsolved])

    def without_sampling(self, step: int) -> Batch | None:
        """Return a batch of solutions alone, or `None` if this one is to be sampled."""
        objective = self._facts.objective
        steps_per_batch = math.ceil(objective.micro_steps_per_batch / objective.gradient_accumulation_steps)
        is_last = step + steps_per_batch > (self._facts.planned_steps or math.inf)  # The verdict needs its rewards.
        # The loss is noisy, so whether it still falls is asked only once a gap is over.
        if not (self._left_of_gap and self._has_usable_solutions) or is_last or self._are_learned:
            return None
        self._left_of_gap -= 1
        micro_batches = self._rank_count * objective.steps_per_generation
        return self._batch_of(self._next_rows(rounded_up(self._groups, micro_batches)), micro_batches)

    def note_log_probs(self, batch: Batch, by_row: Tensor) -> None:
        """Take the log-likelihood of each of this rank's solutions in `batch`."""
        is_taught, known = batches.loss_mask(batch).any(dim=1), by_row.detach().float()
        self._totals += Totals(
            {"solutions": is_taught.sum(), "loss": -known.sum(), "probability": (known.exp() * is_taught).sum()}
        )

    def report(self, reduce: Callable[[Totals], dict[str, Any]]) -> tuple[TeachingEvidence, dict[str, float]]:
        """End an optimizer step, on all ranks. Return evidence for the checks, and metrics."""
        totals = reduce(self._totals) if self._totals.sums else {"solutions": 0}
        count = int(totals["solutions"])
        metrics = {"teaching/solutions": float(count)}
        if count and math.isfinite(totals["loss"]):
            loss, probability = float(totals["loss"] / count), float(totals["probability"] / count)
            self._steps = [*self._steps, [count, loss, probability]][-2 * _LOSS_STEPS :]
            metrics |= {"teaching/loss": loss, "teaching/probability": probability}
        evidence = TeachingEvidence(
            count, self.is_working, self._taught, self._rejected, self._rejection, self._lengths
        )
        self._totals, self._rejection, self._lengths = Totals(), None, None
        return evidence, metrics

    def describe(self) -> list[str]:
        """Return sentences for the verdict."""
        return [f"It taught {self._taught:,} solutions."] if self._taught else []

    def state_dict(self) -> dict[str, Any]:
        return {
            "feed": self._feed.state_dict(),
            "success": self._success,
            "signal": self._signal,
            "steps": self._steps,
            "tasks": list(self._tasks),
            "gap": self._gap,
            "left_of_gap": self._left_of_gap,
            "has_usable_solutions": self._has_usable_solutions,
            "taught": self._taught,
            "rejected": self._rejected,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load_state_dict(state["feed"], ())
        self._success, self._signal, self._steps = state["success"], state["signal"], state["steps"]
        self._tasks.extend(state["tasks"])
        self._gap, self._left_of_gap = state["gap"], state["left_of_gap"]
        self._has_usable_solutions = state["has_usable_solutions"]
        self._taught, self._rejected = state["taught"], state["rejected"]

    @property
    def _are_learned(self) -> bool:
        return self._probability(_SOLUTIONS) >= MASTERED_RATE

    def _probability(self, latest: int) -> float:
        """That the model wrote one of the `latest` solutions word for word, before it was trained on it."""
        solutions = total = 0.0
        for count, _, probability in reversed(self._steps):
            solutions += count
            total += count * probability
            if solutions >= latest:
                break
        return total / max(solutions, 1)

    @property
    def _loss_is_falling(self) -> bool:
        """The first few steps cannot tell, and get the benefit of the doubt."""
        losses = [loss for _, loss, _ in self._steps]
        half = len(losses) // 2
        return half < _FIRST_GAP or sum(losses[-half:]) < _STILL_FALLING * sum(losses[:half])

    def _next_rows(self, count: int, scan: int = _LONG_SCAN) -> list[tuple[int, Row]]:
        """Return the next rows that have a solution and are not mastered, each with the key of its task."""
        rows: list[tuple[int, Row]] = []
        for _ in range(scan * count):
            self._feed.hold_only(())
            self._feed.forget_latest()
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
        if count > 0 and scan == _LONG_SCAN and not (self._has_seen_the_column or self._taught):
            hint = did_you_mean(self._column, list(row))
            raise InputError(f"solution_column={self._column!r} is not in the dataset.{hint}")
        return rows

    def _rows_of_stuck_tasks(self) -> list[tuple[int, Row]]:
        """Routing seldom samples these while other tasks have signal, so their groups would seldom ask for help."""
        counts = self._ledger.counts() if self._ledger is not None else {}
        if not any(counts.get(status.name.lower()) for status in _STUCK) or self._are_learned:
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
            self._has_usable_solutions &= not self._gap
            return None
        size = rounded_up(len(rows), multiple_of)
        replay = self._replay([rows[index % len(rows)][1] for index in range(size)])
        is_first_copy = np.arange(size) < len(rows)
        has_fault = np.array([bool(fault) for fault in replay.faults])
        passes = is_correct(replay.scores, self._facts.settings) & ~has_fault
        # A judge that is down says nothing against a solution.
        self._note_rejected(replay, is_first_copy & ~passes & (has_fault | np.isfinite(replay.scores)))
        taught = is_first_copy & passes
        self._has_usable_solutions = bool(taught.any())
        if not taught.any():
            return None
        self._taught += int(taught.sum())
        self._tasks.extend(rows[index][0] for index in np.flatnonzero(taught))
        if own_lengths is not None and taught[: len(own_lengths)].any():
            compared = np.flatnonzero(taught[: len(own_lengths)])
            self._lengths = float(replay.lengths[compared].mean()), float(np.median(own_lengths[compared]))

        batch = replay.batch
        mine = torch.from_numpy(taught.reshape(self._rank_count, -1)[self._rank]).to(batch["tool_mask"].device)
        lengths = replay.lengths[taught]
        weight = token_weight(self._facts, max(self._groups, len(lengths)), float(lengths.mean()), self._rank_count)
        return batch | {"tool_mask": batch["tool_mask"] * mine[:, None], batches.SOLUTION_WEIGHT: torch.tensor(weight)}

    def _note_rejected(self, replay: Replay, is_rejected: np.ndarray) -> None:
        self._rejected += int(is_rejected.sum())
        if is_rejected.any():
            first = int(is_rejected.argmax())
            self._rejection = {"fault": replay.faults[first], "sample": replay.samples[first]}


def token_weight(facts: RunFacts, groups: int, tokens: float, rank_count: int) -> float:
    """A solution of so many `tokens` weighs as one of the `groups` would if each rollout had an advantage of 1."""
    if facts.objective.loss_type == "luspo":  # It does not divide by a length.
        tokens = 1
    elif facts.objective.loss_type == "dr_grpo":
        tokens = facts.max_completion_length or tokens
    return rank_count / (groups * tokens)  # The ranks' gradients are averaged.
