"""Which checkpoint a run goes on from, and what it takes over. A rollback is such a resume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed
from trl import GRPOConfig

from ..monitor import keys
from ..monitor.decisions import Rollback
from ..monitor.errors import InputError
from ..monitor.feed import LogFeed
from ..monitor.findings import Finding
from ..monitor.storage import load_state
from ..monitor.watch import Watch
from ..routing.feeds import content_key
from .checkpoints import (
    Judge,
    RunCheckpoints,
    clear_abandoned,
    forget_rollbacks,
    load_rollbacks,
    rollbacks_apply_to,
    was_overwritten,
)
from .compat import TRLTrainer
from .distributed import attempt_together
from .gradients import peak_rate
from .observer import Observer
from .updates import scale_rate, set_peak_rate


@dataclass(frozen=True)
class Choice:
    checkpoint: Path
    damaged: list[Finding]  # one for each that was moved aside
    rollbacks: list[Rollback]  # all that the run has decided on, also after this checkpoint was saved


def choose_checkpoint(
    checkpoints: RunCheckpoints, args: GRPOConfig, asked: bool | str | Path, rollbacks: list[Rollback], load: Judge
) -> Choice:
    """The same whole checkpoint on every rank. With no `rollbacks`, those stored in its folder count."""
    folder, on_each_node = checkpoints.folder, checkpoints.on_each_node
    named = None if isinstance(asked, bool) else Path(asked)

    def stored_rollbacks() -> list[Rollback] | Path:
        return load_rollbacks(folder) if named is None or named.resolve().parent == folder.resolve() else []

    def clear() -> None:
        if named is None or named.is_dir():
            clear_abandoned(folder, rollbacks, (args.save_total_limit or 0) > 0, named)

    is_in_process, stored = bool(rollbacks), rollbacks or on_each_node(stored_rollbacks)[0]
    if rollbacks := [] if isinstance(stored, Path) else stored:
        on_each_node(clear)
    checkpoint, damaged = checkpoints.choose(asked, not args.save_only_model, load)
    if rollbacks and not is_in_process and not on_each_node(partial(rollbacks_apply_to, checkpoint, rollbacks))[0]:
        on_each_node(partial(forget_rollbacks, folder))
        rollbacks = []
    findings = [_damaged("checkpoint", path, damage, checkpoint) for path, damage in damaged.items()]
    if isinstance(stored, Path):
        lost = "it cannot be read, so only the rollbacks from before that checkpoint count"
        findings.append(_damaged("record of rollbacks", str(stored), lost, checkpoint))
    return Choice(checkpoint, findings, rollbacks)


def _damaged(what: str, path: str, damage: str, instead: Path) -> Finding:
    return Finding(
        "checkpoint.damaged",
        "warning",
        0,
        f"A damaged {what} was moved aside to {path}, and the run resumes from {instead.name}.",
        {"summary": f"{damage}."},
        "delete it once you no longer need it.",
        subject=path,
    )


def restore(checkpoint: Path, watch: Watch, observer: Observer) -> dict[str, Any]:
    """Load the guard's part of a checkpoint, and return it. One of stock TRL has none."""
    if was_overwritten(checkpoint) or (stored := load_state(checkpoint)) is None:
        return {}
    watch.load_state_dict(stored["monitor"])
    if "experiments" in stored:  # A `GuardCallback` stores the watch alone.
        observer.load_state_dict(stored)
    if not isinstance(stored.get("resume_learning_rate"), float | int | None):
        raise TypeError("resume_learning_rate is no number")
    return stored


class Resumption:
    """What a run takes over from its checkpoint, and what a rollback or the user changes on the way.

    Attributes:
        already_said: How many of the watch's findings are from before the restart.
        rollback: The number of the rollback that this resume completes, if it does.
        rate_by_hand: The `resume_learning_rate` that the checkpoints of this run already have.
    """

    def __init__(
        self, choice: Choice, stored: dict[str, Any], watch: Watch, observer: Observer, is_by_hand: bool
    ) -> None:
        """`stored` is what `restore` returned."""
        self._wanted_rate = watch.facts.settings.resume_learning_rate if is_by_hand else None
        self.checkpoint, self._choice, self._watch, self._observer = choice.checkpoint, choice, watch, observer
        self._stored = stored
        self.already_said = len(watch.log.findings)
        self.rate_by_hand: float | None = stored.get("resume_learning_rate")
        self.rollback: int | None = None

    def complete(self, trainer: TRLTrainer) -> None:
        """Call it once transformers has restored the weights and the optimizer."""
        watch, step = self._watch, trainer.state.global_step
        if not watch.history[keys.UPDATED].count:  # It is a checkpoint of stock TRL, or of the first release.
            watch.contain("reading the earlier logs", lambda: LogFeed(watch).recall(trainer.state.log_history), True)
        self._complete_rollbacks(trainer)
        if self.rollback:
            _restore_callbacks(trainer.callback_handler.callbacks, trainer.state.stateful_callbacks)
        self._set_rate(trainer, self._wanted_rate)
        if self.rollback and trainer.args.sync_ref_model and trainer.ref_model is not None and not trainer._is_sharded:
            # The reference has been following the policy that collapsed.
            trainer.accelerator.unwrap_model(trainer.ref_model).load_state_dict(trainer.model.state_dict())
        else:
            compare = partial(self._observer.note_resume, step, self._stored.get("reference"))
            if error := attempt_together(compare, trainer.accelerator.num_processes)[1]:
                watch.part_failed("comparing the reference", error, step, on_all_ranks=True)
        for finding in self._choice.damaged:
            watch.log.add_past(replace(finding, step=step))
        self._stored = {}

    def _set_rate(self, trainer: TRLTrainer, rate: float | None) -> None:
        """Each value is applied once, or a restart would undo the rollbacks since."""
        if not rate or rate == self.rate_by_hand:
            return
        if not peak_rate(trainer.optimizer):
            raise InputError(
                "resume_learning_rate scales the checkpoint's schedule, and its learning rate is 0 throughout."
            )
        set_peak_rate(trainer, rate)
        self.rate_by_hand = rate

    def _complete_rollbacks(self, trainer: TRLTrainer) -> None:
        log, made = self._watch.log, self._watch.rollbacks
        for rollback in self._choice.rollbacks[len(made) :]:
            made.append(rollback)
            self._set_rate(trainer, rollback.rate_by_hand)
            scale_rate(trainer.optimizer, trainer.lr_scheduler, rollback.factor)
            for finding in (Finding(**stored) for stored in rollback.findings):
                if finding.code != "guard.rolled_back" and finding not in log.findings:
                    log.add_past(finding)
            self.already_said, self.rollback = len(log.findings), len(made)
            allowed = self._watch.facts.settings.max_rollbacks
            log.add_past(rollback.notice(len(made), allowed, peak_rate(trainer.optimizer)))


def _restore_callbacks(callbacks: Sequence[Any], stored: Any) -> None:
    """Such as the patience of `EarlyStoppingCallback`, which must not count the abandoned evaluations."""
    for name, states in stored.items():
        own = [each for each in callbacks if type(each).__name__ == name]
        # With several of one class, each save appends their states to a list.
        for callback, state in zip(own, states[-len(own) :] if isinstance(states, list) else [states], strict=False):
            vars(callback).update(state.get("attributes", {}))


def reseed(seed: int, count: int, rank: int) -> None:
    """With the checkpoint's own random streams, the run would draw the very samples that led it astray."""
    set_seed(content_key(["rollback", seed, count, rank]) % 2**32)
