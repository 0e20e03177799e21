"""Ties the guard to the training loop: its events, stopping, saving and resuming."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints

from ...core.findings import Finding
from ...core.records import StepRecord
from ...core.state_files import load_state, save_state
from ...engine.runner import attempt, calls_for_stop
from ..checkpoints import begin_saving, checkpoints_in, choose_checkpoint, finish_saving
from .guard import Guard
from .isolation import own_randomness, swapped
from .publisher import Publisher
from .shadow import find_overlap


class GuardCallback(TrainerCallback):
    """Added by the trainer. It runs on every rank."""

    def __init__(self, guard: Guard) -> None:
        self.start_with(guard)

    def start_with(self, guard: Guard) -> None:
        self.guard, self.publisher = guard, Publisher(guard)
        self.stopped_by: Finding | None = None
        self._record: StepRecord | None = None
        self._first_step = 1
        self._restored_findings = 0
        self._moved_aside: dict[str, str] = {}
        self._trouble_since: int | None = None
        self._until_the_end = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        guard, step = self.guard, state.global_step
        guard.step = self._first_step = step + 1
        guard.trainer._has_updated |= step > 0
        for path, damage in self._moved_aside.items():
            guard.monitor.log.add(_damaged(step, path, damage), source="guard")
        guard.monitor.log.replace("guard", [])  # What went wrong with the guard before a restart is over.
        if guard.run.has_shadow and guard.extensions.has_dataset:
            with own_randomness(guard.ranks.device):
                rows, dataset = guard.extensions.shadow_rows, guard.trainer.train_dataset
                overlap, error = attempt(lambda: find_overlap(rows, dataset, step))
            guard.monitor.log.replace("shadow_overlap", [overlap] if overlap else [])
            if error:
                guard.fail("shadow_overlap", error)
        self.publisher.begin(step, self._restored_findings)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._record = self.guard.before_update()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        guard, record = self.guard, self._record
        assert record is not None
        record.final = control.should_training_stop
        found = guard.after_update(record)
        # With several ranks, a failed write or snapshot is known to one of them only, so it cannot stop the run.
        local = ("guard.write_failed", "snapshot") if guard.ranks.count > 1 else ()
        found += [f for f in guard.monitor.log.open if f.step >= record.step - 1 and not {f.code, f.subject} & {*local}]
        cause = next((finding for finding in found if calls_for_stop(finding, guard.run.settings.stop_on)), None)
        trouble = cause or next((f for f in found if "since_step" in f.evidence), None)
        if trouble is not None and self._trouble_since is None:
            self._trouble_since = trouble.evidence.get("since_step") or trouble.step - 1
        if cause is not None:
            self.stopped_by = cause
            control.should_save = control.should_training_stop = control.should_log = True
            guard.monitor.log.add(self._stopped(cause, record.step), source="guard")
        self.publisher.step_ended(record, record.step == self._first_step, control.should_log)
        guard.step += 1

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.guard.trainer.is_in_train:
            self.publisher.logged(state.global_step, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        guard = self.guard
        self._until_the_end.close()
        if self._record is not None and not self._record.final:  # The run ended sooner than planned.
            guard.monitor.run_builtin(StepRecord(state.global_step, True, {}, None, guard.run), periodic_only=True)
        self.publisher.finish(state.global_step, self.stopped_by is not None)

    def resume(self, asked: bool | str | Path) -> str:
        """Choose a whole checkpoint, load the guard's part of it, and return its path."""
        guard, args = self.guard, self.guard.trainer.args
        choice: Any = None
        if guard.ranks.index == 0:
            try:
                choice = choose_checkpoint(asked, Path(args.output_dir), needs_optimizer=not args.save_only_model)
            except (ValueError, OSError) as error:
                choice = error
        if isinstance(choice := guard.ranks.objects(choice)[0], Exception):
            raise choice
        checkpoint, self._moved_aside = choice
        if (state := load_state(checkpoint)) is not None:
            guard.load_state_dict(state)
            self._trouble_since = state["trouble_since"]
            self._restored_findings = len(guard.monitor.log.findings)
        return str(checkpoint)

    def save(self, run_dir: Path, save_checkpoint: Callable[[], None]) -> None:
        """Old checkpoints are rotated out only once the new one is whole on every rank."""
        trainer = self.guard.trainer
        checkpoint, saves = run_dir / f"checkpoint-{trainer.state.global_step}", trainer.args.should_save
        if saves:
            begin_saving(checkpoint)
            save_state(checkpoint, self.guard.state_dict() | {"trouble_since": self._trouble_since})
        with swapped(trainer.args, save_total_limit=None):
            save_checkpoint()
        trainer.accelerator.wait_for_everyone()
        if saves:
            torch.save(trainer.args, checkpoint / TRAINING_ARGS_NAME)  # again, with the limit that the user set
            finish_saving(checkpoint)
            self._rotate(run_dir, checkpoint)
        if self.stopped_by is not None:  # With a limit of 1, transformers ends by deleting all but the best one.
            self._until_the_end.enter_context(swapped(trainer.args, save_total_limit=None))

    def _rotate(self, run_dir: Path, newest: Path) -> None:
        trainer = self.guard.trainer
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        kept = self._before_trouble(run_dir)
        if kept is None or not limit or limit < 0:
            rotate_checkpoints(str(run_dir), limit, best, use_mtime=True)
            return
        oldest_first = sorted(checkpoints_in(run_dir).values(), key=lambda path: path.stat().st_mtime)
        for path in oldest_first[:-limit]:
            if path not in (kept, newest, Path(best or newest)):
                shutil.rmtree(path, ignore_errors=True)

    def _before_trouble(self, run_dir: Path) -> Path | None:
        """Hacking is noticed well after it starts, so the last checkpoint known to be good is held back meanwhile."""
        step = self._trouble_since
        if step is None and self.guard.run.settings.stop_on:
            step = self.guard.monitor.last_calm_step()
        earlier = [path for saved_at, path in checkpoints_in(run_dir).items() if step is not None and saved_at <= step]
        return earlier[-1] if earlier else None

    def _stopped(self, cause: Finding, step: int) -> Finding:
        run_dir = Path(self.guard.trainer.args.output_dir)
        kept, saved = self._before_trouble(run_dir), run_dir / f"checkpoint-{step}"
        before = (
            f"The last one from before the trouble is {kept}." if kept else "There is none from before the trouble."
        )
        return Finding(
            "guard.stopped",
            "info",
            step,
            f"The run saves {saved} and stops, because of {cause.code}. {before}",
            {"summary": cause.message, "cause": cause.code, "checkpoint": str(saved), "last_good_checkpoint": kept},
            cause.fix,
            subject=str(step),
        )


def _damaged(step: int, path: str, damage: str) -> Finding:
    return Finding(
        "checkpoint.damaged",
        "warning",
        step,
        f"A damaged checkpoint was moved aside to {path}, and the run resumes from step {step}.",
        {"summary": f"{damage}."},
        "delete it once you no longer need it.",
        subject=path,
    )
