"""One self-contained page about a run. Building it needs neither torch nor TRL, and opening it no network."""

import base64
import hashlib
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

from markupsafe import Markup

from ..monitor import storage
from ..monitor.findings import Finding, link_of, past_rollbacks, start_of
from ..monitor.snapshot import Status, Verdict
from ..monitor.verdict import issues_of
from .charts import Chart, build_chart, plain_chart
from .curves import SECTIONS, TASK_STATUSES, Section
from .heatmap import heat_rows
from .learned import draw_pattern
from .overview import answers_of, figures_of, hardest_first, progress_of, title_of
from .ranking import Entrant, Ranking, rank
from .rendering import POLICY, asset, render, save_page
from .rollout_view import view_rollouts, worst_prompts
from .runs import StoredRun, worst_status

# These bound the page whatever the run logged. It says so when it leaves something out.
LIMITS = {
    "findings": 60,
    "samples": 4,
    "tasks": 200,
    "worst_tokens": 30,
    "other_metrics": 100,
    "prompts": 20,
    "settings": 100,
    "rollbacks": 8,
}
# What is left of 10 MB is for the markup around the rollouts.
_PAGE_BYTES = 9_800_000
_LEAST_ROLLOUT_BYTES, _MOST_ROLLOUT_BYTES = 1_000_000, 3_000_000
_MAX_MARKS = 30


@dataclass(frozen=True)
class DrawnSection:
    """A section's charts. Those that never moved are only named."""

    section: Section
    status: Status
    charts: list[Chart]
    flat: list[Chart]
    marks: list[tuple[int, str]]


def write_report(ours: Entrant, theirs: Entrant | None, name: str, is_live: bool = False) -> Path:
    """Write the page into the run's `guard` folder, with the curves of `theirs` laid over it, and return its path.

    A page that `is_live` reloads itself.
    """
    run, other = ours.run, theirs.run if theirs else None
    ours.name, other_name = _names(run, other)
    pair = rank([ours, replace(theirs, name=other_name)], {}) if theirs else None
    fixed: dict[str, Any] = {
        "name": ours.name,
        "other_name": other_name,
        "is_live": is_live,
        "prompts": worst_prompts(run),
    }
    fixed |= scripts("report.js", "rollouts.js")
    # The rollouts get the room that the rest leaves. Where that is too little, the rest is cut down.
    for divisor in (1, 2, 4, 8):
        limits = {name: max(limit // divisor, 1) for name, limit in LIMITS.items()}
        context = _context(run, other, other_name, pair, limits) | fixed
        page = render("report.html.jinja", **context, rollouts=None)
        room = min(_PAGE_BYTES - len(page.encode()), _MOST_ROLLOUT_BYTES)
        if room >= _LEAST_ROLLOUT_BYTES:
            break
    if run.rollouts:
        rollouts = view_rollouts(run, context["issues"][: limits["findings"]], room)
        page = render("report.html.jinja", **context, rollouts=rollouts)
    return save_page(run.folder / storage.GUARD_DIR / name, page)


def _context(
    run: StoredRun, other: StoredRun | None, other_name: str, pair: Ranking | None, limits: dict[str, int]
) -> dict[str, Any]:
    snapshot = run.snapshot
    assert snapshot is not None
    other_metrics, abandoned = other.metrics if other else {}, run.abandoned[-limits["rollbacks"] :]
    issues, (status, title) = issues_of(run.findings, snapshot.verdict), title_of(run, snapshot)

    sections, covered = {}, {"epoch", "guard/reward/fresh"}
    for section in SECTIONS:
        built = [build_chart(curve, run.metrics, other_metrics, other_name) for curve in section.curves]
        if charts := [chart.with_abandoned(abandoned) for chart in built if chart]:
            sections[section.name] = _drawn(section, charts, run.findings, snapshot.verdict)
            covered |= {line.key for chart in charts for line in chart.lines}
    rest = sorted(run.metrics.keys() - covered)
    headline, rollbacks = snapshot.verdict.headline.removeprefix(f"{title}: "), past_rollbacks(run.findings)
    shows_tokens = any(_is_about_tokens(issue.finding) and not issue.cleared for issue in issues)

    return {
        "run": run,
        "other": other,
        "snapshot": snapshot,
        "status": status,
        "title": title,
        "headline": rollbacks[-1].added_to(headline) if rollbacks else headline,  # An earlier release left it out.
        "progress": progress_of(run, snapshot, time.time()),
        "answers": answers_of(run, snapshot, issues, pair),
        "figures": figures_of(run, other),
        "learned": list(map(draw_pattern, run.learned or [])),
        "tasks": hardest_first(snapshot.tasks),
        "statuses": TASK_STATUSES,
        "links": snapshot.verdict.links,
        "issues": issues,
        "sections": sections,
        "rollbacks": rollbacks[-limits["rollbacks"] :],
        "rest": [plain_chart(key, run.metrics, other_metrics, other_name).with_abandoned(abandoned) for key in rest],
        "differences": pair.settings if pair else {},
        "heat_rows": heat_rows(snapshot.token_rows, with_text=True) if shows_tokens else [],
        "limits": limits,
        "built_at": built_at(),
    }


def _is_about_tokens(finding: Finding) -> bool:
    """Where sampler and trainer agree and the masks are right, single tokens show nothing."""
    is_rounding = finding.code in ("ratio.precision", "ratio.reused_batch")
    return finding.code.startswith(("ratio.", "mask.", "correction.")) and not is_rounding


def _drawn(section: Section, charts: list[Chart], findings: list[Finding], verdict: Verdict) -> DrawnSection:
    marks = {(start_of(f), str(f.severity)) for f in findings if f.is_problem and link_of(f.code) in section.links}
    if any("reward" in chart.curve.lines for chart in charts):  # A reward function that is alone only repeats it.
        charts = [c for c in charts if "rewards/*/mean" not in c.curve.lines or len({each.key for each in c.lines}) > 1]
    return DrawnSection(
        section=section,
        status=worst_status(link.status for link in verdict.links if link.name in section.links),
        charts=[chart for chart in charts if not chart.is_flat],
        flat=[chart for chart in charts if chart.is_flat],
        marks=sorted(marks)[:_MAX_MARKS],
    )


def _names(run: StoredRun, other: StoredRun | None) -> tuple[str, str]:
    """The shortest endings of the two paths that tell them apart."""
    if other is None:
        return run.label or run.folder.name, ""
    if run.label != other.label:
        return run.label or run.folder.name, other.label or other.folder.name
    for depth in range(1, len(run.folder.parts)):
        ours, theirs = ("/".join(each.folder.parts[-depth:]) for each in (run, other))
        if ours != theirs:
            return ours, theirs
    return run.folder.name, "the other run"


def built_at() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")


def scripts(*names: str) -> dict[str, Any]:
    """The page's policy lets these scripts run, by their hashes, and nothing else run or load."""
    plotly = Markup((files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"))
    sources = [plotly, *map(asset, names)]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in sources)
    return {"scripts": sources, "policy": f"{POLICY}; script-src {hashes}"}
