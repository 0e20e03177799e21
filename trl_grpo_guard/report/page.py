"""One self-contained page about a run. Building it needs neither torch nor TRL, and opening it no network."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from ..learned.table import Example
from ..monitor import storage
from ..monitor.catalogue import link_of
from ..monitor.findings import Finding, past_rollbacks
from ..monitor.records import numbers_in
from ..monitor.snapshot import PROGRESS, Snapshot, Status, TaskEntry, Verdict
from ..monitor.verdict import Issue, issues_of
from ..stats.trend import find_trend
from .charts import (
    ESTIMATED_GAIN,
    GAIN_SO_FAR,
    MEASURED_GAIN,
    QUESTIONS,
    SECTIONS,
    TASK_STATUSES,
    Chart,
    Curve,
    Points,
    Section,
    build_chart,
    points_by_key,
)
from .ranking import Answer, Ranking, rank, short_names
from .rendering import duration, heat_rows, render_page, save_page, sentence
from .rollout_view import RolloutView, onset_of

if TYPE_CHECKING:
    from ..runs.run import Run

# These bound the page whatever the run logged. It says so when it leaves something out.
_LIMITS = {"findings": 60, "samples": 4, "tasks": 200, "worst_tokens": 30, "other_metrics": 100, "settings": 100}
_MAX_ROLLBACKS = 8
_PAGE_BYTES = 9_800_000  # What is left of 10 MB is for the markup around the rollouts.
_LEAST_ROLLOUT_BYTES = 1_000_000
_MOST_ROLLOUT_BYTES = 3_000_000
_MAX_MARKS = 30
_PATTERNS_NAMED = 2
_EXAMPLE_CHARACTERS = 900
_WORST_FIRST: tuple[Status, ...] = ("error", "warning", "ok")
_TITLES = {"ok": "Healthy", "warning": "Needs attention", "error": "Failing", "not checked": "Not proven"}


@dataclass(frozen=True)
class DrawnSection:
    """A section's charts. `marks` are the steps at which its problems began, and their severities."""

    section: Section
    status: Status
    charts: list[Chart]
    marks: list[tuple[int, str]]


