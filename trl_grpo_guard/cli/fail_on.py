"""`--fail_on`: which verdicts make the command exit with 1."""

import re
import sys
from collections.abc import Iterable, Sequence

from ..monitor.catalogue import CODES
from ..monitor.findings import SEVERITIES, Finding
from ..monitor.snapshot import Verdict
from ..monitor.text import printable
from ..settings import did_you_mean
from .console import EXIT_PROBLEM_FOUND, InputError, shown

UNPROVEN = "unproven"
HELP = f"exit with 1 if one of these is open: finding codes, a severity (or worse), or {UNPROVEN}"
KNOWN = [*SEVERITIES, UNPROVEN, *CODES]
_LIKELY_TYPO = 0.85  # similarity, as difflib measures it


def parse_fail_on(words: Iterable[str]) -> list[str]:
    """Names may also be parted by commas. A code of a check of the user's own is taken on trust."""
    names = [name for word in words for name in re.findall(r"""[^\s,\[\]'"]+""", word)]
    for name in names:
        family, dot, _ = name.partition(".")
        may_be_own = dot and not any(code.startswith(f"{family}.") for code in CODES)
        if name not in KNOWN and (not may_be_own or did_you_mean(name, KNOWN, _LIKELY_TYPO)):
            raise InputError(
                f"--fail_on: {shown(name)} is no finding code, no severity and not {UNPROVEN}."
                f"{did_you_mean(name, KNOWN)}"
            )
    return names


def failures(findings: Sequence[Finding], verdict: Verdict, fail_on: Sequence[str]) -> list[str]:
    """The open codes that `fail_on` names, and `unproven` if it names that and the run has not ended healthy."""
    from ..monitor.verdict import issues_of

    failed = []
    for issue in issues_of(findings, verdict):
        finding = issue.finding
        names = [finding.code, *SEVERITIES[: SEVERITIES.index(finding.severity) + 1]]
        if not issue.is_over and finding.code not in failed and any(name in fail_on for name in names):
            failed.append(finding.code)
    if UNPROVEN in fail_on and not verdict.is_healthy:
        failed.append(UNPROVEN)
    return failed


def exit_code(failed: Sequence[str]) -> int:
    """Also says why."""
    if failed:
        print(printable(f"grpo-guard: failed on {', '.join(failed)}"), file=sys.stderr, flush=True)
    return EXIT_PROBLEM_FOUND if failed else 0
