"""The top of the report: is the run healthy, what to fix first, and a few figures."""

from dataclasses import dataclass
from statistics import mean

from ..core.findings import CODES_BY_LINK, SEVERITIES, Finding, link_of
from ..core.snapshot import Status
from .rendering import number
from .runs import Rollback, Series, StoredRun, duration, has_cleared, has_ended, with_rollbacks

_TITLES = {"ok": "Healthy", "warning": "Needs attention", "error": "Failing", "not checked": "Not proven"}
_LINK_ORDER = {link: order for order, link in enumerate(CODES_BY_LINK)}

# Title, keys in order of preference, and whether it is a share.
_FIGURES = (
    ("Success on fresh tasks", ("guard/success/fresh",), True),
    ("Reward", ("eval_reward", "guard/reward/dataset", "guard/reward/fresh", "reward"), False),
    ("Groups with signal", ("guard/groups/train",), True),
    ("Cut off", ("completions/clipped_ratio",), True),
    ("Sampler gap", ("guard/ratio/sampler_gap", "sampling/sampling_logp_difference/mean"), False),
    ("KL from the reference", ("guard/kl/value", "kl"), False),
    ("Entropy", ("entropy",), False),
)
_REWARD_TITLES = {"eval_reward": "Evaluation reward", "guard/reward/fresh": "Reward on fresh tasks"}


@dataclass(frozen=True)
class Issue:
    """The latest finding of one code and subject, with every step at which it was raised."""

    finding: Finding
    steps: list[int]
    cleared: bool
    abandoned_by: Rollback | None

    @property
    def is_open_problem(self) -> bool:
        return self.finding.is_problem and not self.cleared


@dataclass(frozen=True)
class Figure:
    title: str
    first: str
    last: str
    other: str | None


def issues_of(run: StoredRun) -> list[Issue]:
    """Open problems in the order of diagnosis, then cleared ones, then notes."""
    verdict = run.snapshot.verdict if run.snapshot else None
    issues: dict[tuple[str, str], Issue] = {}
    for finding, rollback in with_rollbacks(run.findings):
        earlier = issues.get(key := (finding.code, finding.subject))
        steps = earlier.steps if earlier else []
        steps += [] if finding.step in steps else [finding.step]  # A rollback runs steps twice.
        # A problem from before the abandoned steps outlives its repeats among them.
        if not (rollback and earlier and earlier.is_open_problem):
            cleared = finding.is_problem if rollback else has_cleared(finding, verdict)
            issues[key] = Issue(finding, steps, cleared, rollback)
    return sorted(issues.values(), key=lambda issue: _urgency(issue, verdict.lead if verdict else ""))


def title_of(run: StoredRun) -> tuple[Status, str]:
    """Only a run that has ended can be healthy."""
    status = run.snapshot.verdict.status if run.snapshot else "not checked"
    if _was_interrupted(run):
        return "not checked" if status == "ok" else status, "Interrupted"
    if run.snapshot and run.snapshot.state == "crashed":
        return "error", "Crashed"
    if status == "ok" and run.snapshot and not has_ended(run.snapshot):
        return "not checked", "Unfinished"
    return status, _TITLES[status]


def _was_interrupted(run: StoredRun) -> bool:
    """Ctrl-C is stored as a crash that is no problem."""
    crashes = [finding for finding in run.findings if finding.code == "guard.crashed"]
    return bool(run.snapshot and run.snapshot.state == "crashed" and crashes and not crashes[-1].is_problem)


def progress_of(run: StoredRun, now: float) -> str:
    snapshot = run.snapshot
    if snapshot is None:
        return f"Logged up to step {run.last_step:,}"
    if snapshot.state == "finished":
        return f"Finished at step {run.last_step:,}"
    where = f"step {run.last_step:,}" + (f" of {snapshot.max_steps:,}" if snapshot.max_steps else "")
    if snapshot.state == "stopped":
        return f"Stopped by the guard at {where}"
    if snapshot.state == "crashed":
        return f"{'Interrupted' if _was_interrupted(run) else 'Crashed'} at {where}"
    return f"Running or crashed at {where}, last heard from {duration(now - snapshot.written_at)} before this page"


def figures_of(run: StoredRun, other: StoredRun | None) -> list[Figure]:
    """Each is the mean over the first, and over the last, tenth of its logged values."""
    figures = []
    for title, keys, is_share in _FIGURES:
        if key := next((key for key in keys if key in run.metrics), None):
            first, last = _ends(run.metrics[key], is_share)
            theirs = _ends(other.metrics[key], is_share)[1] if other and key in other.metrics else None
            figures.append(Figure(_REWARD_TITLES.get(key, title), first, last, theirs))
    return figures


def _urgency(issue: Issue, lead: str) -> tuple[int, ...]:
    finding = issue.finding
    order = _LINK_ORDER.get(link_of(finding.code), len(_LINK_ORDER))
    return (
        not finding.is_problem,
        issue.cleared,
        finding.code != lead,
        order,
        -SEVERITIES.index(finding.severity),
    )


def _ends(series: Series, is_share: bool) -> tuple[str, str]:
    values = list(series.values())
    tenth = max(len(values) // 10, 1)
    first, last = (f"{v:.0%}" if is_share else number(v) for v in (mean(values[:tenth]), mean(values[-tenth:])))
    return first, last
