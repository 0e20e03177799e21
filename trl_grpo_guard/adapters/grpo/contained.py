"""Runs the observer so that its errors, on whichever rank, cost the watching and not the run.

What it noted of a broken step cannot be trusted, so after one error it is off for good, on every rank. The guard then
goes on as `GuardCallback` does, with what the trainer logs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ...core.facts import Evidence
from ...core.records import StepRecord
from ...engine.batches import Batch
from ...engine.monitor import Monitor
from ..ranks import attempt_together
from .isolation import swapped
from .loss import ShapedLoss
from .observer import Observer
from .tally import StepTally
from .tape import Tape
from .tapped import TappedTrainer

T = TypeVar("T")
Rows = list[dict[str, Any]]


class ContainedObserver:
    def __init__(self, trainer: TappedTrainer, observer: Observer, monitor: Monitor, builds_the_batch: bool) -> None:
        """With `builds_the_batch`, stock TRL's batch is not the one that the user asked for, so it cannot stand in."""
        self._trainer, self._observer, self._monitor = trainer, observer, monitor
        self._builds_the_batch = builds_the_batch
        self._errors: list[Exception] = []  # of this rank, since the ranks last met
        self._trls_error: Exception | None = None
        self._is_on = True

    def generate(self, rows: Rows, by_trl: Callable[[Rows], Batch]) -> Batch:
        if self._builds_the_batch:
            return self._build(rows)
        roll_out, trls_own = self._trainer._roll_out, list[Batch]()

        def roll_out_and_keep(rows: Rows, tape: Tape) -> Batch:
            tape.errors_of_the_guard = self._errors
            try:
                batch = roll_out(rows, tape)
            except Exception as error:
                self._trls_error = error
                raise
            trls_own.append(dict(batch))
            self._raise_what_was_put_off()  # Only now, as all ranks must go through TRL's own collectives.
            return batch

        with swapped(self._trainer, _roll_out=roll_out_and_keep):
            batch = self._together(lambda: self._observer.generate(rows))
        return batch or (trls_own[0] if trls_own else by_trl(rows))

    def step_begins(self) -> None:
        if self._is_on:
            self._putting_off_errors(self._observer.step_begins)

    def add_loss(self, inputs: Batch, loss: ShapedLoss) -> None:
        if self._is_on or self._builds_the_batch:  # Routing asks the tally whether a step has any tokens.
            self._putting_off_errors(lambda: self._observer.tally.add_loss(inputs, loss))

    def before_update(self) -> StepRecord | None:
        def measure() -> StepRecord:
            self._raise_what_was_put_off()
            return self._observer.before_update()

        return self._together(measure)

    def updated(self) -> None:
        if self._is_on:
            self._putting_off_errors(lambda: self._observer.optimizer.tripwire.updated())

    def after_update(self, record: StepRecord | None, is_final: bool) -> StepRecord | None:
        def complete() -> StepRecord:
            self._raise_what_was_put_off()
            assert record is not None
            record.final = is_final
            self._observer.after_update(record)
            return record

        completed = self._together(complete)
        if not self._is_on:
            self._putting_off_errors(lambda: setattr(self._observer, "tally", StepTally()))
            self._errors.clear()
        return completed

    def _build(self, rows: Rows) -> Batch:
        roll_out, model = self._trainer._roll_out, self._trainer.model

        def roll_out_and_go_on_training(rows: Rows, tape: Tape) -> Batch:
            batch = roll_out(rows, tape)
            if not model.training:  # A reward function left it so, and TRL would take a refill for an evaluation.
                model.train()
            return batch

        with swapped(self._trainer, _roll_out=roll_out_and_go_on_training):
            generation = self._observer.assemble(rows)
        self._together(lambda: self._observer.note_generation(generation))
        return generation.batch

    def _putting_off_errors(self, action: Callable[[], None]) -> None:
        """For what a rank does by itself. The others hear of an error when they next meet."""
        try:
            action()
        except Exception as error:
            self._errors.append(error)

    def _raise_what_was_put_off(self) -> None:
        if self._errors:
            raise self._errors[0]

    def _together(self, action: Callable[[], T]) -> T | None:
        if not self._is_on:
            return None
        ranks = self._trainer.accelerator.num_processes
        result, error = attempt_together(action, ranks, lambda error: error is self._trls_error)
        if error:
            self._is_on, self._observer.has_updated = False, True
            self._monitor.facts.evidence = frozenset({Evidence.LOGS})
            consequence = "From here on it reads only the logs: it skips no update, and does not adapt β."
            self._monitor.part_failed("watching a step", error, self._monitor.step + 1, True, consequence)
        return result
