"""The findings of a run. One repeats only when it gets worse, or comes back after clearing."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..core.findings import SEVERITIES, Finding, stored_finding
from ..core.shapes import from_stored

_FREE_RETURNS = 3


@dataclass
class _Case:
    source: str
    latest: int  # index into the findings
    is_open: bool = True
    returns: int = 0


class FindingLog:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._cases: dict[tuple[str, str], _Case] = {}

    @property
    def open(self) -> list[Finding]:
        return [self.findings[case.latest] for case in self._cases.values() if case.is_open]

    def open_from(self, source: str) -> list[Finding]:
        return [self.findings[case.latest] for case in self._cases.values() if case.is_open and case.source == source]

    def open_apart_from(self, sources: Collection[str]) -> list[Finding]:
        cases = self._cases.values()
        return [self.findings[case.latest] for case in cases if case.is_open and case.source not in sources]

    def sources_of_problems(self) -> set[str]:
        return {case.source for case in self._cases.values() if case.is_open and self.findings[case.latest].is_problem}

    def sources_of_open(self) -> dict[tuple[str, str], str]:
        """By code and subject."""
        return {key: case.source for key, case in self._cases.items() if case.is_open}

    def add(self, finding: Finding, source: str) -> None:
        key = (finding.code, finding.subject)
        case = self._cases.get(key)
        if case is None:
            case = self._cases[key] = _Case(source, len(self.findings))
        else:
            earlier = self.findings[case.latest]
            has_turned = not case.is_open or (earlier.is_problem and not finding.is_problem)
            case.is_open = True
            # A fault that comes and goes, or wavers between a warning and a note, is reported at growing intervals.
            quiet = case.returns >= _FREE_RETURNS and finding.step < earlier.step + 2 ** (case.returns + 2)
            if not _is_worse(finding, earlier) and (quiet or not has_turned):
                return
            case.latest, case.returns = len(self.findings), case.returns + has_turned
        self.findings.append(finding)

    def add_past(self, finding: Finding) -> None:
        """One that is already over."""
        self.findings.append(finding)

    def replace(self, source: str, current: Sequence[Finding]) -> None:
        """Take `current` as all that `source` now finds, which clears the rest of what it found before."""
        for key, case in self._cases.items():
            if case.is_open and case.source == source and all((each.code, each.subject) != key for each in current):
                case.is_open = False
        for finding in current:
            self.add(finding, source)

    def state_dict(self) -> dict[str, Any]:
        """Checkpoints get uploaded, so they hold no quoted text. `restore_text` takes it back from the run's files."""
        return {
            "findings": [finding.without_text().to_dict() for finding in self.findings],
            "cases": [asdict(case) for case in self._cases.values()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.findings = [stored_finding(finding) for finding in state["findings"]]
        cases = [from_stored(_Case, case) for case in state["cases"]]
        self._cases = {(self.findings[case.latest].code, self.findings[case.latest].subject): case for case in cases}

    def restore_text(self, stored: Sequence[Finding]) -> None:
        for index, full in enumerate(stored[: len(self.findings)]):
            if full.without_text() == self.findings[index]:
                self.findings[index] = full


def _is_worse(finding: Finding, earlier: Finding) -> bool:
    if finding.severity != earlier.severity:
        return SEVERITIES.index(finding.severity) > SEVERITIES.index(earlier.severity)
    if finding.magnitude is None or earlier.magnitude is None:
        return False
    return finding.magnitude > earlier.magnitude and finding.magnitude >= 2 * earlier.magnitude
