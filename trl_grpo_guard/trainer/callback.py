"""The guard for any trainer that takes callbacks. It reads the logs and the gradients, and changes nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checks.base import Check, CheckFunc
from ..monitor.checklist import as_checks
from ..monitor.checkpoints import checkpoints_in
from ..monitor.decisions import as_stops
from ..monitor.errors import InputError
from ..monitor.feed import LogFeed
from ..monitor.findings import Finding, Findings, make_finding
from ..monitor.monitor import Monitor
from ..monitor.publisher import Publisher, finding_counts
from ..monitor.records import Objective, RunFacts, numbers_in
from ..monitor.snapshot import Verdict
from ..report import console
from ..report.files import RunFolder
from ..settings import RunSettings
from .checkpoints import STOPPED, RunCheckpoints, load_guard_state, save_guard_state, set_aside
from .distributed import Containment, exchange, own_randomness, tensor_parallel_size
from .gradients import QueuedMeter, obstacle
from .hangs import HangTimer
from .resuming import ignored_learning_rate, resume_on_the_config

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
        self.monitor = Monitor(RunFacts())
        self.publisher = Publisher(self.monitor, None)
        self._feed: LogFeed | None = None  # None while it does not watch a run itself
        self._gradients: QueuedMeter | None = None
        self._hang_timer = HangTimer()
        self._is_following = False
        self._stored_at: int | None = None

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return self.monitor.findings

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest logged step."""
        return self.publisher.verdict

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint to ship, of those that exist. The verdict says why."""
        return self.monitor.best_checkpoint

    @property
    def stopped_by(self) -> Finding | None:
        """The finding that made the guard stop the run, if it did."""
        return self.monitor.stopped_by

    def follow(self, monitor: Monitor, publisher: Publisher) -> None:
        """For `GuardedGRPOTrainer`, which does the watching of the next run, so that nothing is said twice."""
        self.monitor, self.publisher, self._is_following = monitor, publisher, True

    # The start.

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._let_go()  # of a run that crashed, which no callback is told of
        if self._is_following:
            self._is_following = False
            return

        def failed(error: str) -> None:
            self._let_go()
            self.monitor.part_failed("starting", error, state.global_step, True, "It does not watch this run.")
            if state.is_world_process_zero:  # The publisher may be what has failed.
                said = str(self.monitor.log.findings[-1].without_text())
                self.monitor.contain("printing", partial(console.show, said))

        start = partial(self._start, args, state, control, kwargs.get("model"), kwargs.get("optimizer"))
        Containment(args.world_size, failed).together(start)

    def _start(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any, optimizer: Any
    ) -> None:
        folder, step = Path(str(args.output_dir)), state.global_step
        facts = _facts_of(args, RunSettings(stop_on=self.stop_on or None))
        self.monitor = build_monitor(facts, self.checks)
        facts.checkpoints = self._checkpoints = RunCheckpoints(
            folder,
            args.save_total_limit,
            on_each_node=lambda action: [_on_the_first_rank(args, action())],
            is_save_due=lambda: control.should_save,
        )
        facts.no_gradients = obstacle(args, model) if model and optimizer else "it was given no optimizer"
        if not facts.no_gradients:
            self._gradients = QueuedMeter(args, model, optimizer)
            self._containment = Containment(args.world_size, self._meter_failed)

        stored: dict[str, Any] = {}
        if step:  # A callback is not told which checkpoint the run resumes.
            self._checkpoints.note_resumed(step, None, state.log_history)
            checkpoint = self._checkpoints.own().get(step)
            stored, damage = restore(checkpoint, args, lambda stored: self.monitor.load_state_dict(stored["monitor"]))
            if damage:
                self.monitor = build_monitor(facts, self.checks)
        self.publisher = Publisher(self.monitor, RunFolder(folder), state.is_world_process_zero)
        if self.publisher.files:
            self.publisher.files.resumed_history = state.log_history
        self._feed, self._stored_at = LogFeed(self.monitor), None
        already_said = len(self.monitor.log.findings)
        if stored:
            self._feed.go_on_after(state.log_history)
        elif step:
            self._feed.catch_up(state.log_history)

        self.monitor.begin(step, state.max_steps)
        ignored = ignored_learning_rate(args, step, optimizer) if step else self._not_resumed(args)
        self.monitor.note("resume", _on_the_first_rank(args, ignored))
        self._look_at_the_setup(step)
        self.publisher.begin(already_said)

    def _look_at_the_setup(self, step: int) -> None:
        """For a subclass that knows its trainer."""

    def _not_resumed(self, args: TrainingArguments) -> list[Finding]:
        """transformers reads `resume_from_checkpoint` only from the call of `train`, which a callback cannot change."""
        asked, existing = resume_on_the_config(args), checkpoints_in(self._checkpoints.folder)
        if not asked or (asked is True and not existing):
            return []
        at_risk = "over_checkpoints" if existing else None
        return [make_finding("resume.ignored", 0, at_risk, count=len(existing), folder=args.output_dir)]

    # A step.

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._feed is not None:
            self._hang_timer.step_begins()
        self._tell_the_meter(QueuedMeter.step_begins)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._tell_the_meter(QueuedMeter.micro_step_ended)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._tell_the_meter(QueuedMeter.before_update)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._tell_the_meter(QueuedMeter.after_update)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._feed is not None:
            self._hang_timer.step_ended()

    def _tell_the_meter(self, event: Callable[[QueuedMeter], None]) -> None:
        if self._gradients is not None:
            self._containment.alone(partial(event, self._gradients))

    def _meter_failed(self, error: str) -> None:
        self.monitor.part_failed("reading the gradients", error, self.monitor.history.step, on_all_ranks=True)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._feed is None:
            return
        logs, added = kwargs["logs"], dict[str, float]()
        # Only the trainer's own lines are sure to be logged on every rank.
        if "loss" in logs or any(key.startswith("eval_") and key.endswith("_loss") for key in logs):
            added = self._judge(args, state, control, logs, self._feed)
        self.publisher.logged(state.global_step, logs, {f"guard/{name}": value for name, value in added.items()})

    def _judge(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any, feed: LogFeed
    ) -> dict[str, float]:
        """All ranks judge the line of the first. Return the guard's own metrics."""
        is_training = "loss" in logs
        row = _on_the_first_rank(args, self.monitor.contain("reading the logs", partial(numbers_in, logs)) or {})
        of_gradients = self._containment.together(self._gradients.take) if self._gradients and is_training else None

        def take() -> dict[str, float]:
            added = feed.take(state.global_step, row, control.should_training_stop, **of_gradients or {})
            return added | finding_counts(self.monitor.log.findings) if is_training else added

        added = self.monitor.contain("judging the logs", take, on_all_ranks=True) or {}
        if self.monitor.stopped_by is not None:
            control.should_save, control.should_training_stop = self._checkpoints.last_save is not None, True
        if is_training:
            self.publisher.step_ended()
        else:
            self.publisher.announce()
        return added

    # Saves, and the end.

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._feed is not None and self.monitor.stopped_by is not None:  # A stop ends the epoch, which may save.
            # Under `save_strategy="best"`, an evaluation in the last step may have called off the stop's save.
            is_saved = self._stored_at == state.global_step
            control.should_save = self._checkpoints.last_save is not None and (control.should_save or not is_saved)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._feed is not None and self._stored_at != state.global_step:
            self.monitor.contain("saving its state", partial(self._store, args, state))

    def on_push_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The upload of a checkpoint is queued before `on_save`, and must not find the folder changing."""
        if control.should_save:
            self.on_save(args, state, control)

    def _store(self, args: TrainingArguments, state: TrainerState) -> None:
        self._stored_at = state.global_step
        self._checkpoints.note_saved(state.global_step)
        checkpoint = self._checkpoints.path_at(state.global_step)
        if args.should_save and checkpoint.is_dir():
            with suppress(OSError):  # A resume then replays the trainer's own history.
                save_guard_state(checkpoint, {"monitor": self.monitor.state_dict()}, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._feed is None:
            return
        checkpoints, step = self._checkpoints, state.global_step
        self.monitor.history.step = step
        if args.should_save and checkpoints.last_save == checkpoints.path_at(step, STOPPED):
            rename = partial(set_aside, checkpoints.path_at(step), checkpoints.last_save)
            self.monitor.contain("setting a checkpoint aside", rename)
        self.monitor.contain("reporting", self.publisher.finish)
        self._let_go()

    def _let_go(self) -> None:
        self._hang_timer.stop()
        self._feed = self._gradients = None


def build_monitor(facts: RunFacts, checks: Sequence[Check | CheckFunc]) -> Monitor:
    """For this rank of the trainer whose config is `facts.args`."""
    args = facts.args
    gather = partial(exchange, ranks=args.world_size) if args.world_size > 1 else None
    return Monitor(facts, checks, gather, partial(own_randomness, args.device))


def restore(
    checkpoint: Path | None, args: TrainingArguments, load: Callable[[dict[str, Any]], None]
) -> tuple[dict[str, Any], str | None]:
    """Give `load` the guard's state on every rank. Return that state, or else what is wrong with it.

    Stock TRL would resume whatever became of that state. So on damage the caller builds its parts anew, and goes on.
    """
    # Each rank reads for itself, as a large ledger that was sent would lie on every device once for each rank.
    stored, damages = _try_on_each_rank(args, lambda: load_guard_state(checkpoint) if checkpoint else None)
    damage, have_it = damages[0], exchange(bool(stored), args.world_size)
    if len(set(have_it)) > 1:  # The nodes have disks of their own, and only the first is sure to be written to.
        stored = _on_the_first_rank(args, stored if args.process_index == 0 else None)
    if stored:
        damage = next(filter(None, _try_on_each_rank(args, partial(load, stored))[1]), None)
    if damage:
        return {}, f"it cannot be read ({damage}), so the guard's own state starts afresh"
    return stored or {}, None


def _try_on_each_rank(args: TrainingArguments, action: Callable[[], T]) -> tuple[T | None, list[str | None]]:
    """Return this rank's result, and the type of each rank's exception. An `InputError` on any is raised on all."""
    result, refusal, raised = None, None, None
    try:
        result = action()
    except InputError as error:
        refusal = error
    except Exception as error:  # A broken file can make its reader raise almost anything.
        raised = type(error).__name__
    outcomes = exchange((refusal, raised), args.world_size)
    for refusal, _ in outcomes:
        if refusal:
            raise refusal
    return result, [raised for _, raised in outcomes]


def _facts_of(args: TrainingArguments, settings: RunSettings) -> RunFacts:
    """These fields are those of TRL's online trainers, and another trainer may lack them."""
    length, group_size = (getattr(args, name, None) for name in ("max_completion_length", "num_generations"))
    replicas = args.world_size // tensor_parallel_size(args)
    rollouts = args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas
    groups = rollouts / group_size / getattr(args, "num_iterations", 1) if group_size else None
    objective = Objective.of(args)
    normalizes = getattr(args, "normalize_advantages", None)
    if normalizes is not None:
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


def _on_the_first_rank(args: TrainingArguments, value: T) -> T:
    return exchange(value, args.world_size)[0]
