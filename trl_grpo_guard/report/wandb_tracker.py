"""Adds the guard's findings, verdict and per-token evidence to the user's W&B run."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, fields
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple

from ..learned.table import COLUMNS, Pattern
from ..monitor.findings import SEVERITIES, Finding, start_of
from ..monitor.snapshot import Snapshot, TaskEntry, WorstToken
from ..monitor.text import for_chat, printable
from .rendering import heat_rows, render, shorten

STEP = "train/global_step"
STEPS_RUN = "train/guard/rollback/steps_run"
VERDICT = "guard/verdict"
STATUS = "guard/status"
BEST_STEP = "guard/best_step"
BEST_SCORE = "guard/best_score"
BEST_CHECKPOINT = "guard/best_checkpoint"
LINKS = "guard/links"
FINDINGS = "guard/findings"
SAMPLES = "guard/finding_samples"
LEARNED = "guard/learned"
ROUTES = "guard/routes"
LEDGER = "guard/ledger"
WORST_TOKENS = "guard/worst_tokens"
HEAT_MAP = "guard/token_heat_map"
RATIO_HISTOGRAM = "guard/ratio_histogram"
GAP_HISTOGRAM = "guard/log10_gap_histogram"

ALERT_LEVELS = {"info": "INFO", "warning": "WARN", "error": "ERROR"}
# Each table is a new artifact version and a request that blocks training, so routine ones go out seldom.
TABLE_INTERVAL_SECONDS = 300
_MAX_ROWS = 10_000  # W&B cuts a longer table, and would keep its oldest rows.
_MAX_ALERT_TITLE = 63
_MAX_ALERT_TEXT = 4000


class Table(NamedTuple):
    """Unlike W&B's own, it can be compared with what was sent before."""

    columns: list[str]
    rows: list[list[object]]


class WandbTracker:
    """Logs to the run that is active, and never starts one."""

    def __init__(self) -> None:
        self._wandb = import_module("wandb")
        self._finding_tables: dict[str, Table] = {}
        self._plotted_by_steps_run: set[str] = set()
        self._sent: dict[str, Table | str] = {}
        self._tables_due_at = -math.inf

    def findings(self, step: int, findings: Sequence[Finding], already_sent: int) -> None:
        """A code alerts once, and once more if it grows from a warning to an error."""
        self._finding_tables = _finding_tables(findings)
        self._tables_due_at = -math.inf
        run = self._wandb.run
        if run is None:
            return
        worst_by_code: dict[str, int] = {}
        for index, finding in enumerate(findings):
            rank = SEVERITIES.index(finding.severity)
            if rank <= worst_by_code.get(finding.code, 0):
                continue
            worst_by_code[finding.code] = rank
            if index >= already_sent:
                title = for_chat(f"Guard {finding.severity}: {finding.code}")
                text = for_chat(str(finding))
                run.alert(title[:_MAX_ALERT_TITLE], text[:_MAX_ALERT_TEXT], ALERT_LEVELS[finding.severity])
        self._send_changed(step, self._finding_tables)

    def snapshot(self, snapshot: Snapshot, patterns: Callable[[], list[Pattern]]) -> None:
        run = self._wandb.run
        verdict = snapshot.verdict
        if run is None:
            return
        summary: dict[str, object] = {VERDICT: printable(verdict.headline), STATUS: verdict.status}
        best = verdict.best
        if best:
            summary |= {BEST_STEP: best.step, BEST_SCORE: best.score, BEST_CHECKPOINT: best.checkpoint}
        run.summary.update(summary)

        ratio = snapshot.ratio_histogram
        gap = snapshot.gap_histogram
        histograms = {}
        if ratio:
            histograms[RATIO_HISTOGRAM] = self._wandb.Histogram(np_histogram=(ratio["counts"], ratio["edges"]))
        if gap:  # W&B draws bins on a linear axis, so these edges are given as powers of ten.
            edges = [math.log10(edge) for edge in gap["edges"]]
            histograms[GAP_HISTOGRAM] = self._wandb.Histogram(np_histogram=(gap["counts"], edges))
        if histograms:
            run.log({**histograms, STEP: snapshot.step})

        if snapshot.state != "running" or time.monotonic() >= self._tables_due_at:
            self._tables_due_at = time.monotonic() + TABLE_INTERVAL_SECONDS
            self._send_changed(snapshot.step, _snapshot_media(snapshot, patterns()))
            self._send_changed(snapshot.step, self._finding_tables)  # in case that has failed before

    def logged(self, step: int, logs: Mapping[str, Any], unsent: Mapping[str, float]) -> None:
        run = self._wandb.run
        steps_run = STEPS_RUN.removeprefix("train/")
        if run is None:
            return
        if unsent:
            run.log({f"train/{key}": value for key, value in unsent.items()} | {STEP: step})
        if steps_run in logs:
            # A rollback turns the optimizer step back, and curves over that would double back on themselves.
            for key in logs.keys() - self._plotted_by_steps_run - {steps_run}:
                self._plotted_by_steps_run.add(key)
                run.define_metric(f"train/{key}", step_metric=STEPS_RUN)

    def _send_changed(self, step: int, items: Mapping[str, Table | str]) -> None:
        changed = {key: item for key, item in items.items() if self._sent.get(key) != item}
        if changed:
            self._wandb.run.log({**{key: self._as_media(item) for key, item in changed.items()}, STEP: step})
            self._sent.update(changed)

    def _as_media(self, item: Table | str) -> Any:
        if isinstance(item, str):
            return self._wandb.Html(item, inject=False, data_is_not_path=True)
        return self._wandb.Table(columns=item.columns, data=item.rows, allow_mixed_types=True)


