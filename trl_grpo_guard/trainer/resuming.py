"""Which checkpoint a run goes on from, and what it takes over. A rollback is such a resume."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerState, set_seed

from ..monitor.decisions import Rollback
from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..monitor.monitor import Monitor
from ..routing.feeds import content_key
from .checkpoints import RunCheckpoints, clear_abandoned, forget_rollbacks, load_rollbacks, rollbacks_apply_to
from .compat import TRLTrainer
from .gradients import peak_rate
from .updates import scale_rate, set_peak_rate

PagedState = dict[tuple[Tensor, str], Tensor]  # by parameter, and key in the optimizer's state


@dataclass
class Resume:
    """Attributes:
    rollbacks: All that the run has decided on, also after this checkpoint was saved.
    is_by_hand: Whether the user asked for it, and not a rollback in this process.
    unusable: The checkpoints and files that could not be used, each with the reason.
    stored: The guard's state in the checkpoint. One of stock TRL has none.
    already_said: How many of the watch's findings are from before the restart.
    completed_rollback: The number of the rollback that this resume completes, if it does.
    rate_by_hand: The `resume_learning_rate` that the checkpoints of this run already have.
    paged_state: What `release_state` returned, where this is a rollback.
    """

    checkpoint: Path
    rollbacks: list[Rollback]
    is_by_hand: bool
    unusable: dict[Path, str]
    stored: dict[str, Any] = field(default_factory=dict)
    already_said: int = 0
    completed_rollback: int | None = None
    rate_by_hand: float | None = None
    paged_state: PagedState = field(default_factory=dict)

    @classmethod
    def plan(
        cls, checkpoints: RunCheckpoints, asked: bool | str | Path, rollbacks: list[Rollback], may_delete: bool
    ) -> "Resume":
        """Choose the same whole checkpoint on every rank. With no `rollbacks`, those stored in its folder count."""
        folder, on_each_node = checkpoints.folder, checkpoints.on_each_node
        named = None if isinstance(asked, bool) else Path(asked)
        is_by_hand, unusable = not rollbacks, {}
        if is_by_hand and (named is None or named.resolve().parent == folder.resolve()):
            stored = on_each_node(partial(load_rollbacks, folder))[0]
            if isinstance(stored, Path):
                unusable[stored] = "it cannot be read, so only the rollbacks from before that checkpoint count"
            else:
                rollbacks = stored
        if rollbacks and (named is None or named.is_dir()):
            on_each_node(partial(clear_abandoned, folder, rollbacks, may_delete, named))
        checkpoint, passed_over = checkpoints.choose(asked)
        if rollbacks and is_by_hand and not on_each_node(partial(rollbacks_apply_to, checkpoint, rollbacks))[0]:
            on_each_node(partial(forget_rollbacks, folder))
            rollbacks = []
        return cls(checkpoint, rollbacks, is_by_hand, passed_over | unusable)

    def complete(self, trainer: TRLTrainer, watch: Monitor) -> None:
        """Apply what rollbacks and the user change, once transformers has restored the weights and the optimizer."""
        self.already_said = len(watch.log.findings)
        self.rate_by_hand = self.stored.get("resume_learning_rate")
        _page_again(trainer.optimizer, self.paged_state)
        for rollback in self.rollbacks[len(watch.rollbacks) :]:
            self._complete_rollback(trainer, watch, rollback)
        if self.completed_rollback:
            _restore_callbacks(trainer.callback_handler.callbacks, trainer.state.stateful_callbacks)
        if self.is_by_hand:
            self._set_rate(trainer, watch.facts.settings.resume_learning_rate)
        step = trainer.state.global_step
        for path, reason in self.unusable.items():
            values: dict[str, Any] = {"subject": str(path), "reason": reason, "checkpoint": self.checkpoint.name}
            watch.log.add_past(make_finding("checkpoint.damaged", step, **values))

    def _complete_rollback(self, trainer: TRLTrainer, watch: Monitor, rollback: Rollback) -> None:
        watch.rollbacks.append(rollback)
        self._set_rate(trainer, rollback.rate_by_hand)
        scale_rate(trainer.optimizer, trainer.lr_scheduler, rollback.factor)
        known = [finding.without_text() for finding in watch.log.findings]
        for finding in (Finding(**stored) for stored in rollback.findings):
            if finding.code != "guard.rolled_back" and finding not in known:
                watch.log.add_past(finding)
        self.already_said = len(watch.log.findings)
        self.completed_rollback = len(watch.rollbacks)
        allowed = watch.facts.settings.max_rollbacks
        watch.log.add_past(rollback.notice(len(watch.rollbacks), allowed, peak_rate(trainer.optimizer)))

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


def release_state(optimizer: Optimizer) -> PagedState:
    """Empty the optimizer, or the device would hold two copies of its state while one loads.

    Returns the buffers of bitsandbytes' paged optimizers, which it never frees and does not use again on loading.
    """
    paged = {
        (parameter, key): value
        for parameter, state in optimizer.state.items()
        for key, value in state.items()
        if getattr(value, "is_paged", False)
    }
    optimizer.state.clear()
    return paged


def _page_again(optimizer: Optimizer, paged_state: PagedState) -> None:
    for (parameter, key), buffer in paged_state.items():
        state = optimizer.state.get(parameter, {})
        if key in state:
            buffer.copy_(state[key])
            state[key] = buffer


def _restore_callbacks(callbacks: Sequence[Any], stored: Any) -> None:
    """Such as the patience of `EarlyStoppingCallback`, which must not count the abandoned evaluations."""
    for name, states in stored.items():
        own = [each for each in callbacks if type(each).__name__ == name]
        # With several of one class, each save appends their states to a list.
        latest = states[-len(own) :] if isinstance(states, list) else [states]
        for callback, state in zip(own, latest, strict=False):
            vars(callback).update(state.get("attributes", {}))


def choose_best_again(state: TrainerState, key: str, saved: dict[int, Path]) -> None:
    """A checkpoint of stock TRL has its best model by the loss, and no reward can be compared with that."""
    scores = {int(row["step"]): row[key] for row in state.log_history if row.get(key) is not None}
    if state.best_metric is None or state.best_metric in scores.values():
        return
    step = max(scores.keys() & saved.keys(), key=lambda step: (scores[step], -step), default=None)
    state.best_global_step, state.best_metric = step, None if step is None else scores[step]
    state.best_model_checkpoint = None if step is None else str(saved[step])


def reseed(seed: int, rollback: int, stream: int) -> None:
    """With the checkpoint's own random streams, the run would draw the very samples that led it astray."""
    set_seed(content_key(["rollback", seed, rollback, stream]) % 2**32)
