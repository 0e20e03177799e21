"""Ties the engine to the training loop: its events, and the decisions that come back."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...audit.tokens import GAP_EDGES, RATIO_EDGES
from ...core.decision import Decision
from ...core.facts import RunFacts
from ...core.findings import Finding
from ...core.logged import Logged, numbers_in
from ...core.records import StepRecord
from ...core.snapshot import Snapshot
from ...core.state_files import load_state, save_state
from ...engine.monitor import Monitor
from ...engine.publisher import Publisher, finding_counts
from ..callback import GuardCallback
from ..logs.replay import LogFeed
from ..randomness import own_randomness
from ..ranks import Ranks
from ..resuming import check_resume
from . import trl_logs
from .extensions import Extensions
from .loss import reshapes_kl
from .observer import Observer
from .saving import Saver
from .tapped import TappedTrainer
from .token_views import gap_profile, token_rows

_TASKS_IN_SNAPSHOT = 200
_EXPECTED_ZEROS = "Each batch gets one update, so a loss near 0 and a clip ratio of 0 are expected."


def build_monitor(trainer: TappedTrainer, facts: RunFacts, extensions: Extensions) -> Monitor:
    ranks = Ranks(trainer.accelerator)
    gather = ranks.objects if ranks.count > 1 else None
    return Monitor(facts, extensions.checks, gather, partial(own_randomness, ranks.device))


def standing_notes(facts: RunFacts) -> list[str]:
    return [] if facts.objective.reuses_batches else [_EXPECTED_ZEROS]


class GuardSession(TrainerCallback):
    """Added by the trainer. It runs on every rank."""

    def __init__(self, trainer: TappedTrainer, extensions: Extensions) -> None:
        self._trainer, self._extensions = trainer, extensions
        self.start_anew(has_updated=False)

    def start_anew(self, has_updated: bool) -> None:
        """A `GuardCallback` of the user's adds its checks and its stops to this session, and does nothing itself."""
        trainer, extensions = self._trainer, self._extensions
        beside = [each for each in trainer.callback_handler.callbacks if isinstance(each, GuardCallback)]
        stop_on = [*(trainer._settings.stop_on or ()), *(name for each in beside for name in each.stop_on or ())]
        checks = [check for each in beside for check in each.checks if check not in extensions.checks]
        facts = extensions.describe_run(trainer, replace(trainer._settings, stop_on=stop_on or None))
        self.monitor = build_monitor(trainer, facts, replace(extensions, checks=extensions.checks + checks))
        self.observer = Observer(trainer, facts, extensions, self.monitor, has_updated)
        is_main, listener = trainer.accelerator.is_main_process, _Callbacks(trainer)
        self.publisher = Publisher(self.monitor, trainer._run_folder, is_main, listener, self._notes, self._details)
        for callback in beside:
            callback.follow(self.monitor, self.publisher)
        self._saver = Saver(trainer)
        self._record: StepRecord | None = None
        self._restored_findings = 0
        self._found_on_resuming: list[Finding] = []
        self._stored: dict[str, Any] = {}
        self._weights_are_spoiled = False

    def resume(self, asked: bool | str | Path) -> str:
        """Choose a whole checkpoint, load the guard's part of it, and return its path."""
        checkpoint, self._found_on_resuming = self._saver.choose(asked)
        if (state := load_state(checkpoint)) is not None:
            self._stored = state
            self.monitor.load_state_dict(state["monitor"])
            self._restored_findings = len(self.monitor.log.findings)
            if "experiments" in state:  # A `GuardCallback` stores the monitor alone.
                self.observer.load_state_dict(state)
        return str(checkpoint)

    def save(self, run_dir: Path, save_checkpoint: Callable[[], None]) -> None:
        def save_own(checkpoint: Path) -> None:
            save_state(checkpoint, self.observer.state_dict() | {"monitor": self.monitor.state_dict()})

        if self._weights_are_spoiled:
            return
        self._saver.save(run_dir, save_checkpoint, save_own, self.monitor.last_good_step())
        if self.monitor.stopped_by is not None:
            self._saver.keep_all_until_the_end()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        monitor = self.monitor
        monitor.begin(state.global_step, state.max_steps)
        self.observer.has_updated |= state.global_step > 0
        for finding in self._found_on_resuming:  # These are already put right.
            monitor.log.add(replace(finding, step=state.global_step), source="resuming")
        monitor.log.replace("resuming", [])
        if state.global_step:
            self.observer.note_resume(state.global_step, self._stored.get("reference"))
            if "progress" not in self._stored.get("monitor", {}).get("checks", {}):
                LogFeed(monitor).recall(state.log_history)
        self._stored = {}
        monitor.note(
            "resume", Ranks(self._trainer.accelerator).objects(check_resume(args, state, self._trainer.optimizer))[0]
        )
        monitor.note("shadow_overlap", self.observer.shadow.find_overlap(state.global_step))
        self.publisher.begin(self._restored_findings)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.observer.optimizer.tripwire.step_begins()

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.observer.optimizer.tripwire.updated()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._record = self.observer.before_update()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer, record = self._trainer, self._record
        assert record is not None
        record.final = control.should_training_stop
        self.observer.after_update(record)
        self._carry_out(self.monitor.observe(record), control)
        trl_logs.log_metrics(trainer, record.metrics | finding_counts(self.monitor.log.findings))
        if "kl/value" in record.metrics and reshapes_kl(trainer.importance_sampling_level, record.run.settings):
            trl_logs.log_own_kl(trainer)
        self.publisher.step_ended(record.final, control.should_log)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not self._trainer.is_in_train:
            return
        self.publisher.logged(state.global_step, logs := kwargs["logs"])
        if logs.get("eval_reward") is not None:
            self._carry_out(self.monitor.evaluated(Logged.from_row(numbers_in(logs), 0).evaluation()), control)
            self.publisher.announce()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._saver.close()
        self.publisher.finish()

    def _carry_out(self, decision: Decision, control: TrainerControl) -> None:
        if decision.beta is not None:
            self._trainer.beta = decision.beta
        if decision.stop is not None:
            control.should_training_stop = control.should_log = True
            self._weights_are_spoiled |= decision.weights_are_spoiled
            control.should_save = not self._weights_are_spoiled
            control.should_evaluate &= not self._weights_are_spoiled

    def _notes(self, has_ended: bool) -> list[str]:
        scheduler = self.observer.scheduler
        coverage = [scheduler.feed.coverage()] if has_ended and scheduler and self._extensions.has_dataset else []
        return standing_notes(self.monitor.facts) + coverage

    def _details(self, snapshot: Snapshot) -> Snapshot:
        observer, tokenizer = self.observer, self._trainer._tokenizer
        snapshot = replace(snapshot, routes=dict(observer.routes))
        if observer.audited is not None:
            batch, totals = observer.audited
            snapshot = replace(
                snapshot,
                gap_histogram={"edges": GAP_EDGES.tolist(), "counts": totals["gap_bins"].tolist()},
                ratio_histogram={"edges": RATIO_EDGES.tolist(), "counts": totals["ratio_bins"].tolist()},
                token_rows=token_rows(batch, tokenizer),
                worst_tokens=gap_profile(batch, tokenizer)[1],
            )
        if observer.scheduler and (ledger := observer.scheduler.ledger) is not None:
            snapshot = replace(snapshot, task_counts=ledger.counts(), tasks=ledger.most_urgent(_TASKS_IN_SNAPSHOT))
        return snapshot


class _Callbacks:
    """Passes the guard's events to those of the trainer's callbacks that have a method for them."""

    def __init__(self, trainer: TappedTrainer) -> None:
        self._trainer = trainer

    def on_finding(self, finding: Finding) -> None:
        self._call("on_finding", finding=finding)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._call("on_snapshot", snapshot=snapshot)

    def _call(self, event: str, **payload: Any) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if handler := getattr(callback, event, None):
                handler(trainer.args, trainer.state, trainer.control, **payload)
