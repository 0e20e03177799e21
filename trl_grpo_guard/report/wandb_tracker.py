"""Adds the guard's findings, verdict and per-token evidence to the user's W&B run."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from ..learned.table import Pattern
from ..monitor.findings import SEVERITIES, Finding
from ..monitor.snapshot import Snapshot
from ..monitor.text import for_chat
from . import wandb_media as media

# Each table is a new artifact version and a request that blocks training, so routine ones go out seldom.
TABLE_INTERVAL_SECONDS = 300
_STEPS_RUN = media.STEPS_RUN.removeprefix("train/")
_ALERT_LEVELS = {"warning": "WARN", "error": "ERROR"}
_MAX_ALERT_TITLE, _MAX_ALERT_TEXT = 63, 4000


class WandbTracker:
    """Logs to the run that is active, and never starts one."""

    def __init__(self, shares_text: bool) -> None:
        self._wandb = import_module("wandb")
        self._shares_text = shares_text
        self._findings: list[Finding] = []
        self._alerted: dict[str, int] = {}  # the worst severity of each code so far
        self._plotted_by_steps_run: set[str] = set()
        self._sent: dict[str, media.Table | str] = {}
        self._tables_due_at = -math.inf

    def begin(self, step: int, earlier: Sequence[Finding]) -> None:
        self._findings = list(earlier)
        for finding in earlier:
            self._is_news(finding)
        self._send_changed(step, media.finding_tables(self._findings))

    def finding(self, step: int, finding: Finding) -> None:
        # One step can raise many findings. Their table goes out once, with the snapshot that follows.
        self._findings.append(finding)
        self._tables_due_at = -math.inf
        if self._wandb.run is not None and self._is_news(finding):
            title, text = for_chat(f"Guard {finding.severity}: {finding.code}"), for_chat(str(finding))
            self._wandb.run.alert(title[:_MAX_ALERT_TITLE], text[:_MAX_ALERT_TEXT], _ALERT_LEVELS[finding.severity])

    def snapshot(self, snapshot: Snapshot, patterns: Callable[[], list[Pattern]]) -> None:
        run, step = self._wandb.run, snapshot.step
        if run is None:
            return
        run.summary.update(media.summary(snapshot.verdict))
        histograms = {key: self._wandb.Histogram(np_histogram=bins) for key, bins in media.histograms(snapshot).items()}
        if histograms:
            run.log({**histograms, media.STEP: step})
        if snapshot.state != "running" or time.monotonic() >= self._tables_due_at:
            self._tables_due_at = time.monotonic() + TABLE_INTERVAL_SECONDS
            self._send_changed(step, media.snapshot_media(snapshot, self._shares_text))
            self._send_changed(step, media.learned_table(patterns()))
        self._send_changed(step, media.finding_tables(self._findings))

    def logged(self, step: int, logs: Mapping[str, Any], unsent: Mapping[str, float]) -> None:
        run = self._wandb.run
        if run is None:
            return
        if unsent:
            run.log({f"train/{key}": value for key, value in unsent.items()} | {media.STEP: step})
        if _STEPS_RUN in logs:
            # A rollback turns the optimizer step back, and curves over that would double back on themselves.
            for key in logs.keys() - self._plotted_by_steps_run - {_STEPS_RUN}:
                self._plotted_by_steps_run.add(key)
                run.define_metric(f"train/{key}", step_metric=media.STEPS_RUN)

    def end(self, step: int) -> None:
        self._send_changed(step, media.finding_tables(self._findings))

    def _send_changed(self, step: int, items: Mapping[str, media.Table | str]) -> None:
        changed = {key: item for key, item in items.items() if self._sent.get(key) != item}
        if changed and self._wandb.run is not None:
            self._wandb.run.log({**{key: self._as_media(item) for key, item in changed.items()}, media.STEP: step})
            self._sent.update(changed)

    def _is_news(self, finding: Finding) -> bool:
        """A code alerts once, and once more if it grows from a warning to an error."""
        rank = SEVERITIES.index(finding.severity)
        if rank <= self._alerted.get(finding.code, 0):
            return False
        self._alerted[finding.code] = rank
        return True

    def _as_media(self, item: media.Table | str) -> Any:
        if isinstance(item, str):
            return self._wandb.Html(item, inject=False, data_is_not_path=True)
        return self._wandb.Table(columns=item.columns, data=item.rows, allow_mixed_types=True)
