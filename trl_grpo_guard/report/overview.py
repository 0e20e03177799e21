"""The first screen of a run's page: its state, the answers to the four questions, and a few figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from ..monitor.findings import Finding, link_of
from ..monitor.snapshot import PROGRESS, Link, Snapshot, Status, TaskEntry, Verdict
from ..monitor.verdict import Issue
from .curves import QUESTIONS
from .ranking import Ranking
from .rendering import number, sentence
from .runs import Series, StoredRun, duration, has_ended

_TITLES = {"ok": "Healthy", "warning": "Needs attention", "error": "Failing", "not checked": "Not proven"}
_PATTERNS_NAMED = 2

# Title, keys in order of preference, and whether it is a share. Two runs may have it under different keys.
_FIGURES = (
    ("Reward", ("guard/reward/dataset", "guard/reward/fresh", "reward"), False),
    ("Evaluation reward", ("eval_reward",), False),
    ("Shadow score", ("guard/shadow/score",), False),
    ("Success on fresh tasks", ("guard/success/fresh",), True),
    ("Groups with signal", ("guard/groups/train",), True),
    ("KL from the reference", ("guard/kl/value", "kl"), False),
    ("Entropy", ("entropy",), False),
)


@dataclass(frozen=True)
class Answer:
    question: str
    status: Status
    short: str
    sentences: list[str]


@dataclass(frozen=True)
class Figure:
    title: str
    first: str
    last: str
    other: str | None


def title_of(run: StoredRun, snapshot: Snapshot) -> tuple[Status, str]:
    """Only a run that has ended can be healthy."""
    status = snapshot.verdict.status
    if _was_interrupted(run, snapshot):
        return "not checked" if status == "ok" else status, "Interrupted"
    if snapshot.state == "crashed":
        return "error", "Crashed"
    if status == "ok" and not has_ended(snapshot):
        return "not checked", "Unfinished"
    return status, _TITLES[status]


def progress_of(run: StoredRun, snapshot: Snapshot, now: float) -> str:
    if snapshot.state == "finished":
        return f"Finished at step {run.last_step:,}"
    where = f"step {run.last_step:,}" + (f" of {snapshot.max_steps:,}" if snapshot.max_steps else "")
    if snapshot.state == "stopped":
        return f"Stopped by the guard at {where}"
    if snapshot.state == "crashed":
        return f"{'Interrupted' if _was_interrupted(run, snapshot) else 'Crashed'} at {where}"
    return f"Running or crashed at {where}, last heard from {duration(now - snapshot.written_at)} before this page"


def answers_of(run: StoredRun, snapshot: Snapshot, issues: Sequence[Issue], pair: Ranking | None) -> list[Answer]:
    """They leave out what the headline has just said. `pair` ranks this run and the one laid over it."""
    verdict, problems = snapshot.verdict, [issue.finding for issue in issues if issue.is_open_problem]
    links, headline = {link.name: link for link in verdict.links}, verdict.headline.lower()
    parts = (
        _is_it_learning(links.get(PROGRESS), problems),
        _what_is_it_learning(run, snapshot, links.get("hacking"), problems),
        _if_not_why(verdict, problems),
        _what_to_ship(verdict, pair),
    )
    return [
        Answer(question, status, short, [each for each in said if each.rstrip(".").lower() not in headline] or said[:1])
        for question, (status, short, said) in zip(QUESTIONS, parts, strict=True)
    ]


def hardest_first(tasks: Sequence[TaskEntry]) -> list[TaskEntry]:
    """Blocked ones, then others that were never solved, then those that took the longest."""
    return sorted(
        tasks,
        key=lambda task: (
            task.status != "blocked",
            task.solved_step is not None or not task.groups_unsolved,
            -task.groups_unsolved,
            -(task.solved_step or 0),
        ),
    )


def figures_of(run: StoredRun, other: StoredRun | None) -> list[Figure]:
    """Each is the mean over the first, and over the last, tenth of its logged values."""
    figures = []
    for title, keys, is_share in _FIGURES:
        ours, theirs = (
            next((_ends(each.metrics[key], is_share) for key in keys if each and key in each.metrics), None)
            for each in (run, other)
        )
        if ours:
            figures.append(Figure(title, *ours, theirs[1] if theirs else None))
    return figures


_Said = tuple[Status, str, list[str]]


def _is_it_learning(link: Link | None, problems: Sequence[Finding]) -> _Said:
    status, sentences = _state_of(link, problems)
    sentences += [sentence(each.summary) for each in problems if link_of(each.code) == PROGRESS and each.summary][:1]
    if "progress.slow" in {finding.code for finding in problems}:
        return status, "Too slowly", sentences
    return status, {"ok": "Yes", "not checked": "Not proven"}.get(status, "No"), sentences


def _what_is_it_learning(run: StoredRun, snapshot: Snapshot, link: Link | None, problems: Sequence[Finding]) -> _Said:
    status, sentences = _state_of(link, problems)
    short = {"ok": "No sign of gaming", "not checked": "Not checked for gaming"}.get(
        status, "Perhaps not what you meant"
    )
    patterns = [f"{row.pattern}: {row.before:.0%} → {row.after:.0%} of rollouts." for row in run.learned or []]
    if not patterns:
        patterns = ["No text was stored." if run.learned is None else "No pattern in the text has surely changed."]
    said = [*_about_tasks(snapshot), *patterns[:_PATTERNS_NAMED]]
    return status, short, [*sentences, *said] if status in ("warning", "error") else [*said, *sentences]


def _about_tasks(snapshot: Snapshot) -> list[str]:
    if not (tasks := hardest_first(snapshot.tasks)):
        return []
    counts, first = snapshot.task_counts, tasks[0]
    said = f"{counts.get('mastered', 0):,} of {sum(counts.values()):,} tasks are mastered."
    if blocked := counts.get("blocked"):
        why = f": {first.blocked_because}" if first.blocked_because else ""
        return [f"{said} {blocked:,} blocked{', such as' if blocked > 1 else ','} {first.task!r}{why}."]
    if not first.groups_unsolved:
        return [f"{said} None blocked."]
    when = "not solved yet" if first.solved_step is None else f"first solved at step {first.solved_step:,}"
    return [f"{said} None blocked. The hardest is {first.task!r}, {when}."]


def _if_not_why(verdict: Verdict, problems: Sequence[Finding]) -> _Said:
    if not problems:
        unchecked = ", ".join(link.name for link in verdict.links if link.status == "not checked")
        status: Status = "ok" if verdict.status == "ok" else "not checked"
        return status, "No open problem", [f"Not checked: {unchecked}."] * bool(unchecked)
    lead = problems[0]
    fix = [f"Fix: {lead.fix}"] if lead.fix else []
    return "error" if lead.severity == "error" else "warning", str(lead.code), [str(lead.message), *fix]


def _what_to_ship(verdict: Verdict, pair: Ranking | None) -> _Said:
    best = verdict.best
    own = [str(best) if best else "No step has a score, or none from before the trouble began."]
    if pair is None:
        short = "Nothing yet" if best is None else best.checkpoint or f"Step {best.step:,}"
        return "ok" if best and best.checkpoint and verdict.status == "ok" else "not checked", short, own
    if len(pair.leagues) > 1:
        return "not checked", "No comparison", [*pair.notes, *own]
    (league,) = pair.leagues
    if (winner := league.winner) is None:
        return "not checked", "Neither is surely better", [league.conclusion, *own]
    return winner.verdict.status, winner.name, [league.conclusion, *map(str, filter(None, [winner.verdict.best]))]


def _state_of(link: Link | None, problems: Sequence[Finding]) -> tuple[Status, list[str]]:
    """The detail of a failing link only lists its codes."""
    if link is None:
        return "not checked", []
    messages = [str(finding.message) for finding in problems if link_of(finding.code) == link.name]
    return link.status, messages[:1] or [sentence(f"{link.detail}.")]


def _was_interrupted(run: StoredRun, snapshot: Snapshot) -> bool:
    """Ctrl-C is stored as a crash that is no problem."""
    crashes = [finding for finding in run.findings if finding.code == "guard.crashed"]
    return bool(snapshot.state == "crashed" and crashes and not crashes[-1].is_problem)


def _ends(series: Series, is_share: bool) -> tuple[str, str]:
    values = list(series.values())
    tenth = max(len(values) // 10, 1)
    first, last = (f"{v:.0%}" if is_share else number(v) for v in (mean(values[:tenth]), mean(values[-tenth:])))
    return first, last
