"""Which checkpoint a run goes on from, and what it takes over. A rollback is such a resume."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerState, TrainingArguments, set_seed

from ..monitor import storage
from ..monitor.checkpoints import TRAINER_STATE, are_of_two_runs, checkpoints_in, log_history, why_not_whole
from ..monitor.decisions import Rollback
from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..monitor.monitor import Monitor
from ..monitor.storage import WRONG_SHAPE
from ..monitor.upgrades import upgraded_rollback
from ..routing.feeds import content_key
from .checkpoints import ABANDONED, INTERRUPTED, STOPPED, EachNode, RunCheckpoints, load_guard_state, move_aside
from .compat import TRLTrainer
from .gradients import peak_rate
from .updates import scale_rate, set_peak_rate

PagedState = dict[tuple[Tensor, str], Tensor]  # by parameter, and key in the optimizer's state


# Which checkpoint.


def _readable_state(checkpoint: Path) -> dict[str, Any]:
    with suppress(OSError, *WRONG_SHAPE):
        return load_guard_state(checkpoint) or {}
    return {}


def _resumable_in(output_dir: Path) -> dict[int, Path]:
    """Those that stock TRL would choose from. Only where there are none, saves on a crash that were found sound."""
    on_a_crash = checkpoints_in(output_dir, INTERRUPTED).items()
    return checkpoints_in(output_dir) or {
        step: path for step, path in on_a_crash if _readable_state(path).get("is_sound")
    }


def nothing_to_resume(asked: bool | str | Path, output_dir: Path) -> str | None:
    """The message, if so."""
    if not isinstance(asked, bool):
        return None if Path(asked).is_dir() else f"resume_from_checkpoint: there is no folder {asked}."
    if _resumable_in(output_dir):
        return None
    lack = f"No valid checkpoint found for resume_from_checkpoint: there is no checkpoint in {output_dir}."
    aside = checkpoints_in(output_dir, INTERRUPTED) | checkpoints_in(output_dir, STOPPED)
    if aside:
        lack += f" The weights in {aside[max(aside)]} are not known to be good; to resume from them, name that folder."
    return f"{lack} Leave it unset to start anew."


def resume_on_the_config(args: TrainingArguments) -> bool | str:
    """What `args.resume_from_checkpoint` asks for. A command line gives it as text."""
    asked = args.resume_from_checkpoint
    if not asked or str(asked).lower() in ("false", "none"):
        return False
    return True if str(asked).lower() == "true" else str(asked)


def checkpoint_to_resume(
    asked: bool | str | Path | None, args: TrainingArguments, on_each_node: EachNode
) -> bool | str | Path:
    """What the call of `train` asks for, or else the config. There, `True` also serves a script's first start."""
    if asked is not None:
        return asked
    asked = resume_on_the_config(args)
    if asked is True:
        folder = Path(str(args.output_dir))
        return any(on_each_node(lambda: any(why_not_whole(path) is None for path in _resumable_in(folder).values())))
    return asked


def choose_checkpoint(checkpoints: RunCheckpoints, asked: bool | str | Path) -> tuple[Path, dict[Path, str]]:
    """Return the checkpoint to resume from, and the later ones that were passed over, each with the reason."""
    folder, on_each_node = checkpoints.folder, checkpoints.on_each_node
    lacks = on_each_node(partial(nothing_to_resume, asked, folder))
    if all(lacks):
        raise InputError(lacks[0])
    if not isinstance(asked, bool):
        # Whatever else is wrong with a checkpoint that the user names, transformers decides if it will do.
        if all(on_each_node(lambda: log_history(Path(asked)) is None)):
            raise InputError(
                f"{asked} is no whole checkpoint: it has no readable {TRAINER_STATE}. With "
                "resume_from_checkpoint=True, the newest whole one is taken."
            )
        return Path(asked), {}

    on_any_node = on_each_node(partial(_resumable_in, folder))
    by_step = {step: path for found in on_any_node for step, path in found.items()}
    passed_over: dict[Path, str] = {}
    for _, checkpoint in sorted(by_step.items(), reverse=True):
        lack = checkpoints.why_not_whole(checkpoint)
        if lack is None and on_each_node(partial(_is_of_an_earlier_run, checkpoint))[0]:
            lack = "it is of an earlier run in this folder, which you can resume by naming it"
        if lack is None:
            return checkpoint, passed_over
        passed_over[checkpoint] = lack
    reasons = "".join(f" {path.name} is not whole: {reason}." for path, reason in passed_over.items())
    raise InputError(
        f"No valid checkpoint found in {folder}.{reasons} Leave resume_from_checkpoint unset to start anew."
    )


