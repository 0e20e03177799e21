"""Adds the guard's findings, verdict and per-token evidence to the user's W&B run."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback

from ..learned.table import Pattern
from ..monitor.findings import SEVERITIES, Finding
from ..monitor.snapshot import Snapshot
from ..monitor.text import for_chat
from . import wandb_media as media
from .files import read_findings
from .shield import Shield

# Each table is a new artifact version and a request that blocks training, so routine ones go out seldom.
TABLE_INTERVAL_SECONDS = 300
_STEPS_RUN = media.STEPS_RUN.removeprefix("train/")
_ALERT_LEVELS = {"warning": "WARN", "error": "ERROR"}
_MAX_ALERT_TITLE, _MAX_ALERT_TEXT = 63, 4000


class GuardWandbCallback(TrainerCallback):
    """Logs to the run that is active, and never starts one.

    Args:
        beside: The trainer's callbacks. Failures of transformers' own W&B callback among them are absorbed too.
    """

    def __init__(self, beside: Sequence[TrainerCallback] = ()) -> None:
        self._beside = beside
        self._shield = Shield("W&B")
        self._findings: list[Finding] = []
        self._unalerted: list[Finding] = []
        self._alerted: dict[str, int] = {}
        self._by_steps_run: set[str] = set()
        self._run: Any = None
        self._learned: Callable[[], list[Pattern]] = list
        self._log_failed = False
        self._report_to: Any = None  # the user's, while W&B is taken out of it
        self._sent: dict[str, media.Table | str] = {}
        self._tables_due_at = float("-inf")

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not state.is_world_process_zero:
            return
        for callback in self._beside:
            if isinstance(callback, WandbCallback):
                self._shield.cover(callback, "on_log", self._log_in_turn)
                for event in ("on_save", "on_train_end"):
                    self._shield.cover(callback, event, partial(self._upload, callback))
        self._shield.call(partial(self._recall_findings, args, state.global_step))
        self._shield.call(partial(self._publish, state.global_step))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._spare_trl(args)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """`guard_logs` are those of a `GuardCallback`, which come too late for the trainer's own line."""
        if not state.is_world_process_zero or (run := wandb.run) is None:
            return self._spare_trl(args)
        if own := kwargs.get("guard_logs"):
            row = {f"train/{key}": value for key, value in own.items()} | {media.STEP: state.global_step}
            self._shield.call(partial(self._log, run.log, row))
        if _STEPS_RUN in (logs := kwargs.get("logs") or {}):
            self._shield.call(partial(self._plot_by_steps_run, run, list(logs)))
        self._spare_trl(args)

    def on_finding(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, finding: Finding, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero:
            self._shield.call(partial(self._take, finding if _shares_text(args) else finding.without_text()))

    def on_snapshot(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, snapshot: Snapshot, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero:
            self._learned = kwargs.get("learned", list)
            self._shield.call(partial(self._publish, state.global_step, snapshot, _shares_text(args)))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero:
            self._shield.call(partial(self._publish, state.global_step))
            self._shield.call(self._forget)
        self._shield.close()
        self._spare_trl(args, has_ended=True)

    def _spare_trl(self, args: TrainingArguments, has_ended: bool = False) -> None:
        """TRL calls `wandb.log` itself in mid-step, where `report_to` names W&B. So it does not while W&B is down."""
        is_down = (self._shield.is_hung or self._log_failed) and not has_ended
        if is_down and self._report_to is None:
            self._report_to = args.report_to
            args.report_to = [name for name in args.report_to or () if name != "wandb"]
        elif not is_down and self._report_to is not None:
            args.report_to, self._report_to = self._report_to, None

    def _log_in_turn(self, action: Any) -> None:
        """`action` is a partial of `on_log`. Its state and logs are copied, as training goes on changing them."""
        args, state, *rest = action.args
        keywords = action.keywords | {"logs": copy.copy(action.keywords.get("logs"))}
        self._shield.call(partial(self._log, action.func, args, copy.copy(state), *rest, **keywords))

    def _log(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._log_failed = True
        log(*args, **kwargs)
        self._log_failed = False

    def _upload(self, callback: Any, action: Callable[[], Any]) -> None:
        """The files may soon be gone, so W&B copies them here and now. Only handing them over can be put off."""
        if not callback._log_model.is_enabled:
            self._shield.absorb(action)
        elif self._shield.catch_up():
            callback._wandb = _UploadsInTurn(module := callback._wandb, self._shield)
            try:
                self._shield.absorb(action)
            finally:
                callback._wandb = module

    def _forget(self) -> None:
        self._findings, self._unalerted, self._alerted, self._by_steps_run = [], [], {}, set()

    def _take(self, finding: Finding) -> None:
        self._findings.append(finding)
        self._unalerted.append(finding)
        # One step can raise many findings. Their table goes out once, with the snapshot that follows.
        self._tables_due_at = float("-inf")
        self._send_alerts()

    def _plot_by_steps_run(self, run: Any, keys: list[str]) -> None:
        """A rollback turns the optimizer step back, and curves over that would double back on themselves."""
        for key in set(keys) - self._by_steps_run - {_STEPS_RUN}:
            self._by_steps_run.add(key)
            run.define_metric(f"train/{key}", step_metric=media.STEPS_RUN)

    def _recall_findings(self, args: TrainingArguments, step: int) -> None:
        """After a resume the table goes on from the stored findings, whose alerts have already gone out."""
        stored = read_findings(Path(str(args.output_dir)), []) if step else []
        stored = [f if _shares_text(args) else f.without_text() for f in stored if f.step <= step]
        earlier = [finding for finding in stored if finding not in self._findings]
        self._findings[:0] = earlier
        for finding in earlier:
            self._mark_alerted(finding)

    def _publish(self, step: int, snapshot: Snapshot | None = None, with_text: bool = False) -> None:
        run = wandb.run
        if run is None:
            return
        if run is not self._run:
            self._run, self._sent, self._tables_due_at = run, {}, float("-inf")
        self._shield.absorb(self._send_alerts)
        if snapshot is not None:
            self._shield.absorb(partial(self._send_snapshot, step, snapshot, with_text))
        self._send_changed(step, media.finding_tables(self._findings))

    def _send_snapshot(self, step: int, snapshot: Snapshot, with_text: bool) -> None:
        self._run.summary.update(media.summary(snapshot.verdict))
        if histograms := media.histograms(snapshot):
            values = {key: wandb.Histogram(np_histogram=bins) for key, bins in histograms.items()}
            self._run.log({**values, media.STEP: step})
        if snapshot.state != "running" or time.monotonic() >= self._tables_due_at:
            self._tables_due_at = time.monotonic() + TABLE_INTERVAL_SECONDS
            self._send_changed(step, media.snapshot_media(snapshot, with_text))
            if with_text:
                self._send_changed(step, media.learned_table(self._learned()))

    def _send_changed(self, step: int, items: Mapping[str, media.Table | str]) -> None:
        changed = {key: item for key, item in items.items() if self._sent.get(key) != item}
        if changed:
            self._run.log({**{key: _to_wandb(item) for key, item in changed.items()}, media.STEP: step})
            self._sent.update(changed)

    def _send_alerts(self) -> None:
        while self._unalerted and wandb.run is not None:
            finding = self._unalerted.pop(0)
            if self._mark_alerted(finding):
                title, text = for_chat(f"Guard {finding.severity}: {finding.code}"), for_chat(str(finding))
                wandb.run.alert(title[:_MAX_ALERT_TITLE], text[:_MAX_ALERT_TEXT], _ALERT_LEVELS[finding.severity])

    def _mark_alerted(self, finding: Finding) -> bool:
        """Whether the finding is news: a code alerts once, and once more if it grows from a warning to an error."""
        rank = SEVERITIES.index(finding.severity)
        if rank <= self._alerted.get(finding.code, 0):
            return False
        self._alerted[finding.code] = rank
        return True


class _UploadsInTurn:
    """The `wandb` module or a run, as transformers' callback sees it during an upload."""

    def __init__(self, wrapped: Any, shield: Shield) -> None:
        self._wrapped, self._shield = wrapped, shield

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._wrapped, name)
        return _UploadsInTurn(value, self._shield) if name == "run" and value is not None else value

    def log_artifact(self, *args: Any, **kwargs: Any) -> None:
        self._shield.call(partial(self._wrapped.log_artifact, *args, **kwargs))


def _shares_text(args: TrainingArguments) -> bool:
    return bool(getattr(args, "log_completions", False))  # Not every trainer has the setting.


def _to_wandb(item: media.Table | str) -> Any:
    if isinstance(item, str):
        return wandb.Html(item, inject=False, data_is_not_path=True)
    return wandb.Table(columns=item.columns, data=item.rows, allow_mixed_types=True)
