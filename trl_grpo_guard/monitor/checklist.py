"""Asks every check, and keeps what each last said. A check that raises is switched off, and the run goes on."""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import astuple, fields, replace
from typing import Any

from ..checks.base import Check, CheckFunc, Doubt, Fatal, NotChecked, Outcome, Passed
from ..checks.registry import CHECKS, MEASUREMENTS
from ..settings import GuardSettings
from .errors import attempt
from .findings import Finding, FindingLog, make_finding
from .history import History
from .records import Evidence, RunFacts, StepRecord
from .story import in_light_of
from .text import redacted

Found = Finding | Fatal
_NOTES = (Passed, NotChecked)
Gather = Callable[[Any], list[Any]]
_SETTING = re.compile(rf"\b({'|'.join(item.name for item in fields(GuardSettings))})\b")


def as_checks(given: Check | CheckFunc | Sequence[Check | CheckFunc] | None) -> list[Check | CheckFunc]:
    checks: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for check in checks:
        if not callable(check) or isinstance(check, type):
            raise ValueError(f"checks takes a function or a list of functions, not {check!r:.100}.")
    return checks


class Checklist:
    """Attributes:
    doubts: By check, for those that see the run as worse than it was.
    """

    def __init__(self, history: History, log: FindingLog, own_checks: Sequence[Check | CheckFunc]) -> None:
        self._history, self._log = history, log
        self._own = {
            f"{getattr(check, '__name__', type(check).__name__)} (checks[{index}])": check
            for index, check in enumerate(own_checks)
        }
        self._initial = deepcopy(self._own_states())
        self._notes: dict[str, Passed | NotChecked] = {}
        self.doubts: dict[str, Doubt] = {}
        self.switched_off: set[str] = set()

    @property
    def has_own_checks(self) -> bool:
        return bool(self._own)

    def measure(self, record: StepRecord) -> None:
        for measure in MEASUREMENTS:
            if (name := measure.__module__) in self.switched_off:
                continue
            if error := attempt(lambda: measure(self._history, record))[1]:  # noqa: B023
                self.switch_off(name, record.step, error)

    def run_builtin(self) -> list[Found]:
        """Return all that is found now, repeats included. Every rank has the same history, so all find the same."""
        history, said = self._history, {}
        for name, check in CHECKS.items():
            if check.needs in history.facts.evidence and name not in self.switched_off:
                outcomes, error = attempt(lambda: list(check(history)))  # noqa: B023
                if error:
                    self.switch_off(name, history.step, error)
                elif outcomes:
                    said[name] = outcomes
        if spoke := {name for name, each in said.items() if any(isinstance(one, Finding) for one in each)}:
            found = [each for name in said if name in spoke for each in said[name] if isinstance(each, Finding)]
            cleared = (name for name, each in said.items() if any(isinstance(one, Passed) for one in each))
            others = found + self._log.open_apart_from({*spoke, *cleared})
            said |= {name: [self._in_context(each, others) for each in said[name]] for name in spoke}
        return [each for name, outcomes in said.items() for each in self._take(name, outcomes)]

    def run_own(self, record: StepRecord, gather: Gather) -> list[Found]:
        """Users' checks may differ between ranks, so their results are pooled before anything is decided."""
        running = {
            name: check
            for name, check in self._own.items()
            if name not in self.switched_off and (not isinstance(check, Check) or self._history.has(check.needs))
        }
        results = {name: attempt(lambda: _own_outcomes(check, record)) for name, check in running.items()}  # noqa: B023
        ranks, found = gather(results), []
        for name in running:
            if error := next((rank[name][1] for rank in ranks if rank[name][1]), None):
                self.switch_off(name, record.step, error)
            else:
                found += self._take(name, [outcome for rank in ranks for outcome in rank[name][0]])
        return found

    def notes_by_link(self) -> dict[str, list[Passed | NotChecked]]:
        """What the checks that ran have to say comes first, and then the least evidence that is missing."""
        by_link: dict[str, list[Passed | NotChecked]] = {}
        for name, check in CHECKS.items():
            if self._history.has(check.needs) and name in self._notes:
                by_link.setdefault(check.link, []).append(self._notes[name])
        for missing in (evidence for evidence in Evidence if not self._history.has(evidence)):
            for link in {check.link for check in CHECKS.values() if check.needs == missing}:
                by_link.setdefault(link, []).append(NotChecked(f"it needs {missing.value}"))
        return by_link

    def switch_off(self, name: str, step: int, error: str) -> None:
        self.switched_off.add(name)
        self._notes[name] = NotChecked("it failed and was switched off")
        self._log.add(internal_error(name, step, error), source="guard")

    def state_dict(self) -> dict[str, Any]:
        # Only what has changed is the memory of a user's check. The rest are its settings, which a restart may alter.
        changed = {
            name: {key: value for key, value in state.items() if value != self._initial[name].get(key)}
            for name, state in self._own_states().items()
        }
        passed = {name: redacted(note.detail) for name, note in self._notes.items() if isinstance(note, Passed)}
        return {"checks": changed, "passed": passed, "doubts": {name: astuple(d) for name, d in self.doubts.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._notes = {name: Passed(detail) for name, detail in state["passed"].items()}
        self.doubts = {name: Doubt(*doubt) for name, doubt in state["doubts"].items()}
        for name, check in self._own.items():
            if isinstance(check, Check) and name in state["checks"]:
                check.load_state_dict(check.state_dict() | state["checks"][name])

    def _own_states(self) -> dict[str, dict[str, Any]]:
        return {name: check.state_dict() for name, check in self._own.items() if isinstance(check, Check)}

    def _in_context(self, outcome: Outcome, others: Sequence[Finding]) -> Outcome:
        if not isinstance(outcome, Finding):
            return outcome
        finding = in_light_of(outcome, others)
        return Passed() if finding is None else _say_where_settings_are(finding, self._history.facts)

    def _take(self, name: str, outcomes: list[Outcome]) -> list[Found]:
        found, doubts, has_passed = list[Found](), list[Doubt](), False
        for outcome in outcomes:
            if isinstance(outcome, _NOTES):
                self._notes[name], has_passed = outcome, has_passed or isinstance(outcome, Passed)
            elif isinstance(outcome, Doubt):
                doubts.append(outcome)
            else:
                found.append(outcome)
        if found or has_passed:
            self._log.replace(name, list(map(finding_of, found)))
            self.doubts.pop(name, None)
        if doubts:
            self.doubts[name] = Doubt(min(d.last_good_step for d in doubts), any(d.is_likely for d in doubts))
        return found


def internal_error(name: str, step: int, error: str, message: str = "") -> Finding:
    # An exception's message may quote a prompt, so it is kept with the evidence that stays local.
    evidence = {"traceback": error}
    finding = make_finding("guard.internal_error", step, evidence=evidence, subject=name, exception=_type_raised(error))
    return replace(finding, message=message) if message else finding


def _type_raised(traceback: str) -> str:
    """It is on the first line after the frames. The message that follows may take many lines."""
    types = re.findall(r'^  File ".*\n(?:  .*\n)*([\w.<>]+)', traceback, re.MULTILINE)
    return types[-1] if types else "An exception"


def finding_of(found: Found) -> Finding:
    return found.finding if isinstance(found, Fatal) else found


def _own_outcomes(check: Check | CheckFunc, record: StepRecord) -> list[Outcome]:
    result = check(record)
    outcomes: list[Outcome] = list(result) if isinstance(result, Iterable) else [] if result is None else [result]
    for outcome in outcomes:
        if not isinstance(outcome, Outcome):
            raise TypeError(f"A check must return a Finding, several or None, not {outcome!r:.100}.")
    return outcomes or [Passed()]


def _say_where_settings_are(finding: Finding, facts: RunFacts) -> Finding:
    """Someone who changed one import, or added a callback, has a config that lacks the guard's settings."""
    if isinstance(facts.args, GuardSettings) or not (names := list(dict.fromkeys(_SETTING.findall(finding.fix)))):
        return finding
    place = (
        "GuardedGRPOConfig, in place of GRPOConfig"
        if Evidence.MODEL in facts.evidence
        else "GuardedGRPOTrainer and GuardedGRPOConfig"
    )
    return replace(finding, fix=f"{finding.fix} For {' and '.join(names)}, use {place}.")
