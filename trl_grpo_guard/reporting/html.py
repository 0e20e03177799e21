"""One self-contained page about a run. Building it needs neither torch nor TRL, and opening it no network."""

import base64
import hashlib
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

from markupsafe import Markup

from ..core import storage
from ..core.findings import link_of
from ..core.snapshot import Status, progress_first
from .charts import Chart, build_chart, plain_chart
from .curves import SECTIONS, Section
from .differences import differing_settings
from .heatmap import heat_rows
from .learned import draw_pattern
from .overview import figures_of, issues_of, progress_of, title_of
from .rendering import asset, render
from .rollout_view import view_rollouts
from .runs import StoredRun, worst_status
from .worst_prompts import worst_prompts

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
    """A section's charts. Those that never left 0 are only named."""

    section: Section
    status: Status | None
    charts: list[Chart]
    all_zero: list[Chart]
    marks: list[tuple[int, str]]


def write_report(run: StoredRun, other: StoredRun | None, name: str, is_live: bool = False) -> Path:
    """Write the page into the run's `guard` folder, with the curves of `other` laid over it, and return its path.

    A page that `is_live` reloads itself.
    """
    return write_page(run.folder / storage.GUARD_DIR / name, _page(run, other, is_live))


def write_page(path: Path, page: str) -> Path:
    try:
        storage.write_atomically(path, page.encode())
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror or error}.") from error
    return path


def _page(run: StoredRun, other: StoredRun | None, is_live: bool) -> str:
    """The rollouts get the room that the rest leaves. Where that is too little, the rest is cut down."""
    fixed = {"prompts": worst_prompts(run), "is_live": is_live, **scripts("report.js", "rollouts.js")}
    for divisor in (1, 2, 4, 8):
        limits = {name: max(limit // divisor, 1) for name, limit in LIMITS.items()}
        context = _context(run, other, limits) | fixed
        page = render("report.html.jinja", **context, rollouts=None)
        room = min(_PAGE_BYTES - len(page.encode()), _MOST_ROLLOUT_BYTES)
        if room >= _LEAST_ROLLOUT_BYTES:
            break
    if not run.rollouts:
        return page
    rollouts = view_rollouts(run, context["issues"][: limits["findings"]], room)
    return render("report.html.jinja", **context, rollouts=rollouts)


def _context(run: StoredRun, other: StoredRun | None, limits: dict[str, int]) -> dict[str, Any]:
    name, other_name = _names(run, other)
    other_metrics = other.metrics if other else {}
    abandoned = run.abandoned[-limits["rollbacks"] :]
    issues = issues_of(run)
    status, title = title_of(run)
    headline = run.snapshot.verdict.headline.removeprefix(f"{title}: ") if run.snapshot else ""

    sections, covered = [], {"epoch"}
    for section in SECTIONS:
        built = [build_chart(curve, run.metrics, other_metrics, other_name) for curve in section.curves]
        if charts := [chart.with_abandoned(abandoned) for chart in built if chart]:
            sections.append(_drawn(section, charts, run))
            covered |= {line.key for chart in charts for line in chart.lines}
    rest = sorted(run.metrics.keys() - covered)

    return {
        "run": run,
        "name": name,
        "other": other,
        "other_name": other_name,
        "snapshot": run.snapshot,
        "status": status,
        "title": title,
        "headline": headline[:1].upper() + headline[1:],
        "links": progress_first(run.snapshot.verdict.links) if run.snapshot else [],
        "progress": progress_of(run, time.time()),
        "figures": figures_of(run, other),
        "learned": None if run.learned is None else list(map(draw_pattern, run.learned)),
        "issues": issues,
        "sections": sections,
        "rest": [plain_chart(key, run.metrics, other_metrics, other_name).with_abandoned(abandoned) for key in rest],
        "differences": _differences(run, other) if other else [],
        "heat_rows": heat_rows(run.snapshot.token_rows, with_text=True) if run.snapshot else [],
        "limits": limits,
        "built_at": built_at(),
    }


def _drawn(section: Section, charts: list[Chart], run: StoredRun) -> DrawnSection:
    links = [link for link in run.snapshot.verdict.links if link.name in section.links] if run.snapshot else []
    marks = {(f.step, str(f.severity)) for f in run.findings if f.is_problem and link_of(f.code) in section.links}
    return DrawnSection(
        section=section,
        status=worst_status(link.status for link in links) if links else None,
        charts=[chart for chart in charts if not chart.is_all_zero],
        all_zero=[chart for chart in charts if chart.is_all_zero],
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


def _differences(run: StoredRun, other: StoredRun) -> list[list[object]]:
    sides = {"ours": run.settings or {}, "theirs": other.settings or {}}
    return [[name, *(each.get(side, "not set") for side in sides)] for name, each in differing_settings(sides).items()]


def built_at() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")


def scripts(*names: str) -> dict[str, Any]:
    """The page's policy lets these scripts run, by their hashes, and nothing else run or load."""
    plotly = Markup((files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"))
    sources = [plotly, *map(asset, names)]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in sources)
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    return {"scripts": sources, "policy": policy}