def _finding_tables(findings: Sequence[Finding]) -> dict[str, Table]:
    """The table of samples is there only if the findings still carry their text."""
    rows = [(f.step, f.severity, f.code, f.subject, f.message, f.summary, f.fix, start_of(f)) for f in findings]
    columns = ["step", "severity", "code", "subject", "message", "evidence", "fix", "since_step"]
    tables = {FINDINGS: _table(columns, rows)}
    samples = [_sample(finding, sample) for finding in findings for sample in finding.samples]
    if samples:
        tables[SAMPLES] = _table(["step", "code", "prompt", "completion", "scores"], samples)
    return tables


def _snapshot_media(snapshot: Snapshot, patterns: Sequence[Pattern]) -> dict[str, Table | str]:
    """Tables, and the heat map as HTML. What the run does not have is left out."""
    groups = sum(snapshot.routes.values())
    routes = [(route, count, count / groups) for route, count in snapshot.routes.items() if groups]
    has_text = any(each.context or each.token for each in snapshot.worst_tokens)
    worst = [field.name for field in fields(WorstToken) if has_text or field.name not in ("context", "token")]
    tables = {
        LINKS: _table(["link", "status", "detail"], [astuple(link) for link in snapshot.verdict.links]),
        ROUTES: _table(["route", "groups", "share"], routes),
        LEDGER: _table([field.name for field in fields(TaskEntry)], [astuple(task) for task in snapshot.tasks]),
        WORST_TOKENS: _table(worst, list(map(attrgetter(*worst), snapshot.worst_tokens))),
        LEARNED: _table(list(COLUMNS), list(map(attrgetter(*COLUMNS), patterns))),
    }
    media: dict[str, Table | str] = {key: table for key, table in tables.items() if table.rows}
    if snapshot.token_rows:
        media[HEAT_MAP] = render("heatmap.html.jinja", rows=heat_rows(snapshot.token_rows))
    return media


def _sample(finding: Finding, sample: dict[str, object]) -> tuple[object, ...]:
    scores = ", ".join(f"{key}={value}" for key, value in sample.items() if key not in ("prompt", "completion"))
    texts = [shorten(sample.get(key, ""), 20_000) for key in ("prompt", "completion")]
    return (finding.step, finding.code, *texts, scores)


def _table(columns: list[str], rows: Sequence[Sequence[object]]) -> Table:
    return Table(columns, [[_cell(value) for value in row] for row in rows[-_MAX_ROWS:]])


def _cell(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return printable(value) if isinstance(value, str) else value
