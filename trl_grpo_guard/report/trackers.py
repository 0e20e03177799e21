"""Sends findings and verdicts to the trackers that `report_to` names. Each library is imported only when named."""

import logging
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..learned.table import Pattern
from ..monitor.findings import Finding
from ..monitor.snapshot import Snapshot
from ..monitor.text import for_chat, printable, private, redacted, warn
from .wandb_tracker import ALERT_LEVELS, WandbTracker

logger = logging.getLogger(__name__)


class Trackers:
    """The one way from a run to its trackers, so that text is taken out in one place, and no failure ends the run.

    Args:
        args: The trainer's config.
        callbacks: The trainer's callbacks, where they are known. Their TensorBoard run is used.
    """

    def __init__(self, args: Any, callbacks: Sequence[Any] = ()) -> None:
        self._shares_text = shares_text(args)
        named = getattr(args, "report_to", None) or ()
        builders: dict[str, Callable[[], Any]] = {
            "wandb": WandbTracker,
            "tensorboard": lambda: _TensorBoard(Path(args.output_dir), callbacks),
            "mlflow": _MLflow,
            "trackio": _Trackio,
        }
        self._trackers = {name: build() for name, build in builders.items() if name in named}
        self._have_failed: set[str] = set()

    def findings(self, step: int, findings: Sequence[Finding], already_sent: int) -> None:
        """`findings` are all of the run's. The first of them were `already_sent`, perhaps before a resume."""
        if self._trackers and not self._shares_text:
            findings = [finding.without_text() for finding in findings]
        self._send("findings", step, findings, already_sent)

    def snapshot(self, snapshot: Snapshot, patterns: Callable[[], list[Pattern]]) -> None:
        if self._shares_text:
            self._send("snapshot", snapshot, patterns)
        else:
            self._send("snapshot", _without_text(snapshot), list)

    def logged(self, step: int, logs: Mapping[str, Any], unsent: Mapping[str, float]) -> None:
        """`unsent` are the guard's metrics that came too late for the trainer's own `logs`."""
        self._send("logged", step, logs, unsent)

    def _send(self, event: str, *details: Any) -> None:
        for name, tracker in self._trackers.items():
            if not hasattr(tracker, event):
                continue
            try:
                getattr(tracker, event)(*details)
            except Exception as error:  # Later events are still tried, since a full disk can clear.
                if name not in self._have_failed:
                    self._have_failed.add(name)
                    warn(
                        logger,
                        f"Sending the guard's findings to {name} failed ({type(error).__name__}: {error}). Training "
                        "goes on, and they are still written to the output folder. Further failures are not reported.",
                    )


def shares_text(args: Any) -> bool:
    """Whether the user lets prompts and completions go to trackers. Not every trainer has the setting."""
    return bool(getattr(args, "log_completions", False))


def _without_text(snapshot: Snapshot) -> Snapshot:
    verdict = snapshot.verdict
    verdict = replace(
        verdict,
        headline=redacted(verdict.headline),
        links=[replace(link, detail=redacted(link.detail)) for link in verdict.links],
        notes=[redacted(note) for note in verdict.notes],
    )
    return replace(
        snapshot,
        verdict=verdict,
        tasks=[replace(task, task=redacted(private(task.task))) for task in snapshot.tasks],
        token_rows=[replace(row, prompt="", tokens=["■"] * len(row.tokens)) for row in snapshot.token_rows],
        worst_tokens=[replace(token, context="", token="") for token in snapshot.worst_tokens],
    )


class _TextTracker:
    """A tracker that takes the findings and the verdict as two texts."""

    def findings(self, step: int, findings: Sequence[Finding], already_sent: int) -> None:
        if findings[already_sent:]:
            self._write("guard/findings", printable("\n\n".join(map(str, findings))), step)

    def snapshot(self, snapshot: Snapshot, patterns: Callable[[], list[Pattern]]) -> None:
        self._write("guard/verdict", printable(str(snapshot.verdict)), snapshot.step)

    def _write(self, name: str, text: str, step: int) -> None:
        raise NotImplementedError


class _TensorBoard(_TextTracker):
    def __init__(self, output_dir: Path, callbacks: Sequence[Any]) -> None:
        self._trainers_own = next((each for each in callbacks if hasattr(each, "tb_writer")), None)
        self._folder = output_dir / "runs" / "guard"
        self._writer: Any = None

    def snapshot(self, snapshot: Snapshot, patterns: Callable[[], list[Pattern]]) -> None:
        super().snapshot(snapshot, patterns)
        if snapshot.state != "running" and self._writer is not None:
            self._writer.close()

    def _write(self, name: str, text: str, step: int) -> None:
        # The trainer closes its writer before the last verdict is formed.
        writer = getattr(self._trainers_own, "tb_writer", None) or self._own_writer()
        writer.add_text(name, textwrap.indent(text, "    "), step)  # In Markdown, an indented block is plain text.
        writer.flush()

    def _own_writer(self) -> Any:
        if self._writer is None:
            folder = getattr(self._trainers_own, "logging_dir", None) or self._folder
            self._writer = import_module("torch.utils.tensorboard").SummaryWriter(folder)
        return self._writer


class _MLflow(_TextTracker):
    def _write(self, name: str, text: str, step: int) -> None:
        mlflow = import_module("mlflow")
        if mlflow.active_run():
            mlflow.log_text(text, f"{name}.txt")


class _Trackio:
    """Alerts on the run that is active, and never starts one."""

    def __init__(self) -> None:
        self._run: Any = None

    def findings(self, step: int, findings: Sequence[Finding], already_sent: int) -> None:
        # Trackio forgets its run before the last verdict is formed.
        self._run = self._run or import_module("trackio").context_vars.current_run.get()
        for finding in findings[already_sent:]:
            level = ALERT_LEVELS[finding.severity]
            self._alert(f"Guard {finding.severity}: {finding.code}", str(finding), level)

    def snapshot(self, snapshot: Snapshot, patterns: Callable[[], list[Pattern]]) -> None:
        if snapshot.state != "running":
            self._alert("Guard verdict", str(snapshot.verdict), "INFO")

    def _alert(self, title: str, text: str, level: str) -> None:
        if self._run is not None:
            self._run.alert(for_chat(title), for_chat(text), import_module("trackio").AlertLevel[level])