def _is_of_an_earlier_run(checkpoint: Path) -> bool:
    """Whether another run has saved a whole checkpoint into the folder since, though at a lower step."""
    whole = [path for path in checkpoints_in(checkpoint.parent).values() if why_not_whole(path) is None]
    latest = max(whole, key=lambda path: (path / TRAINER_STATE).stat().st_mtime_ns, default=checkpoint)
    return are_of_two_runs(log_history(checkpoint) or [], log_history(latest) or [])


# What the run takes over.


@dataclass
class Resume:
    """One return to a checkpoint, from its choice until training goes on.

    Attributes:
        rollbacks: All that the run has decided on, also after this checkpoint was saved.
        is_by_hand: Whether the user asked for it, and not a rollback in this process.
        unusable: The checkpoints and files that could not be used, each with the reason.
        stored: The guard's state in the checkpoint. One of stock TRL has none.
        already_said: How many of the findings are from before the restart.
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
        is_by_hand = not rollbacks
        unusable = {}
        if is_by_hand and (named is None or named.resolve().parent == folder.resolve()):
            stored = on_each_node(partial(_load_rollbacks, folder))[0]
            if isinstance(stored, Path):
                unusable[stored] = "it cannot be read, so only the rollbacks from before that checkpoint count"
            else:
                rollbacks = stored
        if rollbacks and (named is None or named.is_dir()):
            on_each_node(partial(_clear_abandoned, folder, rollbacks, may_delete, named))
        checkpoint, passed_over = choose_checkpoint(checkpoints, asked)
        if rollbacks and is_by_hand and not on_each_node(partial(_rollbacks_apply_to, checkpoint, rollbacks))[0]:
            on_each_node(partial(_forget_rollbacks, folder))
            rollbacks = []
        return cls(checkpoint, rollbacks, is_by_hand, passed_over | unusable)

    def complete(self, trainer: TRLTrainer, monitor: Monitor) -> None:
        """Apply what rollbacks and the user change, once transformers has restored the weights and the optimizer."""
        self.already_said = len(monitor.log.findings)
        self.rate_by_hand = self.stored.get("resume_learning_rate")
        _page_again(trainer.optimizer, self.paged_state)
        for rollback in self.rollbacks[len(monitor.rollbacks) :]:
            self._complete_rollback(trainer, monitor, rollback)
        if self.completed_rollback:
            _restore_callbacks(trainer.callback_handler.callbacks, trainer.state.stateful_callbacks)
        if self.is_by_hand:
            self._set_rate(trainer, monitor.facts.settings.resume_learning_rate)
        step = trainer.state.global_step
        for path, reason in self.unusable.items():
            values: dict[str, Any] = {"subject": str(path), "reason": reason, "checkpoint": self.checkpoint.name}
            monitor.log.add_past(make_finding("checkpoint.damaged", step, **values))

    def _complete_rollback(self, trainer: TRLTrainer, monitor: Monitor, rollback: Rollback) -> None:
        monitor.rollbacks.append(rollback)
        self._set_rate(trainer, rollback.rate_by_hand)
        scale_rate(trainer.optimizer, trainer.lr_scheduler, rollback.factor)
        known = [finding.without_text() for finding in monitor.log.findings]
        for finding in (Finding(**stored) for stored in rollback.findings):
            if finding.code != "guard.rolled_back" and finding not in known:
                monitor.log.add_past(finding)
        self.already_said = len(monitor.log.findings)
        self.completed_rollback = len(monitor.rollbacks)
        allowed = monitor.facts.settings.max_rollbacks
        monitor.log.add_past(rollback.notice(len(monitor.rollbacks), allowed, peak_rate(trainer.optimizer)))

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


def choose_best_again(state: TrainerState, key: str, saved: dict[int, Path]) -> None:
    """A checkpoint of stock TRL has its best model by the loss, and no reward can be compared with that."""
    scores = {int(row["step"]): row[key] for row in state.log_history if row.get(key) is not None}
    if state.best_metric is None or state.best_metric in scores.values():
        return
    step = max(scores.keys() & saved.keys(), key=lambda step: (scores[step], -step), default=None)
    state.best_global_step = step
    state.best_metric = None if step is None else scores[step]
    state.best_model_checkpoint = None if step is None else str(saved[step])


def ignored_learning_rate(
    args: TrainingArguments, step: int, optimizer: Optimizer | None, lowered: float = 1.0
) -> list[Finding]:
    """A note, if a resume has restored another rate than the config's. `lowered` is what rollbacks have done to it."""
    groups = optimizer.param_groups if optimizer and step else ()
    rates = [float(group["initial_lr"]) for group in groups if "initial_lr" in group]
    if not rates or any(math.isclose(rate, args.learning_rate * share) for share in (1, lowered) for rate in rates):
        return []
    return [make_finding("resume.ignored", step, "learning_rate", given=args.learning_rate, peak=max(rates))]