def write_report(run: "Run", other: "Run | None") -> Path:
    """Write the page, with the curves of `other` laid over it."""
    name, other_name = short_names([run.place, other.place]) if other else (run.log.name or run.log.folder.name, "")
    pair = rank({name: run, other_name: other}, {}) if other else None
    issues = issues_of(run.findings, run.verdict)
    status, title, progress = _state(run)
    damaged = list(run.damaged)  # What is read for the page alone adds to it.
    abandoned = _read_abandoned(run.log.folder, damaged) if run.log.owns_guard_files else []
    sections, rest = _charts(run, other.points if other else {}, other_name, abandoned[-_MAX_ROLLBACKS:])
    shows_tokens = any(_is_about_tokens(issue.finding) and not issue.cleared for issue in issues)
    render = partial(
        render_page,
        "report.html.jinja",
        run=run,
        other=other,
        name=name,
        other_name=other_name,
        pair=pair,
        last_step=run.last_step,
        status=status,
        title=title,
        progress=progress,
        damaged=[(name, damaged), (other_name, other.damaged if other else [])],
        questions=QUESTIONS,
        answers=_answers(run, issues, pair),
        issues=issues,
        sections=sections,
        rest=rest,
        abandoned=abandoned,
        rollbacks=list(map(asdict, past_rollbacks(run.findings)[-_MAX_ROLLBACKS:])),
        max_rollbacks=_MAX_ROLLBACKS,
        tasks=_hardest_first(run.snapshot.tasks),
        statuses=TASK_STATUSES,
        in_pieces=_in_pieces,
        heat_rows=heat_rows(run.snapshot.token_rows) if shows_tokens else [],
    )
    # The rollouts get the room that the rest leaves. Where that is too little, the rest is cut down.
    for divisor in (1, 2, 4, 8):
        limits = {part: max(limit // divisor, 1) for part, limit in _LIMITS.items()}
        page = render(limits=limits, rollouts=None)
        room = min(_PAGE_BYTES - len(page.encode()), _MOST_ROLLOUT_BYTES)
        if room >= _LEAST_ROLLOUT_BYTES:
            break
    rollouts = RolloutView(run, issues[: limits["findings"]], room, damaged)
    if rollouts.stored:
        page = render(limits=limits, rollouts=rollouts if rollouts.steps else None)
    return save_page(_page_path(run), page)


def _page_path(run: "Run") -> Path:
    """`report.html`, unless the folder may hold other runs too. Then the page is named after its log."""
    stem = re.sub(r"[^\w.-]+", "-", run.log.name).strip("-.")[:100] or "report"
    return run.log.folder / storage.GUARD_DIR / f"{stem}.html"


def _state(run: "Run") -> tuple[Status, str, str]:
    """The page's status and title, and how far the run got. Only a run that has ended can be healthy."""
    snapshot = run.snapshot
    status = run.verdict.status
    where = f"step {run.last_step:,}" + (f" of {snapshot.max_steps:,}" if snapshot.max_steps else "")
    if snapshot.state == "finished":
        return status, _TITLES[status], f"Finished at step {run.last_step:,}"
    if snapshot.state == "stopped":
        return status, _TITLES[status], f"Stopped by the guard at {where}"
    if snapshot.state == "crashed":
        crashes = [finding for finding in run.findings if finding.code == "guard.crashed"]
        if crashes and not crashes[-1].is_problem:  # That is how Ctrl-C is stored.
            return "not checked" if status == "ok" else status, "Interrupted", f"Interrupted at {where}"
        return "error", "Crashed", f"Crashed at {where}"
    silence = duration(time.time() - snapshot.written_at)
    progress = f"Running or crashed at {where}, last heard from {silence} before this page"
    return ("not checked", "Unfinished", progress) if status == "ok" else (status, _TITLES[status], progress)


def _answers(run: "Run", issues: Sequence[Issue], pair: Ranking | None) -> list[Answer]:
    """They leave out what the headline has just said. `pair` ranks this run and the one laid over it."""
    verdict = run.verdict
    problems = [issue.finding for issue in issues if issue.is_open_problem]
    answers = []
    for answer in (
        _is_it_learning(verdict, problems),
        _what_is_it_learning(run, problems),
        _if_not_why(verdict, problems),
        _what_to_ship(verdict, pair),
    ):
        new = [each for each in answer.sentences if each.rstrip(".").lower() not in verdict.headline.lower()]
        answers.append(answer._replace(sentences=new or answer.sentences[:1]))
    return answers


def _is_it_learning(verdict: Verdict, problems: Sequence[Finding]) -> Answer:
    status, sentences = _state_of_link(PROGRESS, verdict, problems)
    sentences += [sentence(each.summary) for each in problems if link_of(each.code) == PROGRESS and each.summary][:1]
    if any(finding.code == "progress.slow" for finding in problems):
        return Answer(status, "Too slowly", sentences)
    return Answer(status, {"ok": "Yes", "not checked": "Not proven"}.get(status, "No"), sentences)


def _what_is_it_learning(run: "Run", problems: Sequence[Finding]) -> Answer:
    status, sentences = _state_of_link("hacking", run.verdict, problems)
    patterns = [f"{row.pattern}: {row.before:.0%} → {row.after:.0%} of rollouts." for row in run.patterns or []]
    if not patterns:
        patterns = ["No text was stored." if run.patterns is None else "No pattern in the text has surely changed."]
    seen = [*_about_tasks(run.snapshot), *patterns[:_PATTERNS_NAMED]]
    if status in ("warning", "error"):
        return Answer(status, "Perhaps not what you meant", sentences + seen)
    return Answer(status, "No sign of gaming" if status == "ok" else "Not checked for gaming", seen + sentences)


def _if_not_why(verdict: Verdict, problems: Sequence[Finding]) -> Answer:
    if not problems:
        unchecked = ", ".join(link.name for link in verdict.links if link.status == "not checked")
        sentences = [f"Not checked: {unchecked}."] if unchecked else []
        return Answer("ok" if verdict.status == "ok" else "not checked", "No open problem", sentences)
    lead = problems[0]
    fix = [f"Fix: {lead.fix}"] if lead.fix else []
    return Answer("error" if lead.severity == "error" else "warning", str(lead.code), [str(lead.message), *fix])


def _what_to_ship(verdict: Verdict, pair: Ranking | None) -> Answer:
    if pair:
        return pair.answer
    best = verdict.best
    if best is None:
        return Answer("not checked", "Nothing to ship", ["No step has a score, or none from before the trouble began."])
    if best.checkpoint is None:
        return Answer("not checked", "No checkpoint to ship", [str(best)])
    return Answer("ok" if verdict.status == "ok" else "not checked", best.checkpoint, [str(best)])


def _state_of_link(name: str, verdict: Verdict, problems: Sequence[Finding]) -> tuple[Status, list[str]]:
    """The detail of a failing link only lists its codes, so its first finding speaks for it."""
    link = next((link for link in verdict.links if link.name == name), None)
    if link is None:
        return "not checked", []
    messages = [str(finding.message) for finding in problems if link_of(finding.code) == name]
    return link.status, messages[:1] or [sentence(f"{link.detail}.")]


def _about_tasks(snapshot: Snapshot) -> list[str]:
    if not snapshot.tasks:
        return []
    counts = snapshot.task_counts
    hardest = _hardest_first(snapshot.tasks)[0]
    staged = f", and {counts['staged']:,} in stages" if counts.get("staged") else ""
    mastered = f"{counts.get('mastered', 0):,} of {sum(counts.values()):,} tasks are mastered{staged}."
    blocked = counts.get("blocked")
    if blocked:
        why = f": {hardest.blocked_because}" if hardest.blocked_because else ""
        return [f"{mastered} {blocked:,} blocked{', such as' if blocked > 1 else ','} {hardest.task!r}{why}."]
    return [f"{mastered} None blocked."]


def _hardest_first(tasks: Sequence[TaskEntry]) -> list[TaskEntry]:
    """Blocked ones, then others that were never solved, then those that took the longest."""

    def ease(task: TaskEntry) -> tuple[int, ...]:
        has_failed = task.solved_step is None and task.groups_unsolved > 0
        return task.status != "blocked", not has_failed, -task.groups_unsolved, -(task.solved_step or 0)

    return sorted(tasks, key=ease)


def _charts(
    run: "Run", other: dict[str, Points], other_name: str, abandoned: list[dict[str, Points]]
) -> tuple[dict[str, DrawnSection], list[Chart]]:
    """Each section that has a chart, by its name, and a chart for each key that none of them covers."""
    points = dict(run.points)
    other = dict(other)
    trend = find_trend(run.scores["training"])
    routed_reward = points.get("guard/reward/dataset")
    if routed_reward and math.isfinite(trend.before):
        points[MEASURED_GAIN] = {step: reward - trend.before for step, reward in routed_reward.items()}
    # The gradients' estimate of the gain is no match for a measured one, and cannot see through stages.
    if trend.is_rising or trend.is_falling or run.snapshot.task_counts or routed_reward:
        points.pop(ESTIMATED_GAIN, None)
        other.pop(ESTIMATED_GAIN, None)
    build = partial(build_chart, metrics=points, other=other, other_name=other_name, abandoned=abandoned)

    sections = {}
    covered = {"epoch", "guard/reward/fresh"}
    for section in SECTIONS:
        curves = list(section.curves)
        if PROGRESS in section.links:
            curves.insert(1, GAIN_SO_FAR)
        charts = [chart for chart in map(build, curves) if chart.lines]
        if charts:
            sections[section.name] = _drawn_section(section, charts, run)
            covered |= {line.key for chart in charts for line in chart.lines}
    return sections, [build(Curve(key, {key: key}, "")) for key in sorted(points.keys() - covered)]


def _drawn_section(section: Section, charts: list[Chart], run: "Run") -> DrawnSection:
    problems = [each for each in run.findings if each.is_problem and link_of(each.code) in section.links]
    marks = {(onset_of(each, run.patterns or []), str(each.severity)) for each in problems}
    if any("reward" in chart.curve.lines for chart in charts):  # A reward function that is alone only repeats it.
        charts = [c for c in charts if "rewards/*/mean" not in c.curve.lines or len({each.key for each in c.lines}) > 1]
    statuses = [link.status for link in run.verdict.links if link.name in section.links]
    status: Status = next((status for status in _WORST_FIRST if status in statuses), "not checked")
    return DrawnSection(section, status, charts, sorted(marks)[:_MAX_MARKS])


def _read_abandoned(folder: Path, damaged: list[str]) -> list[dict[str, Points]]:
    """For each rollback in order, the metrics of the steps that it gave up."""
    stretches = []
    for path in storage.numbered(folder / storage.GUARD_DIR / storage.ABANDONED_DIR, ".jsonl"):
        with storage.noting_damage(path, folder, damaged):
            stretches.append(points_by_key(map(numbers_in, storage.read_metrics(path))))
            if path.stat().st_size and not stretches[-1]:
                raise ValueError("It has no readable row.")
    return stretches


def _is_about_tokens(finding: Finding) -> bool:
    """Where sampler and trainer agree and the masks are right, single tokens show nothing."""
    is_rounding = finding.code in ("ratio.precision", "ratio.reused_batch")
    return finding.code.startswith(("ratio.", "mask.", "correction.")) and not is_rounding


def _in_pieces(example: Example) -> list[str]:
    """An excerpt of the rollout, in which every second piece is a match."""
    shown = example.excerpt(_EXAMPLE_CHARACTERS)
    edges = [0, *(edge for span in shown.spans for edge in span), len(shown.text)]
    return [shown.text[start:end] for start, end in pairwise(edges)]
