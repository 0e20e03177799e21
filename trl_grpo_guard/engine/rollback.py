"""When going back to a checkpoint can cure a run."""

from collections.abc import Collection

from ..core.findings import Finding

COLLAPSE = "progress.collapse"
# An earlier policy would meet the same broken reward, or learn the same hack again.
INCURABLE = ("reward.outage", "reward.gameable", "hacking.shadow_gap", "hacking.behavior_drift")
_NOT_THE_POLICY = (*INCURABLE, "tool.failing", "reward.unscored", "group.wrong_rows")


def seen_in_the_run(finding: Finding) -> bool:
    """A hole that only the audit found says nothing of why this policy has collapsed, or of whether it uses it."""
    return finding.is_problem and "reward_code" not in finding.evidence


def is_incurable(finding: Finding) -> bool:
    """A held-out score that falls by itself is hacking or overfitting."""
    falls_by_itself = finding.code == COLLAPSE and finding.subject != ""
    return seen_in_the_run(finding) and (finding.code in INCURABLE or falls_by_itself)


def obstacle(open_problems: Collection[str], made: int, allowed: int) -> str:
    """Why a policy that has collapsed should not be rolled back, if there is a reason."""
    if other := next((code for code in _NOT_THE_POLICY if code in open_problems), None):
        return f"going back would not cure {other}"
    return f"all {allowed} of max_rollbacks are used" if made >= allowed else ""
