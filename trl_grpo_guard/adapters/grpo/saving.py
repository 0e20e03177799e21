"""Saves checkpoints whole, rotates them, and chooses the one to resume from."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from ...core.decision import Rollback
from ...core.findings import Finding
from ..checkpoints import INTERRUPTED, Judge, RunCheckpoints, begin_saving, checkpoints_in, finish_saving, set_aside
from ..trackers import Contain
from . import returning
from .isolation import swapped
from .tapped import TappedTrainer


@dataclass(frozen=True)
class Choice:
    checkpoint: Path
    damaged: list[Finding]  # one for each that was moved aside
    rollbacks: list[Rollback]  # all that the run has decided on, also after this checkpoint was saved


class Saver:
    def __init__(self, trainer: TappedTrainer, checkpoints: RunCheckpoints, contain: Contain) -> None:
        self._trainer, self._checkpoints, self._contain = trainer, checkpoints, contain
        self._until_the_end = ExitStack()
        self._spares_one = False

    def choose(self, asked: bool | str | Path, rollbacks: Sequence[Rollback], load: Judge) -> Choice:
        """The same whole checkpoint on every rank. With no `rollbacks`, those written down in its folder count."""
        args, folder, on_each_node = self._trainer.args, self._checkpoints.folder, self._checkpoints.on_each_node
        named = None if isinstance(asked, bool) else Path(asked)

        def written_down() -> list[Rollback] | Path:
            return returning.written_down(folder) if named is None or named.resolve().parent == folder.resolve() else []

        def clear_abandoned() -> None:
            if named is None or named.is_dir():
                returning.clear_abandoned(folder, rollbacks, (args.save_total_limit or 0) > 0, named)

        is_in_process, stored = bool(rollbacks), rollbacks or on_each_node(written_down)[0]
        if rollbacks := [] if isinstance(stored, Path) else stored:
            on_each_node(clear_abandoned)
        checkpoint, damaged = self._checkpoints.choose(asked, not args.save_only_model, load)
        if rollbacks and not is_in_process and not on_each_node(partial(returning.apply_to, checkpoint, rollbacks))[0]:
            on_each_node(partial(returning.forget, folder))
            rollbacks = []
        findings = [_damaged("checkpoint", path, damage, checkpoint) for path, damage in damaged.items()]
        if isinstance(stored, Path):
            lost = "it cannot be read, so only the rollbacks from before that checkpoint count"
            findings.append(_damaged("record of rollbacks", str(stored), lost, checkpoint))
        return Choice(checkpoint, findings, list(rollbacks))

    def save(
        self,
        run_dir: Path,
        save_checkpoint: Callable[[], None],
        save_own: Callable[[Path], None],
        last_good_step: int | None,
        rotates: bool,
    ) -> None:
        """It is uploaded, and old checkpoints are rotated out, only once it is whole on every rank."""
        trainer, step = self._trainer, self._trainer.state.global_step
        self._checkpoints.folder = run_dir  # A hyperparameter search has one for each trial.
        checkpoint, saves = run_dir / f"{PREFIX_CHECKPOINT_DIR}-{step}", trainer.args.should_save
        if saves:
            self._in_the_folder("marking a checkpoint", partial(begin_saving, checkpoint))
            self._in_the_folder("saving its state", partial(save_own, checkpoint))
        uploads: list[str] = []
        with swapped(trainer.args, save_total_limit=None), swapped(trainer, _push_from_checkpoint=uploads.append):
            save_checkpoint()
        trainer.accelerator.wait_for_everyone()
        self._contain("listing checkpoints", partial(self._checkpoints.note_saved, step))
        if saves:
            self._in_the_folder("saving the config", partial(self._save_config_again, checkpoint))
            self._in_the_folder("marking a checkpoint", partial(finish_saving, checkpoint))
        for folder in uploads:
            trainer._push_from_checkpoint(folder)
        if saves and rotates:
            spared = self._in_the_folder("sparing a checkpoint", partial(self._to_spare, last_good_step, checkpoint))
            self._in_the_folder("rotating checkpoints", partial(self._rotate, spared))

    def save_aside(self, target: Path, save_own: Callable[[Path], None], is_sound: bool = False) -> None:
        """A save that stock TRL would not make. It is not uploaded, and replaces or rotates out none of stock's."""
        trainer, staging = self._trainer, target.with_name("_guard_saving")
        checkpoint = staging / f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        try:
            with (
                swapped(trainer.args, save_total_limit=None),
                swapped(trainer.state, best_model_checkpoint=trainer.state.best_model_checkpoint),
                swapped(trainer, _get_output_dir=lambda trial: str(staging), _push_from_checkpoint=lambda folder: None),
            ):
                super(TappedTrainer, trainer)._save_checkpoint(trainer.model_wrapped, None)
            trainer.accelerator.wait_for_everyone()
            if trainer.args.should_save:
                self._in_the_folder("saving its state", partial(save_own, checkpoint))
                self._in_the_folder("saving the config", partial(self._save_config_again, checkpoint))
                self._in_the_folder("marking a checkpoint", partial(finish_saving, checkpoint, sound=is_sound))
            trainer.accelerator.wait_for_everyone()
            if trainer.args.should_save:
                set_aside(checkpoint, target)
            trainer.accelerator.wait_for_everyone()
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def save_on_a_crash(self, save_own: Callable[[Path], None], is_sound: bool) -> Path:
        """A job that is restarted after each crash must not fill the disk, so a limit keeps only the latest."""
        checkpoints = self._checkpoints
        self.save_aside(target := checkpoints.path_at(self._trainer.state.global_step, INTERRUPTED), save_own, is_sound)
        if (self._trainer.args.save_total_limit or 0) > 0 and (is_sound or checkpoints_in(checkpoints.folder)):
            for path in set(checkpoints.folder.glob(f"*{INTERRUPTED}-{PREFIX_CHECKPOINT_DIR}-*")) - {target}:
                shutil.rmtree(path, ignore_errors=True)
        return target

    def skip(self, run_dir: Path) -> None:
        """transformers' save on SIGTERM makes the folder first, and an empty one would be taken by the next resume."""
        checkpoint = run_dir / f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"
        if [path.name for path in checkpoint.glob("*")] == ["checkpoint-is-incomplete.txt"]:
            shutil.rmtree(checkpoint, ignore_errors=True)

    def keep_all_until_the_end(self) -> None:
        """With a limit of 1, transformers ends by deleting all but the best checkpoint."""
        self._until_the_end.enter_context(swapped(self._trainer.args, save_total_limit=None))

    def close(self, release: bool) -> None:
        """With `release`, the run ends with just the checkpoints that stock TRL would have."""
        self._until_the_end.close()
        if release and self._spares_one:
            self._in_the_folder("rotating checkpoints", partial(self._rotate, None))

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
