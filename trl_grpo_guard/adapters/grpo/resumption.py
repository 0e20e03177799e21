"""What a run takes over from its checkpoint, and what a rollback or the user changes on the way."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core.findings import Finding
from ...core.state_files import load_state
from ...engine.monitor import Monitor
from ..checkpoints import was_overwritten
from ..logs.replay import LogFeed
from ..ranks import attempt_together
from . import returning
from .observer import Observer
from .saving import Choice
from .tapped import TappedTrainer


def restore(checkpoint: Path, monitor: Monitor, observer: Observer) -> dict[str, Any]:
    """Load the guard's part of a checkpoint, and return it. One of stock TRL has none."""
    if was_overwritten(checkpoint) or (stored := load_state(checkpoint)) is None:
        return {}
    monitor.load_state_dict(stored["monitor"])
    if "experiments" in stored:  # A `GuardCallback` stores the monitor alone.
        observer.load_state_dict(stored)
    if not isinstance(stored.get("resume_learning_rate"), float | int | None):
        raise TypeError("resume_learning_rate is no number")
    return stored


class Resumption:
    """Attributes:
    already_said: How many of the monitor's findings are from before the restart.
    rollback: The number of the rollback that this resume completes, if it does.
    rate_by_hand: The `resume_learning_rate` that the checkpoints of this run already have.
    """

    def __init__(
        self, choice: Choice, stored: dict[str, Any], monitor: Monitor, observer: Observer, is_by_hand: bool
    ) -> None:
        """`stored` is what `restore` returned."""
        self._wanted_rate = monitor.facts.settings.resume_learning_rate if is_by_hand else None
        self.checkpoint, self._choice, self._monitor, self._observer = choice.checkpoint, choice, monitor, observer
        self._stored = stored
        self.already_said = len(monitor.log.findings)
        self.rate_by_hand: float | None = self._stored.get("resume_learning_rate")
        self.rollback: int | None = None

    def complete(self, trainer: TappedTrainer) -> None:
        """Call it once transformers has restored the weights and the optimizer."""
        monitor, step = self._monitor, trainer.state.global_step
        if "progress" not in self._stored.get("monitor", {}).get("checks", {}):
            monitor.contain(
                "reading the earlier logs", lambda: LogFeed(monitor).recall(trainer.state.log_history), True
            )
        self._complete_rollbacks(trainer)
        if self.rollback:
            returning.restore_callbacks(trainer.callback_handler.callbacks, trainer.state.stateful_callbacks)
        self._set_rate(trainer, self._wanted_rate)
        if (
            self.rollback
            and trainer.args.sync_ref_model
            and trainer.ref_model is not None
            and returning.can_reload(trainer)
        ):
            # The reference has been following the policy that collapsed.
            trainer.accelerator.unwrap_model(trainer.ref_model).load_state_dict(trainer.model.state_dict())
        else:
            compare = partial(self._observer.note_resume, step, self._stored.get("reference"))
            if error := attempt_together(compare, trainer.accelerator.num_processes)[1]:
                monitor.part_failed("comparing the reference", error, step, on_all_ranks=True)
        for finding in self._choice.damaged:
            monitor.log.add_past(replace(finding, step=step))
        self._stored = {}

    def _set_rate(self, trainer: TappedTrainer, rate: float | None) -> None:
        """Each value is applied once, or a restart would undo the rollbacks since."""
        if rate and rate != self.rate_by_hand:
            returning.set_peak_rate(trainer, rate)
            self.rate_by_hand = rate

    def _complete_rollbacks(self, trainer: TappedTrainer) -> None:
        log, made = self._monitor.log, self._monitor.rollbacks
        for rollback in self._choice.rollbacks[len(made) :]:
            made.append(rollback)
            self._set_rate(trainer, rollback.rate_by_hand)
            returning.scale_rate(trainer, rollback.factor)
            for finding in (Finding(**stored) for stored in rollback.findings):
                if finding.code != "guard.rolled_back" and finding not in log.findings:
                    log.add_past(finding)
            self.already_said, self.rollback = len(log.findings), len(made)
            allowed = self._monitor.facts.settings.max_rollbacks
            log.add_past(rollback.notice(len(made), allowed, returning.peak_rate(trainer)))
