"""The run's health in a few lines, led by the likeliest cause of whatever is wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..checks.base import NotChecked, Passed
from .catalogue import CODES_BY_LINK, link_of
from .findings import SEVERITIES, Finding, PastRollback, past_rollbacks, with_rollbacks
from .snapshot import PROGRESS, Link, Verdict, status_of
from .story import effects_of

_LINKS = (*CODES_BY_LINK, "custom")
# A fault in any other link may be why the run makes no progress.
_CAUSES_FIRST = (*(name for name in _LINKS if name != PROGRESS), PROGRESS)
_SHOWN_ONLY_WHEN_FAILING = ("guard", "custom")
_LEVEL = {"progress.plateau", "progress.stalled"}
_NOTHING_YET = "there has been nothing to check yet"


def lead_of(findings: Sequence[Finding]) -> Finding:
    """The one to fix first: it accounts for the most of the others, or else it is in the earliest link."""
    ordered = sorted(
        findings, key=lambda finding: (_CAUSES_FIRST.index(link_of(finding.code)), finding.severity != "error")
    )

    if crash := next((finding for finding in findings if finding.code == "guard.crashed"), None):
        return crash

    def weight(finding: Finding) -> tuple[int, int, bool]:
        # Of two that can each explain the other, the earlier is the cause.
        effects = len(_effects(finding, findings))
        return (effects, -finding.step, finding.code == "progress.collapse") if effects else (0, 0, False)

    return max(ordered, key=weight)


def _effects(cause: Finding, among: Sequence[Finding]) -> list[str]:
    """What was found long before it does not follow from it. A stall has no start, so it may."""
    earliest = cause.step - max(20, cause.step // 4)
    return effects_of(cause.code, [f.code for f in among if f.step >= earliest or f.code == "progress.stalled"])


def form_verdict(
    step: int,
    findings: Sequence[Finding],
    still_open: Sequence[Finding],
    passing: Mapping[str, Link],
    has_ended: bool,
    remarks: Sequence[str] = (),
) -> Verdict:
    """`passing` has the links as they stand where no finding is open."""
    problems = sorted((f for f in still_open if f.is_problem), key=lambda finding: finding.severity != "error")
    links = []
    for name in _LINKS:
        if mine := [finding for finding in problems if link_of(finding.code) == name]:
            codes = ", ".join(dict.fromkeys(finding.code for finding in mine))
            links.append(Link(name, "error" if mine[0].severity == "error" else "warning", codes))
        elif name not in _SHOWN_ONLY_WHEN_FAILING:
            links.append(passing.get(name) or Link(name, "not checked", _NOTHING_YET))

    notes, cleared = [], {finding.code for finding in findings if finding.is_problem} - {f.code for f in problems}
    interruption = next((f for f in still_open if f.code == "guard.crashed" and not f.is_problem), None)
    has_ended, status = has_ended and not interruption, status_of(links)
    lead = lead_of(problems) if problems else None
    if lead is None:
        headline = _without_a_problem(step, links, bool(cleared), has_ended)
        headline = f"interrupted after step {step}; {headline}" if interruption else headline
    else:
        headline = f"fix {lead.code} first. {lead.message}"
        if effects := _effects(lead, problems):
            notes.append(f"Likely effects of {lead.code}: {', '.join(effects)}.")
    if cleared:
        notes.append(f"Found earlier, and since cleared: {', '.join(sorted(cleared))}.")
    said_level, is_level = ({f.code for f in each} & _LEVEL for each in (findings, still_open))
    if (withdrawn := said_level - is_level - cleared) and status == "ok":
        notes.append(f"Withdrawn, as the reward has risen since: {', '.join(sorted(withdrawn))}.")
    if rollbacks := past_rollbacks(findings):
        notes.append(f"The run was rolled back {'once' if len(rollbacks) == 1 else f'{len(rollbacks)} times'}.")
        headline = rollbacks[-1].added_to(headline, leads=status == "not checked" and not interruption)
    is_healthy = has_ended and status == "ok"
    return Verdict(
        step,
        headline,
        links,
        status,
        [*notes, *remarks],
        lead.code if lead else "",
        is_healthy,
        [*remarks],
        still_open=[finding.key for finding in problems],
    )


def passing_link(name: str, notes: Sequence[Passed | NotChecked]) -> Link:
    """A link is ok on evidence that it works, and not because nothing was found."""
    details = [note.detail for note in notes if isinstance(note, Passed) and note.detail]
    reasons = list(dict.fromkeys(note.reason for note in notes if isinstance(note, NotChecked)))
    if doubt := next((note.reason for note in notes if isinstance(note, NotChecked) and note.blocks_ok), None):
        return Link(name, "not checked", doubt)
    if not details:
        return Link(name, "not checked", reasons[0] if reasons else _NOTHING_YET)
    return Link(name, "ok", "; ".join(details + [f"not checked in full: {reason}" for reason in reasons[:1]]))


def _without_a_problem(step: int, links: list[Link], had_one: bool, has_ended: bool) -> str:
    if not step:
        return "no step was run, so nothing was checked."
    progress, unchecked = links[0], sum(link.status == "not checked" for link in links)
    gaps = f" {unchecked} of {len(links)} links {'was' if unchecked == 1 else 'were'} not checked." if unchecked else ""
    if progress.status != "ok":
        return f"no problem {'now' if had_one else 'found'}, but no proof that it learns: {progress.detail}.{gaps}"
    return f"{'Healthy' if has_ended else 'learning so far'}: {progress.detail}.{gaps}"


@dataclass(frozen=True)
class Issue:
    """The latest finding of one code and subject, with every step at which it was raised."""

    finding: Finding
    steps: list[int]
    cleared: bool = False
    abandoned_by: PastRollback | None = None

    @property
    def is_over(self) -> bool:
        return self.cleared or self.abandoned_by is not None

    @property
    def is_open_problem(self) -> bool:
        return self.finding.is_problem and not self.cleared


def issues_of(findings: Sequence[Finding], verdict: Verdict) -> list[Issue]:
    """Open problems, the verdict's lead first, then cleared ones, then notes."""
    issues: dict[tuple[str, str], Issue] = {}
    for finding, rollback in with_rollbacks(findings):
        key = finding.code, finding.subject
        earlier = issues.get(key)
        steps = earlier.steps if earlier else []
        if finding.step not in steps:  # A rollback runs steps twice.
            steps.append(finding.step)
        # A problem from before the abandoned steps outlives its repeats among them.
        if not (rollback and earlier and earlier.is_open_problem):
            cleared = finding.is_problem if rollback else verdict.has_cleared(finding)
            issues[key] = Issue(finding, steps, cleared, rollback)

    def urgency(issue: Issue) -> tuple[int, ...]:
        finding = issue.finding
        link, severity = _LINKS.index(link_of(finding.code)), SEVERITIES.index(finding.severity)
        return not finding.is_problem, issue.cleared, finding.code != verdict.lead, link, -severity

    return sorted(issues.values(), key=urgency)
