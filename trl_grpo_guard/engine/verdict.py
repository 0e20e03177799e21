"""The run's health in a few lines, led by the earliest link that fails."""

from collections.abc import Mapping, Sequence

from ..core.checks import NotChecked, Passed
from ..core.findings import CODES_BY_LINK, Finding
from ..core.snapshot import Link, Verdict
from .log import FindingLog

_LINK_OF_CODE = {code: link for link, codes in CODES_BY_LINK.items() for code in codes}
_SHOWN_ONLY_WHEN_FAILING = ("guard", "custom")


def form_verdict(
    step: int, log: FindingLog, notes: Mapping[str, Sequence[Passed | NotChecked]], remarks: Sequence[str]
) -> Verdict:
    problems = sorted((f for f in log.open if f.is_problem), key=lambda finding: finding.severity != "error")
    links, first = [], None
    for name in (*CODES_BY_LINK, "custom"):
        mine = [finding for finding in problems if _LINK_OF_CODE.get(finding.code, "custom") == name]
        if mine:
            first = first or mine[0]
            links.append(_failing(name, mine))
        elif name not in _SHOWN_ONLY_WHEN_FAILING:
            links.append(_passing(name, notes.get(name, [])))

    cleared = {finding.code for finding in log.findings if finding.is_problem} - {f.code for f in problems}
    unchecked = [link.name for link in links if link.status == "not checked"]
    if first is not None:
        headline = f"fix {first.code} first. {first.message}"
    else:
        headline = f"no problem {'now' if cleared else 'found'}"
        headline += f" (not checked: {', '.join(unchecked)})." if unchecked else "."
    earlier = [f"Found earlier, and since cleared: {', '.join(sorted(cleared))}."] if cleared else []
    return Verdict(step, headline, links, [*earlier, *remarks])


def _failing(name: str, problems: list[Finding]) -> Link:
    codes = ", ".join(dict.fromkeys(finding.code for finding in problems))
    return Link(name, "error" if problems[0].severity == "error" else "warning", codes)


def _passing(name: str, notes: Sequence[Passed | NotChecked]) -> Link:
    details = [note.detail for note in notes if isinstance(note, Passed) and note.detail]
    reasons = [note.reason for note in notes if isinstance(note, NotChecked)]
    if not details:
        return Link(name, "not checked", "; ".join(reasons) or "there has been nothing to check yet")
    return Link(name, "ok", "; ".join(details + [f"not checked in full: {reason}" for reason in reasons]))
