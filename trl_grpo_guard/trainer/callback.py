"""The guard for any trainer that takes callbacks. It reads the logs and the gradients, and changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checks.base import Check, CheckFunc
from ..learned.table import Pattern
from ..monitor.checklist import as_checks
from ..monitor.decisions import as_stops
from ..monitor.feed import LogFeed
from ..monitor.findings import Finding, Findings
from ..monitor.logged import numbers_in
from ..monitor.publisher import Publisher, finding_counts
from ..monitor.records import Objective, RunFacts
from ..monitor.snapshot import Snapshot, Verdict
from ..monitor.storage import WRONG_SHAPE, NewerFormatError, load_state, save_state
from ..monitor.watch import Watch
from ..report import console
from ..report.files import keep_off_the_hub
from ..report.trackers import trackers_for
from ..settings import RunSettings
from .checkpoints import STOPPED, RunCheckpoints, check_resume, set_aside
from .distributed import attempt_together, exchange, own_randomness
from .gradients import QueuedMeter, from_queues, obstacle
from .watchdog import Watchdog

T = TypeVar("T")


class GuardCallback(TrainerCallback):
    """Watches any trainer through its logs and gradients, such as `RLOOTrainer` or Unsloth's `GRPOTrainer`.

    It sees a step only when the trainer logs, so it speaks sooner with a small `logging_steps`.

    Args:
        stop_on: Finding codes or severities that save a checkpoint and stop the run.
        checks: Functions from a [`StepRecord`] to findings. `record.metrics` holds what the trainer logged.
    """

    def __init__(
        self,
        stop_on: str | Sequence[str] | None = None,
        checks: Check | CheckFunc | Sequence[Check | CheckFunc] | None = None,
    ) -> None:
        self.checks = as_checks(checks)
        self.stop_on = as_stops(stop_on, bool(self.checks))
        self._watch = Watch()
        self._publisher = Publisher(self._watch, None)
        self._feed: LogFeed | None = None  # None while it does not watch a run itself
        self._gradients: QueuedMeter | None = None
        self._is_following = False
        self._stored_at: int | None = None
        self._trackers: list[TrainerCallback] = []
        self._watchdog: Watchdog | None = None

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return Findings(self._watch.log.findings)

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest logged step."""
        return self._publisher.verdict

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint to ship, of those that exist. The verdict says why."""
        return self._watch.best_checkpoint

    @property
    def stopped_by(self) -> Finding | None:
        """The finding that made the guard stop the run, if it did."""
        return self._watch.stopped_by

    def follow(self, watch: Watch, publisher: Publisher) -> None:
        """For `GuardedGRPOTrainer`, which does the watching of the next run, so that nothing is said twice."""
        self._watch, self._publisher, self._is_following = watch, publisher, True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._let_go(args, state, control)  # of a run that crashed, which no callback is told of
        follows, self._is_following = self._is_following and self._watch.facts.args is args, False
        if follows:
            return
        start = partial(self._start, args, state, control, kwargs.get("model"), kwargs.get("optimizer"))
        if error := attempt_together(start, args.world_size)[1]:
            self._let_go(args, state, control)
            self._watch.part_failed("starting", error, state.global_step, True, "It does not watch this run.")
            if state.is_world_process_zero:
                self._watch.contain("printing", partial(console.show, self._watch.log.findings[-1]))

    def _start(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any, optimizer: Any
    ) -> None:
        folder, gather = (
            Path(str(args.output_dir)),
            partial(exchange, ranks=args.world_size) if args.world_size > 1 else None,
        )
        facts = _facts_of(args, RunSettings(stop_on=self.stop_on))
        self._watch = Watch.of(facts, self.checks, gather, partial(own_randomness, args.device))
        self._feed, self._stored_at = LogFeed(self._watch), None
        facts.checkpoints = self._checkpoints = RunCheckpoints(
            folder,
            args.save_total_limit,
            on_each_node=lambda action: [_on_the_first_rank(args, action())],
            is_save_due=lambda: control.should_save,
        )
        self._checkpoints.note_resumed(state.global_step, self._checkpoints.path_at(state.global_step))
        contain = self._watch.contain
        facts.no_gradients = obstacle(args, model, optimizer) if model and optimizer else "it was given no optimizer"
        if not facts.no_gradients:
            self._gradients = QueuedMeter(args, model, optimizer)
        restored = self._restore(args, state) if state.global_step else 0
        contain("starting", partial(self._watch.begin, state.global_step, state.max_steps), on_all_ranks=True)
        ignored = contain("checking the resume", partial(check_resume, args, state, optimizer))
        self._watch.note("resume", _on_the_first_rank(args, ignored or []))
        self._trackers = trackers_for(args, contain)
        listener = _Trackers(self._trackers, args, state, control)
        self._publisher = Publisher(self._watch, folder, state.is_world_process_zero, listener)
        if state.is_world_process_zero and args.push_to_hub:
            keep_off_the_hub(folder)
        contain("reporting", partial(self._publisher.begin, restored))
        for tracker in self._trackers:
            tracker.on_train_begin(args, state, control)
        self._watchdog = Watchdog(args.process_index)
        contain("timing the steps", partial(self._watchdog.start, state.global_step))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._watchdog is not None:
            self._watch.contain("timing the steps", self._watchdog.step_begins)
        for tracker in self._trackers:
            tracker.on_step_begin(args, state, control)
        self._follow_gradients(QueuedMeter.step_begins)

    def on_substep_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._follow_gradients(QueuedMeter.micro_step_ended)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._follow_gradients(QueuedMeter.before_update)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._follow_gradients(QueuedMeter.after_update)

    def _follow_gradients(self, event: Callable[[QueuedMeter], T]) -> T | None:
        """After one error it is left alone."""
        meter, self._gradients = self._gradients, None
        if meter and (done := self._watch.contain("reading the gradients", lambda: [event(meter)])):
            self._gradients = meter
            return done[0]
        return None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._watchdog is not None:
            self._watch.contain("timing the steps", partial(self._watchdog.step_ended, state.global_step))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._feed is None:
            return
        logs, step, added, contain = kwargs["logs"], state.global_step, dict[str, float](), self._watch.contain
        # Only the trainer's own lines are sure to be logged on every rank. All ranks judge those of the first.
        if "loss" in logs or "eval_loss" in logs:
            row = _on_the_first_rank(args, contain("reading the logs", partial(numbers_in, logs)) or {})
            queues = exchange(self._follow_gradients(QueuedMeter.take) if "loss" in logs else None, args.world_size)
            take = partial(self._feed.take, step, row, control.should_training_stop)
            added = contain("judging the logs", lambda: take(**from_queues(queues)), on_all_ranks=True) or {}
            if self._watch.stopped_by is not None:
                control.should_save, control.should_training_stop = self._watch.saves_as_it_stops, True
            if "loss" in logs:
                contain("reporting", self._publisher.step_ended)
                added |= finding_counts(self._watch.log.findings)
            contain("reporting", self._publisher.announce)
        own = {f"guard/{name}": value for name, value in added.items()}
        contain("reporting", partial(self._publisher.logged, step, logs | own))
        for tracker in self._trackers:
            tracker.on_log(args, state, control, guard_logs=own)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._feed is not None and self._watch.stopped_by is not None:  # A stop ends the epoch, which may save.
            control.should_save &= self._watch.saves_as_it_stops

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._feed is not None and self._stored_at != state.global_step:
            self._watch.contain("saving its state", partial(self._store, args, state))

    def on_push_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The upload of a checkpoint is queued before `on_save`, and must not find the folder changing."""
        if control.should_save:
            self.on_save(args, state, control)

    def _store(self, args: TrainingArguments, state: TrainerState) -> None:
        self._stored_at = state.global_step
        self._checkpoints.note_saved(state.global_step)
        if args.should_save and (checkpoint := self._checkpoints.path_at(state.global_step)).is_dir():
            with suppress(OSError):  # A resume then replays the trainer's own history.
                save_state(checkpoint, {"monitor": self._watch.state_dict(), "history": _fingerprint(state)})

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._feed is not None:
            self._watch.history.step = state.global_step
            if args.should_save and self._checkpoints.last_save == self._checkpoints.path_at(
                state.global_step, STOPPED
            ):
                saved = self._checkpoints.path_at(state.global_step)
                self._watch.contain(
                    "setting a checkpoint aside", partial(set_aside, saved, self._checkpoints.last_save)
                )
            self._watch.contain("reporting", self._publisher.finish)
        self._let_go(args, state, control)

    def _let_go(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        if self._watchdog is not None:
            self._watch.contain("timing the steps", self._watchdog.stop)
        for tracker in self._trackers:
            tracker.on_train_end(args, state, control)
        self._feed, self._watchdog, self._gradients, self._trackers = None, None, None, []

    def _restore(self, args: TrainingArguments, state: TrainerState) -> int:
        """Return how many findings were already said. A callback is not told which checkpoint the run resumes."""
        assert self._feed is not None
        stored: dict[str, Any] | Exception | None = None
        if state.is_world_process_zero:
            try:
                if (stored := load_state(self._checkpoints.path_at(state.global_step))) is not None:
                    Watch().load_state_dict(stored["monitor"])  # A trial, which may fail halfway.
            except NewerFormatError as error:
                stored = error
            except (OSError, *WRONG_SHAPE):
                stored = None
        stored = _on_the_first_rank(args, stored)
        if isinstance(stored, Exception):
            raise stored
        if stored is not None and stored.get("history", _fingerprint(state)) == _fingerprint(state):
            said = len(stored["monitor"]["log"]["findings"])
            self._watch.contain("loading its state", partial(self._watch.load_state_dict, stored["monitor"]), True)
            self._feed.go_on_after(state.log_history)
            return said
        self._watch.contain("reading the earlier logs", partial(self._feed.catch_up, state.log_history), True)
        return 0


class _Trackers:
    """The engine's `Listener`. A callback cannot add callbacks to its trainer, so it calls them itself."""

    def __init__(self, trackers: Sequence[Any], *event: Any) -> None:
        self._trackers, self._event = trackers, event

    def on_finding(self, finding: Finding) -> None:
        for tracker in self._trackers:
            tracker.on_finding(*self._event, finding=finding)

    def on_snapshot(self, snapshot: Snapshot, learned: Callable[[], list[Pattern]]) -> None:
        for tracker in self._trackers:
            tracker.on_snapshot(*self._event, snapshot=snapshot, learned=learned)


def _facts_of(args: TrainingArguments, settings: RunSettings) -> RunFacts:
    """These fields are those of TRL's online trainers, and another trainer may lack them."""
    length, group_size = (getattr(args, name, None) for name in ("max_completion_length", "num_generations"))
    rollouts = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    groups = rollouts / group_size / getattr(args, "num_iterations", 1) if group_size else None
    objective = Objective.of(args)
    if (normalizes := getattr(args, "normalize_advantages", None)) is not None:
        objective = replace(objective, loss_type="rloo", scale_rewards="batch" if normalizes else "none")
    return RunFacts(
        args=args,
        settings=settings,
        objective=objective,
        batch_size=rollouts,
        max_completion_length=length,
        group_size=group_size,
        groups_per_step=groups,
    )


def _fingerprint(state: TrainerState) -> str:
    """Tells this run from another one that saved the same step into the same folder."""
    latest: Mapping[str, Any] = next((row for row in reversed(state.log_history) if "loss" in row), {})
    return " ".join(f"{latest.get(key)}" for key in ("step", "loss", "reward", "grad_norm"))


def _on_the_first_rank(args: TrainingArguments, value: T) -> T:
    return exchange(value, args.world_size)[0]
