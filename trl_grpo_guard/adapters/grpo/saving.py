"""Saves checkpoints whole, rotates them, and chooses the one to resume from."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints

from ...core.findings import Finding
from ..checkpoints import RunCheckpoints, begin_saving, checkpoints_in, choose_checkpoint, finish_saving
from ..ranks import Ranks
from .isolation import swapped
from .tapped import TappedTrainer

Choice = tuple[Path, dict[str, str]]


class Saver:
    def __init__(self, trainer: TappedTrainer) -> None:
        self._trainer = trainer
        self._until_the_end = ExitStack()

    def choose(self, asked: bool | str | Path) -> tuple[Path, list[Finding]]:
        """The same whole checkpoint on every rank, and a finding for each damaged one that was moved aside."""
        trainer, ranks = self._trainer, Ranks(self._trainer.accelerator)
        choice: Choice | Exception | None = None
        if ranks.index == 0:
            try:
                choice = choose_checkpoint(asked, trainer._run_folder, not trainer.args.save_only_model)
            except (ValueError, OSError) as error:
                choice = error
        agreed: Choice | Exception = ranks.objects(choice)[0]
        if isinstance(agreed, Exception):
            raise agreed
        return agreed[0], [_damaged(path, damage, agreed[0]) for path, damage in agreed[1].items()]

    def save(
        self,
        run_dir: Path,
        save_checkpoint: Callable[[], None],
        save_own: Callable[[Path], None],
        last_good_step: int | None,
    ) -> None:
        """Old checkpoints are rotated out only once the new one is whole on every rank."""
        trainer, checkpoints = self._trainer, RunCheckpoints(run_dir)
        checkpoint, saves = checkpoints.path_at(trainer.state.global_step), trainer.args.should_save
        if saves:
            begin_saving(checkpoint)
            save_own(checkpoint)
        with swapped(trainer.args, save_total_limit=None):
            save_checkpoint()
        trainer.accelerator.wait_for_everyone()
        if saves:
            torch.save(trainer.args, checkpoint / TRAINING_ARGS_NAME)  # again, with the limit that the user set
            finish_saving(checkpoint)
            self._rotate(
                run_dir, checkpoint, None if last_good_step is None else checkpoints.newest_until(last_good_step)
            )

    def keep_all_until_the_end(self) -> None:
        """With a limit of 1, transformers ends by deleting all but the best checkpoint."""
        self._until_the_end.enter_context(swapped(self._trainer.args, save_total_limit=None))

    def close(self) -> None:
        self._until_the_end.close()

    def _rotate(self, run_dir: Path, newest: Path, kept: Path | None) -> None:
        limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
        if kept is None or not limit or limit < 0:
            rotate_checkpoints(str(run_dir), limit, best, use_mtime=True)
            return
        oldest_first = sorted(checkpoints_in(run_dir).values(), key=lambda path: path.stat().st_mtime)
        for path in oldest_first[:-limit]:
            if path not in (kept, newest, Path(best or newest)):
                shutil.rmtree(path, ignore_errors=True)


def _damaged(path: str, damage: str, instead: Path) -> Finding:
    return Finding(
        "checkpoint.damaged",
        "warning",
        0,
        f"A damaged checkpoint was moved aside to {path}, and the run resumes from {instead.name}.",
        {"summary": f"{damage}."},
        "delete it once you no longer need it.",
        subject=path,
    )