# Rollbacks.


def save_rollbacks(folder: Path, rollbacks: Sequence[Rollback]) -> None:
    guard, latest = folder / storage.GUARD_DIR, rollbacks[-1]
    abandoned = [row for row in storage.read_metrics(guard / storage.METRICS_FILE) if row["step"] > latest.to_step]
    storage.write_lines(guard / storage.ABANDONED_DIR / f"{len(rollbacks)}.jsonl", abandoned)
    storage.write_json(guard / storage.ROLLBACKS_FILE, {"rollbacks": [asdict(rollback) for rollback in rollbacks]})


def _load_rollbacks(folder: Path) -> list[Rollback] | Path:
    """A file that cannot be read is moved aside, and its new path returned."""
    path = folder / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    try:
        return [storage.from_stored(Rollback, upgraded_rollback(each)) for each in storage.read_json(path)["rollbacks"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except storage.NewerFormatError:
        raise
    except WRONG_SHAPE:
        return move_aside(path, "unreadable") or path


def _rollbacks_apply_to(checkpoint: Path, rollbacks: Sequence[Rollback]) -> bool:
    """A run without the guard may have reused the folder. Its checkpoint counts only if a rollback went back to it."""
    if _readable_state(checkpoint):
        return True
    record = checkpoint.parent / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    was_there = record.exists() and (checkpoint / TRAINER_STATE).stat().st_mtime <= record.stat().st_mtime
    return was_there and Path(rollbacks[-1].checkpoint).name == checkpoint.name


def _forget_rollbacks(folder: Path) -> None:
    for name in (storage.ROLLBACKS_FILE, storage.ABANDONED_DIR):
        move_aside(folder / storage.GUARD_DIR / name, "earlier")


def _clear_abandoned(folder: Path, rollbacks: Sequence[Rollback], may_delete: bool, asked: Path | None) -> None:
    """A later resume must not take a checkpoint from the steps that a rollback gave up, unless it names it."""
    for step, checkpoint in checkpoints_in(folder).items():
        giving_it_up = [number for number, each in enumerate(rollbacks) if each.to_step < step <= each.from_step]
        if not giving_it_up or (asked is not None and checkpoint.resolve() == asked.resolve()):
            continue
        state = _readable_state(checkpoint)
        # One that knows of the rollback was saved when those steps were run again.
        if state and len(state["monitor"].get("rollbacks", [])) <= giving_it_up[-1]:
            aside = move_aside(checkpoint, ABANDONED)  # in one move, so that a kill leaves no part of it
            if may_delete and aside:
                shutil.rmtree(aside, ignore_errors=True)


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


def reseed(seed: int, rollback: int, stream: int) -> None:
    """With the checkpoint's own random streams, the run would draw the very samples that led it astray."""
    set_seed(content_key(["rollback", seed, rollback, stream]) % 2**32)
