"""A guarded run around its steps: the start or resume, the end, a crash, and the loop that a rollback goes round."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..doctor.diagnosis import carried_warnings
from ..monitor import keys
from ..monitor.errors import InputError
from ..monitor.feed import LogFeed
from ..monitor.findings import Finding
from ..monitor.publisher import Publisher
from ..monitor.steering import first_rate
from ..monitor.storage import STATE_FILE
from ..report.audit import Diagnosis
from ..report.files import RunFolder
from . import compat, gradients
from .arguments import AddedArguments, announcements
from .callback import GuardCallback, build_monitor, restore
from .checkpoints import RunCheckpoints, load_successes
from .compat import TRLTrainer
from .distributed import Containment, RandomState, Ranks, own_randomness
from .hangs import HangTimer
from .kept_model import KeptModel
from .observer import Observer
from .repairs import Repairs
from .resuming import Resume, checkpoint_to_resume, choose_best_again, choose_checkpoint, ignored_learning_rate, reseed
from .saving import Checkpointer, RollbackSignal, require_an_early_save
from .updates import set_peak_rate

Train = Callable[[str | None], Any]  # transformers' own `train`, given the checkpoint to resume from


class Session(TrainerCallback):
    """The callback that the trainer adds. It runs on every rank, and builds its parts anew for each start."""

    def __init__(self, trainer: TRLTrainer, added: AddedArguments, repairs: Repairs) -> None:
        self._trainer, self._added, self._repairs = trainer, added, repairs
        self._ranks, self._kept_model = Ranks(trainer.accelerator), KeptModel(trainer)
        self._hang_timer = HangTimer()
        self._folder: RunFolder | None = None
        self._resume: Resume | None = None
        self._was_told_to_resume = False  # by the call of `train`, and not by the config
        self._busy_folder: Path | None = None  # the output folder that was asked for, where another run was at work
        self.diagnoses: list[Diagnosis] = []  # of this trainer, oldest first
        self._build_parts(has_updated=False)

    def run(self, train: Train, asked: bool | str | Path | None) -> Any:
        """Call `train`, and again after each rollback. `asked` is the user's `resume_from_checkpoint`."""
        trainer = self._trainer
        self._was_told_to_resume = bool(asked)
        asked = checkpoint_to_resume(asked, trainer.args, self._checkpoints.on_each_node)
        folder = self._folder = RunFolder(trainer._run_folder, knows_its_end=True)
        path = self._ranks.objects(folder.claim() if self._ranks.index == 0 else None)[0]
        rollback: RollbackSignal | None = None
        try:
            if path != trainer._run_folder:
                # It reads from there, and writes nothing there.
                asked = asked and choose_checkpoint(self._checkpoints, asked)[0]
                self._move_to(path)
            while True:
                try:
                    output = train(self._prepare(asked, rollback))
                    break
                except RollbackSignal as signal:
                    rollback = signal.with_traceback(None)  # Its frames hold the abandoned batch.
                    trainer._leave_the_loop()
        except BaseException as error:
            self._crashed(error)
            raise
        finally:
            self._hang_timer.stop()
            folder.release()
        self.checkpointer.refuse_spoiled_weights()
        return output

    @property
    def _has_changed_the_model(self) -> bool:
        return self.monitor.history[keys.UPDATED].highest > 0

    # Before transformers' loop.

    def _move_to(self, path: Path) -> None:
        """Another run is at work in the output folder."""
        trainer = self._trainer
        self._busy_folder = trainer._run_folder
        trainer.args = copy.copy(trainer.args)  # The other run may have the same object.
        trainer.args.output_dir = str(path)
        if trainer.args.log_completions:  # TRL has made this folder in the first place only.
            (path / "completions").mkdir(parents=True, exist_ok=True)

    def _prepare(self, asked: bool | str | Path, rollback: RollbackSignal | None) -> str | None:
        """Return the checkpoint for transformers to load. The guard's own part of it is loaded here."""
        trainer, has_updated = self._trainer, self.observer.has_updated
        self._build_parts(has_updated)
        resume = None
        if asked or rollback:
            rollbacks = rollback.rollbacks if rollback else []
            may_delete = (trainer.args.save_total_limit or 0) > 0
            resume = Resume.plan(
                self._checkpoints, rollbacks[-1].checkpoint if rollback else asked, rollbacks, may_delete
            )
            resume.paged_state = rollback.paged_state if rollback else {}
            self._load_state(resume, has_updated)
            self.checkpointer.stops_after_rollback = bool(rollback and rollback.then_stop)
        self._resume = resume
        if not has_updated:
            checkpoint, stored = (resume.checkpoint, resume.stored) if resume else (None, {})
            mend = partial(self._repairs.before_loading, checkpoint, stored.get("repairs"))
            self._guarded("comparing the reference", mend)
        for callback in _guard_callbacks(trainer):
            callback.follow(self.monitor, self.publisher)
        return str(resume.checkpoint) if resume else None

    def _build_parts(self, has_updated: bool) -> None:
        trainer, ranks = self._trainer, self._ranks
        if trainer._settings.adaptive_beta:
            trainer.beta = trainer.args.beta
        stop_on, checks = _with_the_users_callbacks(trainer, self._added)
        facts = self._added.describe_run(trainer, replace(trainer._settings, stop_on=stop_on or None))
        facts.checkpoints = self._checkpoints = RunCheckpoints(
            trainer._run_folder,
            on_each_node=partial(ranks.ask, trainer.args.should_save),
            sets_aside=True,
            is_save_due=lambda: trainer.control.should_save,
        )
        self.monitor = build_monitor(facts, checks)
        self.observer = Observer(trainer, facts, self._added, self.monitor, has_updated, self._repairs)
        trainer._observer = self.observer
        self.publisher = Publisher(
            self.monitor,
            self._folder,
            is_main=ranks.index == 0,
            callbacks=trainer.callback_handler.callbacks,
            on_finding=self._tell_callbacks,
            remarks=self.observer.remarks,
            details=self.observer.with_details,
        )
        self.checkpointer = Checkpointer(
            trainer, self.monitor, self._checkpoints, self._state_dict, self.publisher.files
        )
        self.log_feed: LogFeed | None = None  # once the observer has failed
        self._resume = None
        self._is_training = False
        self._latest_update: int | None = None  # its step, from the moment that it begins
        self._random_state: RandomState | None = None  # as a checkpoint after the latest update would have stored it

    def _tell_callbacks(self, finding: Finding) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, "on_finding", None):
                callback.on_finding(trainer.args, trainer.state, trainer.control, finding=finding)

    def _state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor.state_dict(), "repairs": self._repairs.made} | self.observer.state_dict()

    def _load_state(self, resume: Resume, has_updated: bool) -> None:
        def load(stored: dict[str, Any]) -> None:
            self.monitor.load_state_dict(stored["monitor"])
            if "experiments" in stored:  # A `GuardCallback` stores the monitor alone.
                self.observer.load_state_dict(stored)

        resume.stored, damage = restore(resume.checkpoint, self._trainer.args, load)
        if damage:
            resume.unusable[resume.checkpoint / STATE_FILE] = damage
            self._build_parts(has_updated)
        if self.monitor.facts.has_stages:  # Other nodes may lack the file.
            name = resume.stored.get("successes_file")
            successes = load_successes(resume.checkpoint, name) if self._ranks.index == 0 else None
            self.observer.assembler.rehearsal.load_state_dict(self._ranks.objects(successes)[0])

    # The start.

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer, settings, resume = self._trainer, self.monitor.facts.settings, self._resume
        if settings.max_rollbacks and not state.global_step:
            require_an_early_save(args, state)
        self.observer.has_updated |= state.global_step > 0
        self._guarded("starting", partial(self.monitor.begin, state.global_step, state.max_steps))
        if resume:
            resume.complete(trainer, self.monitor)
            self.checkpointer.rate_by_hand = resume.rate_by_hand
            self._guarded("looking at the resumed run", partial(self._take_over, resume))
        if settings.adaptive_learning_rate:
            self._begin_steering()
        stored_repairs = resume.stored.get("repairs") if resume else None
        self._guarded("trying the model", partial(self._repairs.before_sampling, stored_repairs or ()))
        self._guarded("trying shared prefixes", trainer._sharing.prove)
        self._guarded("looking at the set-up", self._look_at_the_setup)

        self.publisher.begin(resume.already_said if resume else 0, resume.completed_rollback if resume else None)
        if not (resume and resume.completed_rollback):
            self.monitor.contain("reporting", self._say_what_was_chosen)
        self._is_training = True

    def _take_over(self, resume: Resume) -> None:
        trainer, monitor, state = self._trainer, self.monitor, self._trainer.state
        self._checkpoints.note_resumed(state.global_step, resume.checkpoint, state.log_history)
        if self.publisher.files:
            self.publisher.files.resumed_history = state.log_history
        if trainer._settings.best_metric_is_chosen:
            saved = self._checkpoints.on_each_node(self._checkpoints.own)[0]
            choose_best_again(state, _best_metric_key(trainer.args), saved)
        if not monitor.history[keys.UPDATED].count:  # It is a checkpoint of stock TRL, or of the first release.
            LogFeed(monitor).recall(state.log_history)

        follows_the_policy = trainer.args.sync_ref_model and trainer.ref_model is not None and not trainer._is_sharded
        if resume.completed_rollback and follows_the_policy:  # which has collapsed
            trainer.accelerator.unwrap_model(trainer.ref_model).load_state_dict(trainer.model.state_dict())
        else:
            self.observer.note_resume(state.global_step, resume.stored.get("reference"))
        resume.stored = {"repairs": resume.stored.get("repairs")}  # The rest can be large.

        has_own_rate = resume.rate_by_hand or trainer._settings.adaptive_learning_rate
        ignored = ignored_learning_rate(trainer.args, state.global_step, trainer.optimizer, monitor.rate_factor)
        monitor.note("resume", [] if has_own_rate else self._ranks.objects(ignored)[0])

    def _begin_steering(self) -> None:
        trainer = self._trainer
        obstacle = gradients.obstacle(trainer.args, trainer.model)
        if obstacle:
            raise InputError(f"adaptive_learning_rate needs the gradients, and {obstacle}. Switch it off.")
        peak = gradients.peak_rate(trainer.optimizer)
        if not peak:
            raise InputError("adaptive_learning_rate scales learning_rate, which must be above 0.")
        notes, by_hand = self.monitor.history.notes, self._resume and self._resume.rate_by_hand
        notes[keys.GIVEN_RATE] = by_hand or notes.get(keys.GIVEN_RATE, peak)
        if not trainer.state.global_step:
            set_peak_rate(trainer, first_rate(peak))

    def _look_at_the_setup(self) -> None:
        monitor, step = self.monitor, self._trainer.state.global_step
        self.checkpointer.reserve_room()
        self._repairs.say_once(monitor.log, step)
        self.observer.note_missing_parts(step)
        monitor.note("shadow_overlap", self.observer.shadow.find_overlap(step))
        if self.diagnoses:  # With none, the warnings that a resumed run was given stay open.
            monitor.note("audit", carried_warnings(self.diagnoses, step))
        monitor.note("kept_model", self._kept_model.at_the_start())

    def _say_what_was_chosen(self) -> None:
        if self._resume and not self._was_told_to_resume:
            self.publisher.say(
                f"resume_from_checkpoint is set on the config, so this resumes {self._resume.checkpoint}."
            )
        for sentence in announcements(self._trainer):
            self.publisher.say(sentence)

    # What a rollback, a hang or a crash needs to know of a step. `GuardedGRPOTrainer` calls these.

    def step_begins(self) -> None:
        rollback = self._resume and self._resume.completed_rollback
        if rollback and self._latest_update is None:  # transformers has just restored the random streams.
            reseed(self._trainer.args.seed, rollback, self._trainer._random_stream)
        self._hang_timer.step_begins()

    def update_begins(self) -> None:
        self._latest_update, self._random_state = self._trainer.state.global_step + 1, None

    def step_ended(self) -> None:
        self._random_state = RandomState(self._ranks.device)
        self._hang_timer.step_ended()

    # Between steps.

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._random_state = RandomState(self._ranks.device)
        metrics, key = kwargs.get("metrics") or {}, _best_metric_key(args)
        # With no rollout scored TRL gives `None`, which transformers cannot compare with the best so far.
        if self._trainer._settings.best_metric_is_chosen and metrics.get(key, 0) is None:
            metrics[key] = math.nan

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        def compare() -> None:
            if self._has_changed_the_model and not self.checkpointer.is_saving_off:
                checkpoint = self._checkpoints.path_at(state.global_step)
                self.monitor.note("saved_checkpoint", self._kept_model.after_a_checkpoint(checkpoint))

        self._guarded("comparing the saved model", compare)

    # The end.

    def model_folder(self, output_dir: str | None) -> str | None:
        """What `save_model` is to get. Scripts pass their config's folder, even where another run is at work in it."""
        is_busy = output_dir and self._busy_folder and Path(output_dir).resolve() == self._busy_folder.resolve()
        return None if is_busy else output_dir

    def save_and_compare(self, save_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around `save_model`. A script may call that on one rank alone, so nothing here is a collective."""
        trainer = self._trainer
        result = save_model(*args, **kwargs)
        if trainer.args.should_save and not trainer.is_in_train and self._has_changed_the_model:
            folder = Path(self.model_folder(next(iter(args), None) or kwargs.get("output_dir")) or trainer._run_folder)
            found = self.monitor.contain(
                "comparing the saved model", partial(self._kept_model.compare_with_saved, folder)
            )
            if found:
                self.monitor.note("saved_model", found)
                self.publisher.finish()  # The verdict that it gave was of the model in memory.
        return result

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_training_stop:
            self.monitor.contain("comparing the saved model", self._kept_model.after_the_last_update)
        if self.checkpointer.is_saving_off:
            control.should_save = control.should_evaluate = control.should_log = False

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_training = False
        self.checkpointer.close(releases_the_spared=args.should_save and not self.monitor.is_in_trouble)
        self._guarded(
            "comparing the saved model",
            lambda: self.monitor.note("kept_model", self._kept_model.at_the_end(self.observer.recall)),
        )
        self.publisher.finish()

    def _crashed(self, error: BaseException) -> None:
        """Save what can be saved, say so, and leave the trainer fit for use. Nothing here may hide `error`."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._is_training:
            checkpoint = None
            with suppress(BaseException), own_randomness(self._ranks.device):  # A second Ctrl-C skips the save.
                checkpoint = self._checkpoints.newest_until(step)
                if self._latest_update == step:
                    checkpoint = self.checkpointer.save_on_a_crash(self._random_state, self.observer.recall.is_intact)
            with suppress(Exception):
                self.checkpointer.close(releases_the_spared=False)
                self.publisher.crashed(error, checkpoint)
        trainer.is_in_train = self._is_training = False
        with suppress(Exception):
            trainer._leave_the_loop()

    def _guarded(self, part: str, action: Callable[[], None]) -> None:
        """For what all ranks do together, outside of a step. An error on any of them becomes a finding on all."""

        def failed(error: str) -> None:
            self.monitor.part_failed(part, error, self.monitor.history.step, on_all_ranks=True)

        Containment(self._ranks.count, failed).together(action)


class LogsOnlySession(GuardCallback):
    """Stands in for `Session` where the guard cannot attach to the trainer, which then trains as TRL's does."""

    def __init__(self, trainer: TRLTrainer, added: AddedArguments, repairs: Repairs) -> None:
        super().__init__(trainer._settings.stop_on, added.checks)
        self._trainer, self._added, self._repairs = trainer, added, repairs

    def run(self, train: Train, asked: bool | str | Path | None) -> Any:
        trainer, ranks = self._trainer, Ranks(self._trainer.accelerator)
        checkpoints = RunCheckpoints(trainer._run_folder, on_each_node=partial(ranks.ask, trainer.args.should_save))
        asked = checkpoint_to_resume(asked, trainer.args, checkpoints.on_each_node)
        checkpoint = choose_checkpoint(checkpoints, asked)[0] if asked else None
        if not trainer.state.global_step:
            self._repairs.before_loading(checkpoint, None)
        self.stop_on, self.checks = _with_the_users_callbacks(trainer, self._added)
        for callback in _guard_callbacks(trainer):
            callback.follow(self.monitor, self.publisher)
        try:
            return train(str(checkpoint) if checkpoint else None)
        finally:
            self._let_go()

    def _look_at_the_setup(self, step: int) -> None:
        self._repairs.before_sampling()
        self._repairs.say_once(self.monitor.log, step)
        reason = self._trainer._missing_parts[compat.ROLLOUTS]
        self.monitor.note("attach", [compat.reduced(compat.ROLLOUTS, reason, step)])
        for callback in _guard_callbacks(self._trainer):
            callback.monitor, callback.publisher = self.monitor, self.publisher


def _best_metric_key(args: TrainingArguments) -> str:
    return "eval_" + str(args.metric_for_best_model).removeprefix("eval_")


def _guard_callbacks(trainer: TRLTrainer) -> list[GuardCallback]:
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if isinstance(each, GuardCallback) and not isinstance(each, LogsOnlySession)]


def _with_the_users_callbacks(trainer: TRLTrainer, added: AddedArguments) -> tuple[list[str], list[Any]]:
    """Return `stop_on` and the checks. A `GuardCallback` of the user's adds its own, and does nothing itself."""
    stop_on, checks = list(trainer._settings.stop_on or ()), list(added.checks)
    for callback in _guard_callbacks(trainer):
        stop_on += callback.stop_on or ()
        checks += [check for check in callback.checks if check not in checks]
    return stop_on, checks
