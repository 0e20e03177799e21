"""Ties the engine to the training loop: its events, and the decisions that come back."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...core.decision import Decision, Rollback
from ...core.errors import InputError, NonFiniteWeightsError
from ...core.facts import RunFacts
from ...core.findings import Finding
from ...core.logged import Logged, numbers_in
from ...core.records import StepRecord
from ...core.shapes import WRONG_SHAPE
from ...core.snapshot import Snapshot
from ...core.state_files import STATE_FILE, discard_state, save_state
from ...engine.monitor import Monitor
from ...engine.publisher import Publisher, finding_counts
from ..callback import GuardCallback
from ..checkpoints import RunCheckpoints
from ..logs.replay import LogFeed
from ..randomness import Streams, own_randomness
from ..ranks import Ranks
from ..resuming import check_resume
from ..watchdog import Watchdog
from . import returning, trl_logs, updates
from .contained import ContainedObserver
from .extensions import Extensions
from .loss import reshapes_kl
from .observer import Observer
from .resumption import Resumption, restore
from .saving import Saver
from .snapshots import standing_notes, with_details
from .tapped import TappedTrainer

T = TypeVar("T")


def build_monitor(trainer: TappedTrainer, facts: RunFacts, extensions: Extensions) -> Monitor:
    ranks = Ranks(trainer.accelerator)
    gather = ranks.objects if ranks.count > 1 else None
    return Monitor(facts, extensions.checks, gather, partial(own_randomness, ranks.device))


def _require_an_early_save(args: TrainingArguments, state: TrainerState) -> None:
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


class GuardSession(TrainerCallback):
    """Added by the trainer. It runs on every rank."""

    def __init__(self, trainer: TappedTrainer, extensions: Extensions) -> None:
        self._trainer, self._extensions = trainer, extensions
        self._listeners = _Callbacks(trainer)
        self.start_anew(has_updated=False)

    def start_anew(self, has_updated: bool) -> None:
        """A `GuardCallback` of the user's adds its checks and its stops to this session, and does nothing itself."""
        trainer, extensions = self._trainer, self._extensions
        beside = [each for each in trainer.callback_handler.callbacks if isinstance(each, GuardCallback)]
        stop_on = [*(trainer._settings.stop_on or ()), *(name for each in beside for name in each.stop_on or ())]
        checks = [check for each in beside for check in each.checks if check not in extensions.checks]
        facts = extensions.describe_run(trainer, replace(trainer._settings, stop_on=stop_on or None))
        on_each_node = partial(Ranks(trainer.accelerator).ask, trainer.args.should_save)
        facts.checkpoints = self._checkpoints = RunCheckpoints(
            trainer._run_folder,
            on_each_node=on_each_node,
            sets_aside=True,
            is_save_due=lambda: trainer.control.should_save,
        )
        self.monitor = build_monitor(trainer, facts, replace(extensions, checks=extensions.checks + checks))
        self.observer = Observer(trainer, facts, extensions, self.monitor, has_updated)
        builds_the_batch = {*extensions.reshaping_the_loss(facts.settings, "token")} - {"kl_clamp"}
        self.contained = ContainedObserver(trainer, self.observer, self.monitor, bool(builds_the_batch))
        is_main, details = trainer.accelerator.is_main_process, partial(with_details, self.observer, trainer._tokenizer)
        self.publisher = Publisher(self.monitor, trainer._run_folder, is_main, self._listeners, self._notes, details)
        for callback in beside:
            callback.follow(self.monitor, self.publisher)
        self._saver = Saver(trainer, self._checkpoints, self.contain)
        self._watchdog: Watchdog | None = None
        self._record: StepRecord | None = None
        self._latest_update: int | None = None  # its step, from the moment that it begins
        self._log_feed: LogFeed | None = None  # once the observer has failed
        self._resumption: Resumption | None = None
        self._go_back: list[Rollback] = []  # all of the run's, the pending one last
        self._is_given_up = False  # The weights are not worth saving.
        self._is_training = self._is_saving = self._is_spoiled = self._saves_for_a_stop = False
        self._save_aside: Path | None = None  # pending, for a stop
        self.only_goes_back = False  # Something asked for a stop in the step of the rollback.
        self._streams: Streams | None = None  # as a checkpoint after the latest update would have stored them

    def resume(self, asked: bool | str | Path, rollbacks: Sequence[Rollback] = ()) -> str:
        """Choose a whole checkpoint, load the guard's part of it, and return its path."""
        trainer, stored = self._trainer, dict[str, Any]()
        has_updated, beta = self.observer.has_updated, trainer.beta

        def load(checkpoint: Path) -> str | None:
            damage = None
            try:
                stored.update(restore(checkpoint, self.monitor, self.observer))
            except InputError:
                raise
            except WRONG_SHAPE as error:
                damage = f"{STATE_FILE} does not hold what it should ({type(error).__name__}: {error!s:.80})"
            if damage := next(filter(None, Ranks(trainer.accelerator).objects(damage)), None):
                stored.clear()
                trainer.beta = beta
                self.start_anew(has_updated)
            return damage

        choice = self._saver.choose(asked, rollbacks, load)
        self._resumption = Resumption(choice, stored, self.monitor, self.observer, not rollbacks)
        return str(choice.checkpoint)

    def contain(self, part: str, action: Callable[[], T]) -> T | None:
        """For what each rank does by itself."""
        return self.monitor.contain(part, action, lets_through=lambda error: error is self._listeners.error)

    def save(self, run_dir: Path, save_checkpoint: Callable[[], None]) -> None:
        trainer = self._trainer
        # A callback before ours may save at once, as transformers' own does on SIGTERM.
        is_finite = not trainer._settings.skip_non_finite or updates.is_finite(trainer.model)
        if not all(Ranks(trainer.accelerator).objects(is_finite)) or self._is_given_up or self.only_goes_back:
            self._saver.skip(run_dir)
            return
        self._is_saving = True
        last_good_step = self.contain("sparing a checkpoint", self.monitor.step_to_keep)
        self._saver.save(run_dir, save_checkpoint, self._save_state, last_good_step, not self._saves_for_a_stop)
        self._is_saving = False
        if self.monitor.is_in_trouble and trainer.control.should_training_stop:
            self._saver.keep_all_until_the_end()

    def _save_state(self, checkpoint: Path) -> None:
        discard_state(checkpoint)  # Should this fail, that of an earlier save must not pass for it.
        by_hand = self._resumption and self._resumption.rate_by_hand
        state = {"monitor": self.monitor.state_dict(), "resume_learning_rate": by_hand}
        save_state(checkpoint, self.observer.state_dict() | state)

    def after_log(self) -> None:
        """The first moment at which the last step is fully on record."""
        state, control = self._trainer.state, self._trainer.control
        if target := self._save_aside:
            self._save_aside = None
            self._saver.save_aside(target, self._save_state)
        if rollbacks := self._go_back:
            self._write_down(rollbacks)
            self._stop_watching()
            is_stopping = control.should_training_stop and state.global_step < state.max_steps
            raise returning.GoBack(rollbacks, any(Ranks(self._trainer.accelerator).objects(is_stopping)))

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

    def crashed(self, error: BaseException) -> None:
        """Save what can be saved, and say so. Nothing here may hide `error`."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if not self._is_training:
            return
        self._stop_watching()
        saved, is_sound = None, False
        with suppress(BaseException), own_randomness(trainer.accelerator.device):  # A second Ctrl-C skips the save.
            is_new = self._latest_update == step and step not in self._checkpoints.own()
            is_whole = not (self._is_saving or self._is_given_up)
            if is_new and is_whole and trainer.accelerator.num_processes == 1 and updates.is_finite(trainer.model):
                with suppress(Exception):
                    is_sound = not self.monitor.is_in_trouble and self.observer.recall.is_intact(step)
                if self._streams is not None:
                    self._streams.restore()
                saved = self._saver.save_on_a_crash(self._save_state, is_sound)
        with suppress(Exception):
            self._saver.close(release=False)
            regular = self._checkpoints.newest_until(step)
            self.publisher.crashed(error, (saved or regular) if is_sound else (regular or saved))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer, monitor, resumed = self._trainer, self.monitor, self._resumption
        if monitor.facts.settings.max_rollbacks and not state.global_step:
            _require_an_early_save(args, state)
        monitor.contain("starting", partial(monitor.begin, state.global_step, state.max_steps), on_all_ranks=True)
        self.observer.has_updated |= state.global_step > 0
        if resumed is not None:
            self.contain(
                "listing checkpoints", partial(self._checkpoints.note_resumed, state.global_step, resumed.checkpoint)
            )
            resumed.complete(trainer)
        lowered = math.prod(rollback.factor for rollback in monitor.rollbacks)
        look = partial(check_resume, args, state, trainer.optimizer, lowered)
        ignored = [] if resumed and resumed.rate_by_hand else self.contain("checking the resume", look) or []
        monitor.note("resume", Ranks(trainer.accelerator).objects(ignored)[0])
        overlap = self.contain("comparing the datasets", partial(self.observer.shadow.find_overlap, state.global_step))
        monitor.note("shadow_overlap", overlap or [])
        self._publish(partial(self.publisher.begin, *(resumed.already_said, resumed.rollback) if resumed else ()))
        self._is_training = True
        self.contain("timing the steps", self._start_watchdog)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._latest_update is None and self._resumption and self._resumption.rollback:
            returning.reseed(self._trainer, self._resumption.rollback)  # transformers has just restored the streams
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
            judge = partial(self.monitor.observe, record)
            self._carry_out(control, self.monitor.contain("judging a step", judge, on_all_ranks=True) or Decision())
            self.contain("logging its metrics", partial(self._log_metrics, record))
            self._publish(partial(self.publisher.step_ended, record.final, control.should_log, record.rollouts))
        else:
            self._log_feed = self._log_feed or LogFeed(
                self.monitor, self.monitor.step, partial(self._carry_out, control)
            )
            self.monitor.step = state.global_step
            self._publish(partial(self.publisher.step_ended, control.should_training_stop, control.should_log))
        if self._watchdog is not None:
            self.contain("timing the steps", partial(self._watchdog.step_ended, state.global_step))
        self._note_streams()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._note_streams()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._is_given_up or self.only_goes_back:
            control.should_save = control.should_evaluate = control.should_log = False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not self._trainer.is_in_train:
            return
        self._publish(partial(self.publisher.logged, state.global_step, logs := kwargs["logs"]))
        if logs.get("eval_reward") is not None or (self._log_feed and "loss" in logs):
            self.monitor.contain("judging the logs", partial(self._judge_logs, logs, control), on_all_ranks=True)
            self._publish(self.publisher.announce)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._stop_watching()
        self._saver.close(release=args.should_save and not self.monitor.is_in_trouble)
        self._publish(self.publisher.finish)

    def _judge_logs(self, logs: dict[str, Any], control: TrainerControl) -> None:
        trainer = self._trainer
        if self._log_feed and "loss" in logs:
            row = numbers_in(Ranks(trainer.accelerator).objects(logs)[0])
            self._log_feed.take(trainer.state.global_step, row, control.should_training_stop)
        else:
            self._carry_out(control, self.monitor.evaluated(Logged.from_row(numbers_in(logs), 0).evaluation()))

    def _log_metrics(self, record: StepRecord) -> None:
        trl_logs.log_metrics(self._trainer, record.metrics | finding_counts(self.monitor.log.findings))
        if "kl/value" in record.metrics and reshapes_kl(self._trainer.importance_sampling_level, record.run.settings):
            trl_logs.log_own_kl(self._trainer)

    def _note_streams(self) -> None:
        self._streams = self.contain("noting the random state", partial(Streams, self._trainer.accelerator.device))

    def _publish(self, action: Callable[[], object]) -> None:
        self.contain("reporting", action)

    def _carry_out(self, control: TrainerControl, decision: Decision) -> None:
        if decision.beta is not None:
            self._trainer.beta = decision.beta
        if decision.roll_back is not None:
            by_hand = self._resumption.rate_by_hand if self._resumption else None
            rollbacks = [*self.monitor.rollbacks, replace(decision.roll_back, rate_by_hand=by_hand)]
            if returning.can_reload(self._trainer):
                self._go_back, self._is_given_up, control.should_log = rollbacks, True, True
                return
            self._write_down(rollbacks)
            self.monitor.stop_instead(decision.roll_back, returning.how_to_go_on(decision.roll_back.checkpoint))
        if self.monitor.stopped_by is not None and not self._saves_for_a_stop:
            planned, step = self._checkpoints.last_save, self._trainer.state.global_step
            is_regular = planned == self._checkpoints.path_at(step)
            self._saves_for_a_stop = not control.should_save
            self._save_aside = None if is_regular else planned
            self._is_given_up, self._is_spoiled = not is_regular, self._is_spoiled or decision.weights_are_spoiled
            control.should_training_stop = control.should_log = True
            control.should_save = is_regular
            control.should_evaluate &= planned is not None
            if self._is_given_up:
                self._saver.keep_all_until_the_end()

    def _write_down(self, rollbacks: list[Rollback]) -> None:
        if self._trainer.accelerator.is_main_process:
            with suppress(OSError, ValueError):  # It then holds for as long as this process lives.
                returning.write_down(self._trainer._run_folder, rollbacks)

    def _start_watchdog(self) -> None:
        self._watchdog = Watchdog(self._trainer.accelerator.process_index)
        self._watchdog.start(self._trainer.state.global_step)

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self.contain("timing the steps", self._watchdog.stop)
        self._watchdog, self._is_training = None, False

    def _notes(self, has_ended: bool) -> list[str]:
        scheduler = self.observer.scheduler
        coverage = [scheduler.feed.coverage()] if has_ended and scheduler and self._extensions.has_dataset else []
        return standing_notes(self.monitor.facts) + coverage


class _Callbacks:
    """Passes the guard's events to those of the trainer's callbacks that have a method for them."""

    def __init__(self, trainer: TappedTrainer) -> None:
        self._trainer = trainer
        self.error: Exception | None = None  # A user's callback that raises ends the run, as at any other event.

    def on_finding(self, finding: Finding) -> None:
        self._call("on_finding", finding=finding)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._call("on_snapshot", snapshot=snapshot)

    def _call(self, event: str, **payload: Any) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if handler := getattr(callback, event, None):
                try:
                    handler(trainer.args, trainer.state, trainer.control, **payload)
                except Exception as error:
                    self.error = error
                    raise
