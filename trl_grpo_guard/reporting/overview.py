"""The top of the report: is the run healthy, what to fix first, and a few figures."""

from dataclasses import dataclass
from statistics import mean

from ..core.findings import CODES_BY_LINK, SEVERITIES, Finding
from ..core.snapshot import Status, Verdict
from .rendering import number
from .runs import Run, Series, worst_status

_LINK_OF = {code: link for link, codes in CODES_BY_LINK.items() for code in codes}
_LINK_ORDER = {link: order for order, link in enumerate(CODES_BY_LINK)}

# Title, keys in order of preference, and whether it is a share.
_FIGURES = (
    ("Success on fresh tasks", ("guard/success/fresh",), True),
    ("Reward", ("eval_reward", "guard/reward/fresh", "reward"), False),
    ("Groups with signal", ("guard/groups/train",), True),
    ("Sampler gap", ("guard/ratio/sampler_gap",), False),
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

    @property
    def is_open_problem(self) -> bool:
        return self.finding.is_problem and not self.cleared


@dataclass(frozen=True)
class Figure:
    title: str
    first: str
    last: str
    other: str | None


def link_of(code: str) -> str | None:
    """`None` for the code of a user's own check."""
    return _LINK_OF.get(code)


def samples_of(finding: Finding) -> list[dict[str, object]]:
    """A user's check may put anything under `samples`."""
    samples = finding.evidence.get("samples") or []
    samples = samples if isinstance(samples, list) else [samples]
    return [sample if isinstance(sample, dict) else {"completion": sample} for sample in samples]


def issues_of(run: Run) -> list[Issue]:
    """Open problems in the order of diagnosis, then cleared ones, then notes."""
    repeats: dict[tuple[str, str], list[Finding]] = {}
    for finding in run.findings:
        repeats.setdefault((finding.code, finding.subject), []).append(finding)
    verdict = run.snapshot.verdict if run.snapshot else None
    issues = [Issue(found[-1], [f.step for f in found], _has_cleared(found[-1], verdict)) for found in repeats.values()]
    return sorted(issues, key=lambda issue: _urgency(issue, verdict.headline if verdict else ""))


def headline_of(run: Run, issues: list[Issue]) -> tuple[Status, str]:
    """A crash can leave findings that the stored verdict never saw. It must not then read as healthy."""
    problems = [issue.finding for issue in issues if issue.is_open_problem]
    verdict = run.snapshot.verdict if run.snapshot else None
    judged = worst_status(link.status for link in verdict.links) if verdict else "not checked"
    status = worst_status([judged, *(finding.severity for finding in problems)])
    if verdict and (judged in ("warning", "error") or not problems):
        return status, verdict.headline[:1].upper() + verdict.headline[1:]
    if problems:
        return status, f"Fix {problems[0].code} first. {problems[0].message}"
    return status, "No verdict was saved for this run."


def progress_of(run: Run, now: float) -> str:
    snapshot = run.snapshot
    if snapshot is None:
        return f"Logged up to step {run.last_step:,}"
    if snapshot.state == "finished":
        return f"Finished at step {run.last_step:,}"
    where = f"step {run.last_step:,} of {snapshot.max_steps:,}"
    if snapshot.state == "stopped":
        return f"Stopped by the guard at {where}"
    return f"Running or crashed at {where}, last heard from {_duration(now - snapshot.written_at)} before this page"


def figures_of(run: Run, other: Run | None) -> list[Figure]:
    """Each is the mean over the first, and over the last, tenth of its logged values."""
    figures = []
    for title, keys, is_share in _FIGURES:
        if key := next((key for key in keys if key in run.metrics), None):
            first, last = _ends(run.metrics[key], is_share)
            theirs = _ends(other.metrics[key], is_share)[1] if other and key in other.metrics else None
            figures.append(Figure(_REWARD_TITLES.get(key, title), first, last, theirs))
    return figures


def _has_cleared(finding: Finding, verdict: Verdict | None) -> bool:
    if verdict is None or not finding.is_problem or finding.step >= verdict.step:
        return False
    # A failing link's detail lists its open codes.
    return not any(finding.code in link.detail for link in verdict.links if link.status in ("warning", "error"))


def _urgency(issue: Issue, headline: str) -> tuple[int, ...]:
    finding = issue.finding
    order = _LINK_ORDER.get(link_of(finding.code) or "", len(_LINK_ORDER))
    return (
        not finding.is_problem,
        issue.cleared,
        finding.message not in headline,
        order,
        -SEVERITIES.index(finding.severity),
    )


def _ends(series: Series, is_share: bool) -> tuple[str, str]:
    values = list(series.values())
    tenth = max(len(values) // 10, 1)
    first, last = (f"{v:.0%}" if is_share else number(v) for v in (mean(values[:tenth]), mean(values[-tenth:])))
    return first, last


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
