"""Carries out a rollback, as a resume inside the same call of `train`.

It is written down before anything is changed, and whatever resume comes next completes it. So a kill at any moment
loses neither the count nor the lowered rate.
"""

import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, set_seed
from transformers.integrations.neftune import deactivate_neftune

from ...core import storage
from ...core.decision import Rollback
from ...core.errors import InputError
from ...core.findings import stored_finding
from ...core.shapes import WRONG_SHAPE, from_stored
from ...core.state_files import STATE_FILE
from ...routing.feeds import content_key
from ..checkpoints import checkpoints_in, has_guard_state, move_aside
from .tapped import TappedTrainer

_LISTS_OF_RATES = ("base_lrs", "_last_lr", "min_lrs", "max_lrs")


class GoBack(BaseException):
    """Leaves transformers' loop without ending the run. A callback's `except Exception` must not catch it."""

    def __init__(self, rollbacks: list[Rollback], then_stop: bool) -> None:
        self.rollbacks, self.then_stop = rollbacks, then_stop


def write_down(folder: Path, rollbacks: Sequence[Rollback]) -> None:
    guard, latest = folder / storage.GUARD_DIR, rollbacks[-1]
    abandoned = [row for row in storage.read_metrics(guard / storage.METRICS_FILE) if row["step"] > latest.to_step]
    storage.write_lines(guard / storage.ABANDONED_DIR / f"{len(rollbacks)}.jsonl", abandoned)
    storage.write_json(guard / storage.ROLLBACKS_FILE, {"rollbacks": [asdict(rollback) for rollback in rollbacks]})


def written_down(folder: Path) -> list[Rollback] | Path:
    """A file that cannot be read is moved aside, and its new path returned."""
    path = folder / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    try:
        rollbacks = [from_stored(Rollback, stored) for stored in storage.read_json(path)["rollbacks"]]
        for stored in (stored for rollback in rollbacks for stored in rollback.findings):
            stored_finding(stored)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except storage.NewerFormatError:
        raise
    except WRONG_SHAPE:
        return move_aside(path, "damaged") or path
    return rollbacks


def apply_to(checkpoint: Path, rollbacks: Sequence[Rollback]) -> bool:
    """A run without the guard may have reused the folder. Its checkpoint counts only if a rollback went back to it."""
    if has_guard_state(checkpoint):
        return True
    record = checkpoint.parent / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    was_there = record.exists() and (checkpoint / "trainer_state.json").stat().st_mtime <= record.stat().st_mtime
    return was_there and Path(rollbacks[-1].checkpoint).name == checkpoint.name


def forget(folder: Path) -> None:
    for name in (storage.ROLLBACKS_FILE, storage.ABANDONED_DIR):
        move_aside(folder / storage.GUARD_DIR / name, "earlier")


def restore_callbacks(callbacks: Sequence[Any], stored: Any) -> None:
    """Such as the patience of `EarlyStoppingCallback`, which must not count the abandoned evaluations."""
    for name, states in stored.items():
        own = [each for each in callbacks if type(each).__name__ == name]
        # With several of one class, each save appends their states to a list.
        for callback, state in zip(own, states[-len(own) :] if isinstance(states, list) else [states], strict=False):
            vars(callback).update(state.get("attributes", {}))


def clear_abandoned(folder: Path, rollbacks: Sequence[Rollback], may_delete: bool, asked: Path | None) -> None:
    """A later resume must not take a checkpoint from the steps that a rollback gave up, unless it names it."""
    for step, checkpoint in checkpoints_in(folder).items():
        if not has_guard_state(checkpoint) or (asked is not None and checkpoint.resolve() == asked.resolve()):
            continue
        if any(
            each.to_step < step <= each.from_step for each in rollbacks[_rollbacks_before(checkpoint, len(rollbacks)) :]
        ):
            aside = move_aside(checkpoint, "abandoned")  # in one move, so that a kill leaves no part of it
            if may_delete and aside:
                shutil.rmtree(aside, ignore_errors=True)


def _rollbacks_before(checkpoint: Path, if_unknown: int) -> int:
    try:
        return len(storage.read_json(checkpoint / STATE_FILE)["monitor"].get("rollbacks", []))
    except (OSError, *WRONG_SHAPE):
        return if_unknown


def can_reload(trainer: TappedTrainer) -> bool:
    return not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def how_to_go_on(checkpoint: str) -> str:
    """For an engine that cannot reload in place. The resume itself completes the rollback."""
    launcher = Path(sys.argv[0])
    if launcher.name == "grpo-guard" or launcher.parent.parent.name == "trl_grpo_guard":
        return f"run: {shlex.join(['grpo-guard', *sys.argv[1:], '--resume_from_checkpoint', checkpoint])}"
    return f"start the script again with: trainer.train(resume_from_checkpoint={checkpoint!r})"


def leave_the_loop(trainer: TappedTrainer) -> None:
    """Undo what the end of training would have, and what TRL keeps from one step to the next."""
    trainer._forget_the_step()
    if trainer.neftune_noise_alpha is not None:
        deactivate_neftune(trainer.model, trainer.neftune_hook_handle, trainer.accelerator)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
            callback.training_bar.close()


def peak_rate(trainer: TappedTrainer) -> float:
    return max(float(group.get("initial_lr", group["lr"])) for group in trainer.optimizer.param_groups)


def set_peak_rate(trainer: TappedTrainer, rate: float) -> None:
    if not (peak := peak_rate(trainer)):
        raise InputError(
            "resume_learning_rate scales the checkpoint's schedule, and its learning rate is 0 throughout."
        )
    scale_rate(trainer, rate / peak)


def scale_rate(trainer: TappedTrainer, factor: float) -> None:
    """The whole schedule keeps its shape. Later checkpoints store it so."""
    for group in trainer.optimizer.param_groups:
        group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    _scale_schedule(trainer.lr_scheduler, factor)


def _scale_schedule(scheduler: Any, factor: float) -> None:
    own = vars(scheduler)
    own.update({key: [rate * factor for rate in own[key]] for key in _LISTS_OF_RATES if key in own})
    own.update({key: own[key] * factor for key in ("eta_min",) if key in own})
    for inner in [*own.get("_schedulers", ()), *filter(None, [own.get("scheduler")])]:
        _scale_schedule(inner, factor)


def reseed(trainer: TappedTrainer, count: int) -> None:
    """With the checkpoint's own random streams, the run would draw the very samples that led it astray."""
    set_seed(content_key(["rollback", trainer.args.seed, count, trainer.accelerator.process_index]) % 2**32)
