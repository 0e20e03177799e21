"""What the guard shows in W&B, as plain values that can be compared with what was sent before."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

from ..learned.table import COLUMNS, Pattern
from ..monitor.findings import Finding, start_of
from ..monitor.snapshot import Snapshot, TaskEntry, Verdict
from ..monitor.text import printable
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
