"""Runs every check on a step's record. A check that raises is switched off, and the run goes on."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

from ..core.checks import Check, CheckFunc, NotChecked, Outcome, Passed
from ..core.findings import CODES, SEVERITIES, Finding
from ..core.records import StepRecord
from ..core.settings import did_you_mean
from ..core.snapshot import Verdict
from ..health.hacking import TrendCheck
from .builtin import builtin_checks
from .log import FindingLog
from .verdict import form_verdict

STRICT_VARIABLE = "TRL_GRPO_GUARD_STRICT"
_LIKELY_TYPO = 0.85  # similarity, as difflib measures it


def attempt(action: Callable[[], Any]) -> tuple[Any, str | None]:
    """The result of `action`, or its traceback. With `TRL_GRPO_GUARD_STRICT=1` the exception is raised instead."""
    try:
        return action(), None
    except Exception:
        if os.environ.get(STRICT_VARIABLE) == "1":
            raise
        return None, traceback.format_exc()


def validate_stop_on(stop_on: Sequence[str] | None, has_own_checks: bool) -> None:
    known = [*SEVERITIES, *CODES]
    for name in stop_on or ():
        if name in known:
            continue
        if not has_own_checks:
            raise ValueError(f"stop_on has {name!r}, which is no finding code or severity.{did_you_mean(name, known)}")
        if hint := did_you_mean(name, known, _LIKELY_TYPO):
            warnings.warn(f"stop_on has {name!r}, which only a check of your own could find.{hint}", stacklevel=4)


def calls_for_stop(finding: Finding, stop_on: Sequence[str] | None) -> bool:
    at_least = SEVERITIES[: SEVERITIES.index(finding.severity) + 1]
    return bool(finding.evidence.get("stops_run")) or any(name in (finding.code, *at_least) for name in stop_on or ())


class Monitor:
    def __init__(self, own_checks: Sequence[Check | CheckFunc] = ()) -> None:
        self.log = FindingLog()
        self.switched_off: set[str] = set()
        self._builtin = builtin_checks()
        self._own = {
            f"{getattr(check, '__name__', type(check).__name__)} (checks[{index}])": check
            for index, check in enumerate(own_checks)
        }
        self._initial = deepcopy(self._check_states())
        self._notes: dict[str, Passed | NotChecked] = {}

    def run_builtin(self, record: StepRecord, periodic_only: bool = False) -> list[Finding]:
        """Return all that is found now, repeats included. Every rank has the same record, so all find the same."""
        found = []
        record.open_codes = frozenset(finding.code for finding in self.log.open)
        for name, check in self._builtin.items():
            if name not in self.switched_off and (check.periodic or not periodic_only):
                findings = self._take(name, record.step, *attempt(lambda: list(check(record))))  # noqa: B023
                record.open_codes |= {finding.code for finding in findings}
                found += findings
        return found

    def run_own(self, record: StepRecord, gather: Callable[[Any], list[Any]]) -> list[Finding]:
        """Users' checks may differ between ranks, so their results are pooled before anything is decided."""
        running = {name: check for name, check in self._own.items() if name not in self.switched_off}
        results = {name: attempt(lambda: _own_outcomes(check, record)) for name, check in running.items()}  # noqa: B023
        ranks = gather(results)
        found = []
        for name in running:
            error = next((rank[name][1] for rank in ranks if rank[name][1]), None)
            outcomes = [outcome for rank in ranks for outcome in rank[name][0] or []]
            found += self._take(name, record.step, outcomes, error)
        return found

    @property
    def has_own_checks(self) -> bool:
        return bool(self._own)

    def last_calm_step(self) -> int | None:
        """The latest step at which no check for reward hacking saw even a hint of it, if any of them is at work."""
        steps = [check.calm_at for check in self._builtin.values() if isinstance(check, TrendCheck)]
        return min((step for step in steps if step is not None), default=None)

    def switch_off(self, name: str, step: int, error: str) -> None:
        self.switched_off.add(name)
        self._notes[name] = NotChecked("it failed and was switched off")
        finding = Finding(
            "guard.internal_error",
            "warning",
            step,
            f"The check {name} raised an exception, and is switched off. Training goes on.",
            # An exception's message may quote a prompt, so it is kept with the evidence that stays local.
            {"summary": error.strip().splitlines()[-1].partition(":")[0][:80] + ".", "traceback": error},
            "see the traceback in findings.jsonl. If it is not in your own code, please report it.",
            subject=name,
        )
        self.log.add(finding, source="guard")

    def verdict(self, step: int, notes: Sequence[str] = ()) -> Verdict:
        by_link: dict[str, list[Passed | NotChecked]] = {}
        for name, check in self._builtin.items():
            if name in self._notes:
                by_link.setdefault(check.link, []).append(self._notes[name])
        return form_verdict(step, self.log, by_link, notes)

    def state_dict(self) -> dict[str, Any]:
        # Only what has changed is a check's memory. The rest are its settings, which a restart may alter.
        changed = {
            name: {key: value for key, value in state.items() if value != self._initial[name].get(key)}
            for name, state in self._check_states().items()
        }
        return {
            "log": self.log.state_dict(),
            "checks": changed,
            "passed": {name: note.detail for name, note in self._notes.items() if isinstance(note, Passed)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.log.load_state_dict(state["log"])
        self._notes = {name: Passed(detail) for name, detail in state["passed"].items()}
        for name, check in (self._builtin | self._own).items():
            if isinstance(check, Check) and name in state["checks"]:
                check.load_state_dict(check.state_dict() | state["checks"][name])

    def _check_states(self) -> dict[str, dict[str, Any]]:
        checks = self._builtin | self._own
        return {name: check.state_dict() for name, check in checks.items() if isinstance(check, Check)}

    def _take(self, name: str, step: int, outcomes: list[Outcome] | None, error: str | None) -> list[Finding]:
        if error is not None:
            self.switch_off(name, step, error)
            return []
        findings = [outcome for outcome in outcomes or [] if isinstance(outcome, Finding)]
        notes = [outcome for outcome in outcomes or [] if not isinstance(outcome, Finding)]
        if findings or any(isinstance(note, Passed) for note in notes):
            self.log.replace(name, findings)
        if notes:
            self._notes[name] = notes[-1]
        return findings


def _own_outcomes(check: Check | CheckFunc, record: StepRecord) -> list[Outcome]:
    result = check(record)
    outcomes: list[Outcome] = list(result) if isinstance(result, Iterable) else [] if result is None else [result]
    for outcome in outcomes:
        if not isinstance(outcome, Outcome):
            raise TypeError(f"A check must return a Finding, several or None, not {outcome!r:.100}.")
    return outcomes or [Passed()]
