"""Adds the guard's findings, verdict and per-token evidence to the user's W&B run."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from importlib import import_module
from typing import Any

from ..learned.table import COLUMNS, Pattern
from ..monitor.findings import SEVERITIES, Finding, start_of
from ..monitor.snapshot import Snapshot, TaskEntry, Verdict
from ..monitor.text import for_chat, printable
from .rendering import heat_rows, render, shorten

STEP = "train/global_step"
STEPS_RUN = "train/guard/rollback/steps_run"
VERDICT = "guard/verdict"
STATUS = "guard/status"
BEST_STEP, BEST_SCORE, BEST_CHECKPOINT = "guard/best_step", "guard/best_score", "guard/best_checkpoint"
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

# W&B cuts a longer table, and would keep its oldest rows.
MAX_ROWS = 10_000


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[object]]


def summary(verdict: Verdict) -> dict[str, object]:
    """What the table of a project's runs can show and sort by."""
    best = verdict.best
    chosen = {BEST_STEP: best.step, BEST_SCORE: best.score, BEST_CHECKPOINT: best.checkpoint} if best else {}
    return {VERDICT: printable(verdict.headline), STATUS: verdict.status, **chosen}


def finding_tables(findings: Sequence[Finding]) -> dict[str, Table]:
    """The table of samples is there only if the findings still carry their text."""
    rows = [(f.step, f.severity, f.code, f.subject, f.message, f.summary, f.fix, start_of(f)) for f in findings]
    columns = ["step", "severity", "code", "subject", "message", "evidence", "fix", "since_step"]
    tables = {FINDINGS: _table(columns, rows)}
    samples = [_sample(finding, sample) for finding in findings for sample in finding.samples]
    if samples:
        tables[SAMPLES] = _table(["step", "code", "prompt", "completion", "scores"], samples)
    return tables


def learned_table(patterns: Sequence[Pattern]) -> dict[str, Table]:
    rows = [[getattr(pattern, column) for column in COLUMNS] for pattern in patterns]
    return {LEARNED: _table(list(COLUMNS), rows)} if rows else {}


def snapshot_media(snapshot: Snapshot, with_text: bool) -> dict[str, Table | str]:
    """Tables, and the heat map as HTML. What the run does not have is left out."""
    groups = sum(snapshot.routes.values())
    routes = [(route, count, count / groups) for route, count in snapshot.routes.items() if groups]
    worst_columns = ["row", "position", "sampler_logp", "trainer_logp", *(["context", "token"] if with_text else [])]
    worst = [[getattr(token, column) for column in worst_columns] for token in snapshot.worst_tokens]
    tables = {
        LINKS: _table(["link", "status", "detail"], [astuple(link) for link in snapshot.verdict.links]),
        ROUTES: _table(["route", "groups", "share"], routes),
        LEDGER: _table([field.name for field in fields(TaskEntry)], [astuple(task) for task in snapshot.tasks]),
        WORST_TOKENS: _table(worst_columns, worst),
    }
    media: dict[str, Table | str] = {key: table for key, table in tables.items() if table.rows}
    if snapshot.token_rows:
        media[HEAT_MAP] = render("heatmap.html.jinja", rows=heat_rows(snapshot.token_rows, with_text))
    return media


def histograms(snapshot: Snapshot) -> dict[str, tuple[list[float], list[float]]]:
    """Counts and edges. W&B draws bins on a linear axis, so the gap's edges are given as powers of ten."""
    found = {}
    if ratio := snapshot.ratio_histogram:
        found[RATIO_HISTOGRAM] = (list(ratio["counts"]), list(ratio["edges"]))
    if gap := snapshot.gap_histogram:
        found[GAP_HISTOGRAM] = (list(gap["counts"]), [math.log10(edge) for edge in gap["edges"]])
    return found


def _sample(finding: Finding, sample: dict[str, object]) -> tuple[object, ...]:
    scores = ", ".join(f"{key}={value}" for key, value in sample.items() if key not in ("prompt", "completion"))
    texts = [shorten(sample.get(key, ""), 20_000) for key in ("prompt", "completion")]
    return (finding.step, finding.code, *texts, scores)


def _table(columns: list[str], rows: Sequence[Sequence[object]]) -> Table:
    return Table(columns, [[_cell(value) for value in row] for row in rows[-MAX_ROWS:]])


def _cell(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return printable(value) if isinstance(value, str) else value


# Each table is a new artifact version and a request that blocks training, so routine ones go out seldom.
TABLE_INTERVAL_SECONDS = 300
_STEPS_RUN = STEPS_RUN.removeprefix("train/")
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
        self._sent: dict[str, Table | str] = {}
        self._tables_due_at = -math.inf

    def begin(self, step: int, earlier: Sequence[Finding]) -> None:
        self._findings = list(earlier)
        for finding in earlier:
            self._is_news(finding)
        self._send_changed(step, finding_tables(self._findings))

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
        run.summary.update(summary(snapshot.verdict))
        drawn = {key: self._wandb.Histogram(np_histogram=bins) for key, bins in histograms(snapshot).items()}
        if drawn:
            run.log({**drawn, STEP: step})
        if snapshot.state != "running" or time.monotonic() >= self._tables_due_at:
            self._tables_due_at = time.monotonic() + TABLE_INTERVAL_SECONDS
            self._send_changed(step, snapshot_media(snapshot, self._shares_text))
            self._send_changed(step, learned_table(patterns()))
        self._send_changed(step, finding_tables(self._findings))

    def logged(self, step: int, logs: Mapping[str, Any], unsent: Mapping[str, float]) -> None:
        run = self._wandb.run
        if run is None:
            return
        if unsent:
            run.log({f"train/{key}": value for key, value in unsent.items()} | {STEP: step})
        if _STEPS_RUN in logs:
            # A rollback turns the optimizer step back, and curves over that would double back on themselves.
            for key in logs.keys() - self._plotted_by_steps_run - {_STEPS_RUN}:
                self._plotted_by_steps_run.add(key)
                run.define_metric(f"train/{key}", step_metric=STEPS_RUN)

    def end(self, step: int) -> None:
        self._send_changed(step, finding_tables(self._findings))

    def _send_changed(self, step: int, items: Mapping[str, Table | str]) -> None:
        changed = {key: item for key, item in items.items() if self._sent.get(key) != item}
        if changed and self._wandb.run is not None:
            self._wandb.run.log({**{key: self._as_media(item) for key, item in changed.items()}, STEP: step})
            self._sent.update(changed)

    def _is_news(self, finding: Finding) -> bool:
        """A code alerts once, and once more if it grows from a warning to an error."""
        rank = SEVERITIES.index(finding.severity)
        if rank <= self._alerted.get(finding.code, 0):
            return False
        self._alerted[finding.code] = rank
        return True

    def _as_media(self, item: Table | str) -> Any:
        if isinstance(item, str):
            return self._wandb.Html(item, inject=False, data_is_not_path=True)
        return self._wandb.Table(columns=item.columns, data=item.rows, allow_mixed_types=True)
