"""Sends findings and the last verdict to Trackio, as alerts."""

from functools import partial
from importlib import import_module
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..monitor.findings import Finding
from ..monitor.snapshot import Snapshot
from ..monitor.text import for_chat
from .shield import Shield

_LEVELS = {"warning": "WARN", "error": "ERROR"}


class GuardTrackioCallback(TrainerCallback):
    """Alerts on the run that is active, and never starts one."""

    def __init__(self) -> None:
        self._shield = Shield("Trackio")
        self._run: Any = None
        self._unsent: list[tuple[str, str, str]] = []

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._send(state)

    def on_finding(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        finding: Finding = kwargs["finding"]
        shown = finding if getattr(args, "log_completions", False) else finding.without_text()
        level = _LEVELS.get(finding.severity, "INFO")
        self._send(state, (f"Guard {finding.severity}: {finding.code}", str(shown), level))

    def on_snapshot(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        snapshot: Snapshot = kwargs["snapshot"]
        if snapshot.state != "running":
            self._send(state, ("Guard verdict", str(snapshot.verdict), "INFO"))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._shield.close()
        self._run, self._unsent = None, []

    def _send(self, state: TrainerState, *alerts: tuple[str, str, str]) -> None:
        if not state.is_world_process_zero:
            return
        self._unsent += alerts
        # Trackio knows its run only in the thread that started it, and forgets it before the last verdict is formed.
        self._run = self._shield.absorb(lambda: import_module("trackio").context_vars.current_run.get()) or self._run
        while self._run is not None and self._unsent:
            self._shield.call(partial(_alert, self._run, *self._unsent.pop(0)))


def _alert(run: Any, title: str, text: str, level: str) -> None:
    run.alert(for_chat(title), for_chat(text), import_module("trackio").AlertLevel[level])
