"""Saves the trainer's checkpoints, spares the last good one, and leaves the loop to stop or to roll back."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints, sort_checkpoints

from ..monitor.checkpoints import TRAINER_STATE, checkpoints_in
from ..monitor.decisions import Decision, Rollback
from ..monitor.errors import InputError, NonFiniteWeightsError
from ..monitor.monitor import Monitor
from ..report.files import RunFiles
from .checkpoints import (
    ABANDONED,
    INTERRUPTED,
    RunCheckpoints,
    delete_checkpoint,
    save_guard_state,
    save_successes,
    set_aside,
)
from .compat import TRLTrainer, patched
from .distributed import RandomState, Ranks
from .resuming import PagedState, release_state, save_rollbacks
from .weights import bytes_to_save, is_finite

# As the system, safetensors and torch put it.
_NO_ROOM = re.compile("No space left|quota exceeded|file write failed|unexpected pos", re.IGNORECASE)


class RollbackSignal(BaseException):
    """Leaves transformers' loop without ending the run. A callback's `except Exception` must not catch it.

    A rollback is a resume inside the same call of `train`. It is stored before anything is changed, and whatever resume
    comes next completes it. So a kill at any moment loses neither the count nor the lowered rate.
    """

    def __init__(self, rollbacks: list[Rollback], then_stop: bool, paged_state: PagedState) -> None:
        self.rollbacks = rollbacks
        self.then_stop = then_stop
        self.paged_state = paged_state


class Checkpointer:
    """Every rank has one.

    Args:
        guard_state: Gives what the guard stores in a checkpoint.
        files: The run's files, on the rank that writes them.

    Attributes:
        stops_after_rollback: Something asked for a stop in the step of the rollback that has just been made.
        rate_by_hand: The `resume_learning_rate` that this run's checkpoints already have.
    """

    def __init__(
        self,
        trainer: TRLTrainer,
        monitor: Monitor,
        checkpoints: RunCheckpoints,
        guard_state: Callable[[], dict[str, Any]],
        files: RunFiles | None,
    ) -> None:
        self._trainer, self._monitor, self._checkpoints = trainer, monitor, checkpoints
        self._guard_state, self._files, self._ranks = guard_state, files, Ranks(trainer.accelerator)
        self._until_the_end = ExitStack()
        self._spares_one = False
        self._is_saving = False
        self._is_spoiled = False  # The weights hold inf or NaN.
        self._is_given_up = False  # They go into no `checkpoint-N`.
        self._rotates = True
        self._pending_save: Path | None = None  # for a stop
        self._pending_rollbacks: list[Rollback] = []  # all of the run's, the new one last
        self.stops_after_rollback = False
        self.rate_by_hand: float | None = None

    @property
    def is_saving_off(self) -> bool:
        return self._is_given_up or self.stops_after_rollback

    def reserve_room(self) -> None:
        """For the next checkpoint, and for the model that the script saves at the end."""
        if self._files:
            saves_checkpoints = self._trainer.args.save_strategy != "no"
            self._files.reserved = self._bytes_needed(with_optimizer=False)
            self._files.reserved += self._bytes_needed(with_optimizer=True) if saves_checkpoints else 0

    def with_room(self, save: Callable[[], Any], with_optimizer: bool) -> Any:
        """Call `save`. The guard's own files give way to it, also where only its failure shows a quota."""
        self._contain(lambda: self._make_room(self._bytes_needed(with_optimizer)))
        try:
            return save()
        except Exception as error:
            if not _NO_ROOM.search(str(error)) or self._ranks.count > 1:  # The other ranks would not save again.
                raise
        self._contain(partial(self._make_room, float("inf")))
        return save()

    def save(self, run_dir: Path, save_checkpoint: Callable[[], None]) -> None:
        """Make transformers' regular save, with the guard's state in it."""
        trainer, checkpoints, step = self._trainer, self._checkpoints, self._trainer.state.global_step
        checkpoints.folder = run_dir  # A hyperparameter search has one for each trial.
        checkpoint = checkpoints.path_at(step)
        # A callback before ours may save at once, as transformers' own does on SIGTERM.
        is_spoiled = trainer._settings.skip_non_finite and self._contain(partial(is_finite, trainer.model)) is False
        if any(self._ranks.objects(is_spoiled)) or self.is_saving_off:
            # That save makes the folder first, and an empty one would be taken by the next resume.
            if [path.name for path in checkpoint.glob("*")] == ["checkpoint-is-incomplete.txt"]:
                shutil.rmtree(checkpoint, ignore_errors=True)
            return

        self._is_saving = True
        last_good_step = self._contain(self._monitor.step_to_keep)
        uploads: list[str] = []
        # An upload waits until the checkpoint is on record, as it may raise, and until its arguments have their limit.
        with patched(trainer, _push_from_checkpoint=uploads.append):
            if last_good_step is None and self._rotates:
                self._write(checkpoint, save_checkpoint)
                self._spares_one = False
            else:
                self._write_without_rotating(checkpoint, save_checkpoint)
        self._contain(partial(checkpoints.note_saved, step))
        for folder in uploads:
            trainer._push_from_checkpoint(folder)
        if last_good_step is not None and self._rotates and trainer.args.should_save:
            self._contain(partial(self._rotate_but_spare, last_good_step, checkpoint))
        self._is_saving = False
        if self._monitor.is_in_trouble and trainer.control.should_training_stop:
            self._keep_all_until_the_end()

    def save_on_a_crash(self, random_state: RandomState | None, is_intact: Callable[[int], bool]) -> Path | None:
        """Save the last finished step, and return the checkpoint that is best to resume from."""
        trainer, checkpoints, step = self._trainer, self._checkpoints, self._trainer.state.global_step
        regular = checkpoints.newest_until(step)
        if step in checkpoints.own() or self._is_saving or self._is_given_up:
            return regular
        if self._ranks.count > 1 or not is_finite(trainer.model):
            return regular
        is_sound = False
        with suppress(Exception):
            is_sound = not self._monitor.is_in_trouble and is_intact(step)
        if random_state is not None:
            random_state.restore()
        saved = checkpoints.path_at(step, INTERRUPTED)
        self._save_aside(saved, is_sound)
        # A job that is restarted after each crash must not fill the disk.
        if (trainer.args.save_total_limit or 0) > 0 and (is_sound or checkpoints_in(checkpoints.folder)):
            for path in set(checkpoints.folder.glob(f"*{INTERRUPTED}-checkpoint-*")) - {saved}:
                delete_checkpoint(path)
        return saved if is_sound else regular or saved

    def carry_out(self, decision: Decision, control: TrainerControl) -> None:
        """Tell transformers' loop what to do next. `after_step` does the rest."""
        if decision.roll_back is not None:
            rollbacks = [*self._monitor.rollbacks, replace(decision.roll_back, rate_by_hand=self.rate_by_hand)]
            if not self._trainer._is_sharded:
                self._pending_rollbacks, self._is_given_up = rollbacks, True
                control.should_log = True
                control.should_evaluate = control.should_save = False
                return
            self._save_rollbacks(rollbacks)
            self._monitor.stop_instead(decision.roll_back, _how_to_resume(decision.roll_back.checkpoint))
        if self._monitor.stopped_by is None:
            return
        planned = self._checkpoints.last_save
        is_regular = planned == self._checkpoints.path_at(self._trainer.state.global_step)
        if not (is_regular or self._is_given_up):
            self._pending_save, self._is_given_up = planned, True
            self._keep_all_until_the_end()
        self._rotates &= control.should_save  # Stock TRL would have saved, and so rotated, too.
        self._is_spoiled |= decision.weights_are_spoiled
        control.should_training_stop = control.should_log = True
        control.should_save = is_regular
        control.should_evaluate &= planned is not None

    def after_step(self) -> None:
        """Once the step is logged, make the save of a stop, or leave the loop for a rollback."""
        state, control = self._trainer.state, self._trainer.control
        if self._pending_save is not None:
            target, self._pending_save = self._pending_save, None
            self._save_aside(target)
        if self._pending_rollbacks:
            self._save_rollbacks(self._pending_rollbacks)
            is_stopping = control.should_training_stop and state.global_step < state.max_steps
            paged_state = release_state(self._trainer.optimizer)
            raise RollbackSignal(self._pending_rollbacks, any(self._ranks.objects(is_stopping)), paged_state)

    def refuse_spoiled_weights(self) -> None:
        """Stock TRL raises when it next samples from them, so a script never gets to save or push them."""
        args, state = self._trainer.args, self._trainer.state
        is_replaced = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if self._is_spoiled and state.global_step < state.max_steps and not is_replaced:
            kept = self._checkpoints.newest_until(state.global_step)
            raise NonFiniteWeightsError(
                f"The weights hold inf or NaN after step {state.global_step}, so training has stopped. "
                + (f"The last checkpoint is {kept}." if kept else "There is no checkpoint from before.")
            )

    def close(self, releases_the_spared: bool) -> None:
        self._until_the_end.close()
        if releases_the_spared and self._spares_one:
            limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
            self._contain(partial(rotate_checkpoints, str(self._checkpoints.folder), limit, best, use_mtime=True))

    def _write(self, checkpoint: Path, save_checkpoint: Callable[[], None], is_sound: bool = False) -> None:
        trainer = self._trainer

        def save_state() -> None:
            # transformers writes this file last. In a folder that is written over, it would vouch for a torn save.
            (checkpoint / TRAINER_STATE).unlink(missing_ok=True)
            state = self._guard_state()
            successes = state.pop("successes")
            state |= {"resume_learning_rate": self.rate_by_hand, "is_sound": is_sound}
            if successes and trainer._settings.rollout_log_mb:
                with suppress(OSError):  # The rest of the state matters more.
                    folder, step = self._checkpoints.folder, trainer.state.global_step
                    state["successes_file"] = save_successes(folder, step, successes)
            save_guard_state(checkpoint, state, trainer.state)

        def save() -> None:
            if trainer.args.should_save:  # It comes first, so that an upload finds it there.
                self._contain(save_state)
            save_checkpoint()

        self.with_room(save, with_optimizer=True)
        trainer.accelerator.wait_for_everyone()

    def _write_without_rotating(self, checkpoint: Path, save_checkpoint: Callable[[], None]) -> None:
        trainer = self._trainer
        with patched(trainer.args, save_total_limit=None):
            self._write(checkpoint, save_checkpoint)
        if trainer.args.should_save and checkpoint.is_dir():
            torch.save(trainer.args, checkpoint / TRAINING_ARGS_NAME)  # This time with the limit that the user set.

    def _save_aside(self, target: Path, is_sound: bool = False) -> None:
        """A save that stock TRL would not make. It is not uploaded, and replaces or rotates out none of stock's."""
        trainer, staging = self._trainer, target.with_name("_guard_saving")
        checkpoint = staging / self._checkpoints.path_at(trainer.state.global_step).name
        save_checkpoint = partial(super(TRLTrainer, trainer)._save_checkpoint, trainer.model_wrapped, None)
        try:
            with (
                patched(trainer.state, best_model_checkpoint=trainer.state.best_model_checkpoint),
                patched(trainer, _get_output_dir=lambda trial: str(staging), _push_from_checkpoint=lambda folder: None),
            ):
                self._write(checkpoint, save_checkpoint, is_sound)
            if trainer.args.should_save:
                set_aside(checkpoint, target)
            trainer.accelerator.wait_for_everyone()
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _rotate_but_spare(self, last_good_step: int, newest: Path) -> None:
        """transformers' rotation protects one checkpoint, which is the best by the user's metric. This is a second."""
        checkpoints, args, best = self._checkpoints, self._trainer.args, self._trainer.state.best_model_checkpoint
        limit = args.save_total_limit or 0
        if limit <= 0 or not newest.is_dir():
            return
        oldest_first = [Path(path) for path in sort_checkpoints(str(checkpoints.folder), use_mtime=True)]
        unprotected = [path for path in oldest_first[:-1] if best is None or path != Path(best)]
        surplus = unprotected[: max(len(oldest_first) - limit, 0)]

        # The start of a fall is an estimate that can move. If it moves too far back, the oldest is the best there is.
        spared = checkpoints.newest_until(last_good_step) or next(iter(checkpoints.own().values()), None)
        if spared not in surplus and self._trainer._settings.max_rollbacks:
            # A slow fall may have begun already, so the one extra place goes to the next older of this run's own.
            spared = next((path for path in reversed(surplus) if path in checkpoints.own().values()), None)
        size = sum(path.stat().st_size for path in newest.rglob("*") if path.is_file())
        has_room_for_the_next = shutil.disk_usage(newest).free >= 1.1 * size
        self._spares_one = spared in surplus and has_room_for_the_next
        for path in surplus:
            if path != spared or not self._spares_one:
                delete_checkpoint(path)

    def _bytes_needed(self, with_optimizer: bool) -> int:
        return bytes_to_save(self._trainer.model, with_optimizer and not self._trainer.args.save_only_model)

    def _make_room(self, needed: float) -> None:
        """Stored rollouts go first. Then saves of the guard's own that a later checkpoint of this run has outdated."""
        if self._files is None:
            return
        self._files.make_room(needed)
        folder, newest = self._checkpoints.folder, max(self._checkpoints.own(), default=0)
        outdated = [path for step, path in checkpoints_in(folder, INTERRUPTED).items() if step < newest]
        for path in [*checkpoints_in(folder, ABANDONED).values(), *outdated]:
            if shutil.disk_usage(folder).free < needed:
                delete_checkpoint(path)

    def _save_rollbacks(self, rollbacks: list[Rollback]) -> None:
        if self._trainer.accelerator.is_main_process:
            with suppress(OSError, ValueError):  # It then holds for as long as this process lives.
                save_rollbacks(self._trainer._run_folder, rollbacks)

    def _keep_all_until_the_end(self) -> None:
        """With a limit of 1, transformers ends by deleting all but the best checkpoint."""
        self._until_the_end.enter_context(patched(self._trainer.args, save_total_limit=None))

    def _contain(self, action: Callable[[], Any]) -> Any:
        return self._monitor.contain("saving", action)


def require_an_early_save(args: TrainingArguments, state: TrainerState) -> None:
    by, strategy = ("eval", args.eval_strategy) if args.save_strategy == "best" else ("save", args.save_strategy)
    steps = getattr(state, f"{by}_steps")
    if strategy == "steps" and steps >= state.max_steps:
        setting, fix = f"{by}_steps={steps}", f"Lower {by}_steps."
    elif strategy == "epoch" and state.num_train_epochs <= 1:
        setting, fix = f"{by}_strategy='epoch' and one epoch", f"Set {by}_strategy='steps' and {by}_steps."
    else:
        return
    raise InputError(
        f"max_rollbacks needs checkpoints to go back to, and with {setting} there is none before the last of "
        f"{state.max_steps} steps. {fix}"
    )


def _how_to_resume(checkpoint: str) -> str:
    """For an engine that cannot reload in place. The resume itself completes the rollback."""
    launcher = Path(sys.argv[0])
    if launcher.name == "grpo-guard" or launcher.parent.parent.name == "trl_grpo_guard":
        return f"run: {shlex.join(['grpo-guard', *sys.argv[1:], '--resume_from_checkpoint', checkpoint])}"
    return f"start the script again with: trainer.train(resume_from_checkpoint={checkpoint!r})"
