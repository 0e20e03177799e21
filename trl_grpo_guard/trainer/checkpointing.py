"""The trainer's checkpoints: saving and rotating them, and leaving the loop to stop or to roll back."""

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
from transformers.trainer_utils import sort_checkpoints

from ..monitor.decisions import Decision, Rollback
from ..monitor.errors import InputError, NonFiniteWeightsError
from ..monitor.storage import discard_state, save_state
from ..monitor.watch import Watch
from .checkpoints import (
    INTERRUPTED,
    RunCheckpoints,
    begin_saving,
    checkpoints_in,
    finish_saving,
    save_rollbacks,
    set_aside,
)
from .compat import TRLTrainer, patched
from .distributed import Ranks, Streams
from .observer import Observer
from .updates import is_finite


class RollbackSignal(BaseException):
    """Leaves transformers' loop without ending the run. A callback's `except Exception` must not catch it.

    A rollback is a resume inside the same call of `train`. It is stored before anything is changed, and whatever resume
    comes next completes it. So a kill at any moment loses neither the count nor the lowered rate.
    """

    def __init__(self, rollbacks: list[Rollback], then_stop: bool) -> None:
        self.rollbacks, self.then_stop = rollbacks, then_stop


class Checkpointer:
    """Saves checkpoints whole, rotates them, and carries out a decision to stop or to go back."""

    def __init__(self, trainer: TRLTrainer, watch: Watch, observer: Observer, checkpoints: RunCheckpoints) -> None:
        self._trainer, self._watch, self._observer, self._checkpoints = trainer, watch, observer, checkpoints
        self._ranks, self._contain = Ranks(trainer.accelerator), watch.contain
        self._until_the_end = ExitStack()
        self._spares_one = self._is_saving = self._is_spoiled = False
        self._is_given_up = False  # The weights go into no `checkpoint-N`.
        self._rotates = True
        self._pending_save: Path | None = None  # for a stop
        self._pending_rollbacks: list[Rollback] = []  # all of the run's, the new one last
        self.stops_after_rollback = False  # Something asked for a stop in the step of the rollback.
        self.rate_by_hand: float | None = None  # the `resume_learning_rate` that this run's checkpoints already have

    @property
    def is_saving_off(self) -> bool:
        return self._is_given_up or self.stops_after_rollback

    def save(self, run_dir: Path, save_checkpoint: Callable[[], None]) -> None:
        """It is uploaded, and old checkpoints are rotated out, only once it is whole on every rank."""
        trainer, checkpoints = self._trainer, self._checkpoints
        checkpoints.folder = run_dir  # A hyperparameter search has one for each trial.
        checkpoint, saves = run_dir / f"checkpoint-{trainer.state.global_step}", trainer.args.should_save
        # A callback before ours may save at once, as transformers' own does on SIGTERM.
        are_finite = not trainer._settings.skip_non_finite or self._contain("saving", partial(is_finite, trainer.model))
        if False in self._ranks.objects(are_finite) or self.is_saving_off:
            # That save makes the folder first, and an empty one would be taken by the next resume.
            if [path.name for path in checkpoint.glob("*")] == ["checkpoint-is-incomplete.txt"]:
                shutil.rmtree(checkpoint, ignore_errors=True)
            return
        self._is_saving = True
        last_good_step = self._contain("sparing a checkpoint", self._watch.step_to_keep)
        uploads = self._write(checkpoint, save_checkpoint)
        self._contain("listing checkpoints", partial(checkpoints.note_saved, trainer.state.global_step))
        for folder in uploads:
            trainer._push_from_checkpoint(folder)
        if saves and self._rotates:
            spared = self._in_the_folder("sparing a checkpoint", partial(self._to_spare, last_good_step, checkpoint))
            self._in_the_folder("rotating checkpoints", partial(self._rotate, spared))
        self._is_saving = False
        if self._watch.is_in_trouble and trainer.control.should_training_stop:
            self._keep_all_until_the_end()

    def save_on_a_crash(self, streams: Streams | None) -> Path | None:
        """Save the last finished step, and return the checkpoint that is best to resume from."""
        trainer, checkpoints, step = self._trainer, self._checkpoints, self._trainer.state.global_step
        regular, is_sound = checkpoints.newest_until(step), False
        if step in checkpoints.own() or self._is_saving or self._is_given_up:
            return regular
        if self._ranks.count > 1 or not is_finite(trainer.model):
            return regular
        with suppress(Exception):
            is_sound = not self._watch.is_in_trouble and self._observer.recall.is_intact(step)
        if streams is not None:
            streams.restore()
        self._save_aside(saved := checkpoints.path_at(step, INTERRUPTED), is_sound)
        # A job that is restarted after each crash must not fill the disk.
        if (trainer.args.save_total_limit or 0) > 0 and (is_sound or checkpoints_in(checkpoints.folder)):
            for path in set(checkpoints.folder.glob(f"*{INTERRUPTED}-checkpoint-*")) - {saved}:
                shutil.rmtree(path, ignore_errors=True)
        return saved if is_sound else regular or saved

    def carry_out(self, decision: Decision, control: TrainerControl) -> None:
        watch = self._watch
        if decision.roll_back is not None:
            rollbacks = [*watch.rollbacks, replace(decision.roll_back, rate_by_hand=self.rate_by_hand)]
            if not self._trainer._is_sharded:
                self._pending_rollbacks, self._is_given_up, control.should_log = rollbacks, True, True
                return
            self._save_rollbacks(rollbacks)
            watch.stop_instead(decision.roll_back, _how_to_resume(decision.roll_back.checkpoint))
        if watch.stopped_by is None:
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

    def after_log(self) -> None:
        """The first moment at which the last step is fully on record."""
        state, control = self._trainer.state, self._trainer.control
        if target := self._pending_save:
            self._pending_save = None
            self._save_aside(target)
        if rollbacks := self._pending_rollbacks:
            self._save_rollbacks(rollbacks)
            is_stopping = control.should_training_stop and state.global_step < state.max_steps
            self._trainer.optimizer.state.clear()  # Or the device would hold two copies of it while one loads.
            raise RollbackSignal(rollbacks, any(self._ranks.objects(is_stopping)))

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

    def close(self, release: bool) -> None:
        """With `release`, the run ends with just the checkpoints that stock TRL would have."""
        self._until_the_end.close()
        if release and self._spares_one:
            self._in_the_folder("rotating checkpoints", partial(self._rotate, None))

    def _write(self, checkpoint: Path, save_checkpoint: Callable[[], None], **marks: bool) -> list[str]:
        """The folders that transformers wanted to upload."""
        trainer, uploads = self._trainer, list[str]()
        if trainer.args.should_save:
            self._in_the_folder("marking a checkpoint", partial(begin_saving, checkpoint))
            self._in_the_folder("saving its state", partial(self._save_state, checkpoint))
        with patched(trainer.args, save_total_limit=None), patched(trainer, _push_from_checkpoint=uploads.append):
            save_checkpoint()
        trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save:
            self._in_the_folder("saving the config", partial(self._save_config_again, checkpoint))
            self._in_the_folder("marking a checkpoint", partial(finish_saving, checkpoint, **marks))
        return uploads

    def _save_aside(self, target: Path, is_sound: bool = False) -> None:
        """A save that stock TRL would not make. It is not uploaded, and replaces or rotates out none of stock's."""
        trainer, staging = self._trainer, target.with_name("_guard_saving")
        checkpoint = staging / self._checkpoints.path_at(trainer.state.global_step).name
        save_checkpoint = partial(super(TRLTrainer, trainer)._save_checkpoint, trainer.model_wrapped, None)
        try:
            with (
                patched(trainer.state, best_model_checkpoint=trainer.state.best_model_checkpoint),
                patched(trainer, _get_output_dir=lambda trial: str(staging)),
            ):
                self._write(checkpoint, save_checkpoint, sound=is_sound)
            trainer.accelerator.wait_for_everyone()
            if trainer.args.should_save:
                set_aside(checkpoint, target)
            trainer.accelerator.wait_for_everyone()
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _save_state(self, checkpoint: Path) -> None:
        discard_state(checkpoint)  # Should this fail, that of an earlier save must not pass for it.
        state = {"monitor": self._watch.state_dict(), "resume_learning_rate": self.rate_by_hand}
        save_state(checkpoint, self._observer.state_dict() | state)

    def _save_rollbacks(self, rollbacks: list[Rollback]) -> None:
        if self._trainer.accelerator.is_main_process:
            with suppress(OSError, ValueError):  # It then holds for as long as this process lives.
                save_rollbacks(self._trainer._run_folder, rollbacks)

    def _keep_all_until_the_end(self) -> None:
        """With a limit of 1, transformers ends by deleting all but the best checkpoint."""
        self._until_the_end.enter_context(patched(self._trainer.args, save_total_limit=None))

    def _in_the_folder(self, part: str, action: Callable[[], Any]) -> Any:
        def unless_it_is_gone() -> Any:
            with suppress(FileNotFoundError):  # Another run that saves here may have rotated it out.
                return action()

        return self._contain(part, unless_it_is_gone)

    def _save_config_again(self, checkpoint: Path) -> None:
        """This time with the limit that the user set."""
        with (checkpoint / TRAINING_ARGS_NAME).open("wb") as file:
            torch.save(self._trainer.args, file)

    def _to_spare(self, last_good_step: int | None, newest: Path) -> Path | None:
        if last_good_step is None:
            return None
        size = sum(path.stat().st_size for path in newest.rglob("*") if path.is_file())
        if shutil.disk_usage(newest).free < 1.1 * size:  # The next save needs that room.
            return None
        # The start of a fall is an estimate that can move. If it moves too far back, the oldest is the best there is.
        return self._checkpoints.newest_until(last_good_step) or next(iter(self._checkpoints.own().values()), None)

    def _rotate(self, spared: Path | None) -> None:
        """Delete what transformers would, but for `spared`."""
        limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
        oldest_first = [Path(path) for path in sort_checkpoints(str(self._checkpoints.folder), use_mtime=True)]
        if not limit or limit < 0 or not oldest_first:
            return
        unprotected = [path for path in oldest_first[:-1] if best is None or path != Path(best)]
        surplus = unprotected[: max(len(oldest_first) - limit, 0)]
        if spared is not None and spared not in surplus and self._trainer._settings.max_rollbacks:
            # A slow fall may have begun already, so the one extra place goes to the next older of this run's own.
            spared = next((path for path in reversed(surplus) if path in self._checkpoints.own().values()), None)
        self._spares_one = spared in surplus
        for path in surplus:
            if path != spared:
                shutil.rmtree(path, ignore_errors=True)


def require_an_early_save(args: TrainingArguments, state: TrainerState) -> None:
    by, strategy = ("eval", args.eval_strategy) if args.save_strategy == "best" else ("save", args.save_strategy)
    if strategy == "steps" and (steps := getattr(state, f"{by}_steps")) >= state.max_steps:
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
