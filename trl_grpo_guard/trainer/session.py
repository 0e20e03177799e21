"""Ties the engine to the training loop: its events, and the decisions that come back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.neftune import deactivate_neftune

from ..checks.gradients import first_rate
from ..doctor.diagnosis import carried_warnings
from ..learned.table import Pattern
from ..monitor.decisions import Decision, Rollback
from ..monitor.errors import InputError
from ..monitor.feed import LogFeed
from ..monitor.findings import Finding
from ..monitor.logged import Logged, numbers_in
from ..monitor.publisher import Publisher, finding_counts
from ..monitor.records import RunFacts, StepRecord
from ..monitor.snapshot import Snapshot
from ..monitor.storage import STATE_FILE, WRONG_SHAPE
from ..monitor.watch import Watch
from ..report.audit import Diagnosis
from ..report.trackers import trackers_for
from . import gradients
from .arguments import AddedArguments
from .callback import GuardCallback
from .checkpointing import Checkpointer, RollbackSignal, require_an_early_save
from .checkpoints import RunCheckpoints, check_resume
from .compat import TRLTrainer
from .defaults import announcements
from .distributed import Ranks, Streams, attempt_together, own_randomness
from .kept_model import KeptModel
from .loss import reshapes_kl
from .observer import ContainedObserver, Observer, standing_notes
from .resuming import Resumption, choose_checkpoint, reseed, restore
from .trainer_logs import log_metrics
from .updates import set_peak_rate
from .watchdog import Watchdog

T = TypeVar("T")


def build_watch(trainer: TRLTrainer, facts: RunFacts, added: AddedArguments) -> Watch:
    ranks = Ranks(trainer.accelerator)
    gather = ranks.objects if ranks.count > 1 else None
    return Watch.of(facts, added.checks, gather, partial(own_randomness, ranks.device))


class GuardSession(TrainerCallback):
    """Added by the trainer. It runs on every rank."""

    def __init__(self, trainer: TRLTrainer, added: AddedArguments) -> None:
        self._trainer, self._added = trainer, added
        self._listeners, self._kept_model = _Callbacks(trainer), KeptModel(trainer)
        self.diagnoses: list[Diagnosis] = []  # of this trainer, oldest first
        self._start_anew(has_updated=False)
        self.trackers = trackers_for(trainer.args, self.contain, trainer.callback_handler.callbacks)

    def prepare(self, asked: bool | str | Path | None, rollback: RollbackSignal | None) -> str | None:
        """Before each pass through transformers' `train`. It returns the checkpoint to give it."""
        if self._trainer._settings.adaptive_beta:
            self._trainer.beta = self._trainer.args.beta
        self._start_anew(self.observer.has_updated)
        if rollback is None:
            return self._resume(asked, []) if asked else None
        checkpoint = self._resume(rollback.rollbacks[-1].checkpoint, rollback.rollbacks)
        self.checkpointer.stops_after_rollback = rollback.then_stop
        return checkpoint

    def _start_anew(self, has_updated: bool) -> None:
        """A `GuardCallback` of the user's adds its checks and its stops to this session, and does nothing itself."""
        trainer, added = self._trainer, self._added
        beside = [each for each in trainer.callback_handler.callbacks if isinstance(each, GuardCallback)]
        stop_on = [*(trainer._settings.stop_on or ()), *(name for each in beside for name in each.stop_on or ())]
        checks = [check for each in beside for check in each.checks if check not in added.checks]
        facts = added.describe_run(trainer, replace(trainer._settings, stop_on=stop_on or None))
        on_each_node = partial(Ranks(trainer.accelerator).ask, trainer.args.should_save)
        facts.checkpoints = self._checkpoints = RunCheckpoints(
            trainer._run_folder,
            on_each_node=on_each_node,
            sets_aside=True,
            is_save_due=lambda: trainer.control.should_save,
        )
        self.watch = build_watch(trainer, facts, replace(added, checks=added.checks + checks))
        self.observer = Observer(trainer, facts, added, self.watch, has_updated)
        builds_the_batch = {*added.reshaping_the_loss(facts.settings, "token")} - {"kl_clamp"}
        self.contained = ContainedObserver(trainer, self.observer, self.watch, bool(builds_the_batch))
        is_main, details = trainer.accelerator.is_main_process, self.observer.with_details
        self.publisher = Publisher(self.watch, trainer._run_folder, is_main, self._listeners, self._notes, details)
        for callback in beside:
            callback.follow(self.watch, self.publisher)
        self.checkpointer = Checkpointer(trainer, self.watch, self.observer, self._checkpoints)
        self._watchdog: Watchdog | None = None
        self._record: StepRecord | None = None
        self._latest_update: int | None = None  # its step, from the moment that it begins
        self._log_feed: LogFeed | None = None  # once the observer has failed
        self._resumption: Resumption | None = None
        self._is_training = False
        self._streams: Streams | None = None  # as a checkpoint after the latest update would have stored them

    def _resume(self, asked: bool | str | Path, rollbacks: list[Rollback]) -> str:
        """Choose a whole checkpoint, load the guard's part of it, and return its path."""
        trainer, stored = self._trainer, dict[str, Any]()
        has_updated, beta = self.observer.has_updated, trainer.beta

        def load(checkpoint: Path) -> str | None:
            damage = None
            try:
                stored.update(restore(checkpoint, self.watch, self.observer))
            except InputError:
                raise
            except WRONG_SHAPE as error:
                damage = f"{STATE_FILE} does not hold what it should ({type(error).__name__}: {error!s:.80})"
            if damage := next(filter(None, Ranks(trainer.accelerator).objects(damage)), None):
                stored.clear()
                trainer.beta = beta
                self._start_anew(has_updated)
            return damage

        choice = choose_checkpoint(self._checkpoints, trainer.args, asked, rollbacks, load)
        self._resumption = Resumption(choice, stored, self.watch, self.observer, not rollbacks)
        return str(choice.checkpoint)

    def contain(self, part: str, action: Callable[[], T]) -> T | None:
        """For what each rank does by itself."""
        return self.watch.contain(part, action, lets_through=lambda error: error is self._listeners.error)

    def leave_the_loop(self) -> None:
        """Undo what the end of training would have, and what TRL carries from one step to the next."""
        trainer = self._trainer
        self._stop_watching()
        trainer._step, trainer._buffered_inputs, trainer._entropy_window_stats = 0, None, None
        trainer._last_loaded_step = -1  # vLLM gets the weights whenever the step is another than this.
        trainer._metrics["train"].clear()
        trainer._pending_metrics.clear()
        if trainer.neftune_noise_alpha is not None:
            deactivate_neftune(trainer.model, trainer.neftune_hook_handle, trainer.accelerator)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.close()

    def crashed(self, error: BaseException) -> None:
        """Save what can be saved, say so, and leave the trainer fit for use. Nothing here may hide `error`."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._is_training:
            self._stop_watching()
            checkpoint = None
            with suppress(BaseException), own_randomness(trainer.accelerator.device):  # A second Ctrl-C skips the save.
                checkpoint = self._checkpoints.newest_until(step)
                if self._latest_update == step:
                    checkpoint = self.checkpointer.save_on_a_crash(self._streams)
            with suppress(Exception):
                self.checkpointer.close(release=False)
                self.publisher.crashed(error, checkpoint)
        trainer.is_in_train = False
        for tracker in self.trackers:
            with suppress(Exception):
                tracker.on_train_end(trainer.args, trainer.state, trainer.control)
        with suppress(Exception):
            self.leave_the_loop()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer, watch, resumed = self._trainer, self.watch, self._resumption
        if watch.facts.settings.max_rollbacks and not state.global_step:
            require_an_early_save(args, state)
        watch.contain("starting", partial(watch.begin, state.global_step, state.max_steps), on_all_ranks=True)
        self.observer.has_updated |= state.global_step > 0
        if resumed is not None:
            self.contain(
                "listing checkpoints", partial(self._checkpoints.note_resumed, state.global_step, resumed.checkpoint)
            )
            resumed.complete(trainer)
            self.checkpointer.rate_by_hand = resumed.rate_by_hand
        look = partial(check_resume, args, state, trainer.optimizer, watch.rate_factor)
        is_steered = watch.facts.settings.adaptive_learning_rate
        has_own_rate = resumed and (resumed.rate_by_hand or is_steered)
        ignored = [] if has_own_rate else self.contain("checking the resume", look) or []
        watch.note("resume", Ranks(trainer.accelerator).objects(ignored)[0])
        overlap = self.contain("comparing the datasets", partial(self.observer.shadow.find_overlap, state.global_step))
        watch.note("shadow_overlap", overlap or [])
        if self.diagnoses:  # With none, the warnings that a resumed run was given stay open.
            watch.note("audit", carried_warnings(self.diagnoses, state.global_step))
        self._note("kept_model", "comparing the saved model", self._kept_model.at_the_start)
        self._publish(partial(self.publisher.begin, *(resumed.already_said, resumed.rollback) if resumed else ()))
        if (swap := self.observer.swap) is not None:
            self._publish(lambda: self.publisher.show(swap.announcement()))
        if is_steered:
            self._begin_steering()
        for line in self.contain("noting the defaults", partial(announcements, trainer, watch.facts.settings)) or []:
            self.publisher.show(line)
        self._is_training = True
        self.contain("timing the steps", self._start_watchdog)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._latest_update is None and self._resumption and self._resumption.rollback:
            reseed(args.seed, self._resumption.rollback, args.process_index)  # transformers has just restored them
        self.contained.step_begins()
        if self._watchdog is not None:
            self.contain("timing the steps", self._watchdog.step_begins)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._record = self.contained.before_update()
        self._latest_update, self._streams = state.global_step + 1, None

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.contained.updated()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if (record := self.contained.after_update(self._record, control.should_training_stop)) is not None:
            judge = partial(self.watch.observe, record)
            self._carry_out(control, self.watch.contain("judging a step", judge, on_all_ranks=True) or Decision())
            self.contain("logging its metrics", partial(self._log_metrics, record))
            self._publish(partial(self.publisher.step_ended, control.should_log, record.rollouts))
        else:
            self._log_feed = self._log_feed or LogFeed(
                self.watch, self.watch.history.step, partial(self._carry_out, control)
            )
            self.watch.history.step = state.global_step
            self._publish(partial(self.publisher.step_ended, control.should_log))
        if self._watchdog is not None:
            self.contain("timing the steps", partial(self._watchdog.step_ended, state.global_step))
        self._note_streams()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._note_streams()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_training_stop:
            self.contain("comparing the saved model", self._kept_model.after_the_last_update)
        if self.checkpointer.is_saving_off:
            control.should_save = control.should_evaluate = control.should_log = False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not self._trainer.is_in_train:
            return
        self._publish(partial(self.publisher.logged, state.global_step, logs := kwargs["logs"]))
        if logs.get("eval_reward") is not None or (self._log_feed and "loss" in logs):
            self.watch.contain("judging the logs", partial(self._judge_logs, logs, control), on_all_ranks=True)
            self._publish(self.publisher.announce)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._stop_watching()
        self.checkpointer.close(release=args.should_save and not self.watch.is_in_trouble)
        self._note(
            "kept_model", "comparing the saved model", partial(self._kept_model.at_the_end, self.observer.recall)
        )
        self._publish(self.publisher.finish)

    def _begin_steering(self) -> None:
        trainer = self._trainer
        if why := gradients.obstacle(trainer.args, trainer.model, trainer.optimizer):
            raise InputError(f"adaptive_learning_rate needs the gradients, and {why}. Switch it off.")
        if not (peak := gradients.peak_rate(trainer.optimizer)):
            raise InputError("adaptive_learning_rate scales learning_rate, which must be above 0.")
        if not trainer.state.global_step:
            set_peak_rate(trainer, first_rate(peak))

    def _note(self, source: str, part: str, find: Callable[[], list[Finding]]) -> None:
        """For what all ranks look into together, outside of a step."""
        findings, error = attempt_together(find, self._trainer.accelerator.num_processes)
        if error:
            self.watch.part_failed(part, error, self.watch.history.step, True)
        self.watch.note(source, findings or [])

    def _judge_logs(self, logs: dict[str, Any], control: TrainerControl) -> None:
        trainer = self._trainer
        if self._log_feed and "loss" in logs:
            row = numbers_in(Ranks(trainer.accelerator).objects(logs)[0])
            self._log_feed.take(trainer.state.global_step, row, control.should_training_stop)
        else:
            logged = Logged.from_row(numbers_in(logs), 0)
            slices = self.observer.policy.slices.take_evaluation(trainer.num_generations_eval or 1)
            self._carry_out(control, self.watch.evaluated(trainer.state.global_step, logged, slices=slices))

    def _log_metrics(self, record: StepRecord) -> None:
        logged = self._trainer._metrics["train"]
        log_metrics(logged, record.metrics | finding_counts(self.watch.log.findings))
        if "kl/value" in record.metrics and reshapes_kl(self._trainer.importance_sampling_level, record.run.settings):
            logged["kl"] = list(logged["guard/kl/value"])  # TRL's own figure is missing or off.

    def _note_streams(self) -> None:
        self._streams = self.contain("noting the random state", partial(Streams, self._trainer.accelerator.device))

    def _publish(self, action: Callable[[], object]) -> None:
        self.contain("reporting", action)

    def _carry_out(self, control: TrainerControl, decision: Decision) -> None:
        if decision.beta is not None:
            self._trainer.beta = decision.beta
        if decision.learning_rate is not None:
            set_peak_rate(self._trainer, decision.learning_rate)
        self.checkpointer.carry_out(decision, control)

    def _start_watchdog(self) -> None:
        self._watchdog = Watchdog(self._trainer.accelerator.process_index)
        self._watchdog.start(self._trainer.state.global_step)

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self.contain("timing the steps", self._watchdog.stop)
        self._watchdog, self._is_training = None, False

    def _notes(self, has_ended: bool) -> list[str]:
        scheduler = self.observer.scheduler
        coverage = [scheduler.feed.coverage()] if has_ended and scheduler and self._added.has_dataset else []
        return standing_notes(self.watch.facts) + (self.observer.routing_account() if has_ended else []) + coverage


class _Callbacks:
    """Passes the guard's events to those of the trainer's callbacks that have a method for them."""

    def __init__(self, trainer: TRLTrainer) -> None:
        self._trainer = trainer
        self.error: Exception | None = None  # A user's callback that raises ends the run, as at any other event.

    def on_finding(self, finding: Finding) -> None:
        self._call("on_finding", finding=finding)

    def on_snapshot(self, snapshot: Snapshot, learned: Callable[[], list[Pattern]]) -> None:
        self._call("on_snapshot", snapshot=snapshot, learned=learned)

    def _call(self, event: str, **payload: Any) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if handler := getattr(callback, event, None):
                try:
                    handler(trainer.args, trainer.state, trainer.control, **payload)
                except Exception as error:
                    self.error = error
                    raise
