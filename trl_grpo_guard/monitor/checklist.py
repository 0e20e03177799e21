"""Asks every check, and keeps what each last said. A check that raises is switched off, and the run goes on."""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import astuple
from functools import partial
from typing import Any

from ..checks.base import Check, CheckFunc, Fatal, LastGoodStep, NotChecked, Outcome, Passed
from ..checks.registry import CHECKS, MEASUREMENTS
from .errors import attempt
from .findings import Finding, FindingLog, make_finding
from .history import History
from .records import Evidence, StepRecord
from .text import redacted
from .verdict import in_light_of

Found = Finding | Fatal
Gather = Callable[[Any], list[Any]]


def as_checks(given: Check | CheckFunc | Sequence[Check | CheckFunc] | None) -> list[Check | CheckFunc]:
    """The argument `checks` as a list. Raises `ValueError` for what is no check."""
    if given is None:
        return []
    checks: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for check in checks:
        if not callable(check) or isinstance(check, type):
            raise ValueError(f"checks takes a function or a list of functions, not {check!r:.100}.")
    return checks


class Checklist:
    """Runs the measurements, the built-in checks and the user's own, and files what they find in the log.

    Attributes:
        last_good_steps: By check, for those that see the run as worse than it was.
        switched_off: The checks, measurements and other parts that have raised.
    """

    def __init__(self, history: History, log: FindingLog, own_checks: Sequence[Check | CheckFunc]) -> None:
        self._history, self._log = history, log
        self._own = {
            f"{getattr(check, '__name__', type(check).__name__)} (checks[{index}])": check
            for index, check in enumerate(own_checks)
        }
        self._initial = deepcopy(self._own_states())
        self._statuses: dict[str, Passed | NotChecked] = {}
        self.last_good_steps: dict[str, LastGoodStep] = {}
        self.switched_off: set[str] = set()

    def measure(self, record: StepRecord) -> dict[str, float]:
        """Add a step to the history, and return the metrics that this gives."""
        metrics: dict[str, float] = {}
        for measure in MEASUREMENTS:
            if measure.__name__ in self.switched_off:
                continue
            measured, error = attempt(partial(measure, self._history, record))
            if error:
                self.switch_off(measure.__name__, record.step, error)
            elif measured:
                metrics |= measured
        return metrics

    def run_builtin(self) -> list[Found]:
        """Return all that is found now, repeats included. Every rank has the same history, so all find the same."""
        history = self._history
        outcomes_by_check = {}
        for key, check in CHECKS.items():
            if not history.has(check.needs) or key in self.switched_off:
                continue
            outcomes, error = attempt(partial(check.run, history))
            if error:
                self.switch_off(key, history.step, error)
            elif outcomes:
                outcomes_by_check[key] = outcomes
        outcomes_by_check |= self._in_light_of_each_other(outcomes_by_check)
        return [found for key, outcomes in outcomes_by_check.items() for found in self._take(key, outcomes)]

    def run_own(self, record: StepRecord, gather: Gather) -> list[Found]:
        """Users' checks may differ between ranks, so their results are pooled before anything is decided."""
        results = {
            name: attempt(partial(_own_outcomes, check, record))
            for name, check in self._own.items()
            if name not in self.switched_off and (not isinstance(check, Check) or self._history.has(check.needs))
        }
        results_by_rank = gather(results)
        found = []
        for name in results:
            outcomes_by_rank, errors = zip(*(rank[name] for rank in results_by_rank), strict=True)
            if any(errors):
                self.switch_off(name, record.step, next(filter(None, errors)))
            else:
                found += self._take(name, [outcome for outcomes in outcomes_by_rank for outcome in outcomes])
        return found

    def statuses_by_link(self) -> dict[str, list[Passed | NotChecked]]:
        """What the checks that ran have to say comes first, and then the least evidence that is missing."""
        by_link: dict[str, list[Passed | NotChecked]] = {}
        for name, check in CHECKS.items():
            if self._history.has(check.needs) and name in self._statuses:
                by_link.setdefault(check.link, []).append(self._statuses[name])
        for missing in (evidence for evidence in Evidence if not self._history.has(evidence)):
            for link in {check.link for check in CHECKS.values() if check.needs == missing}:
                by_link.setdefault(link, []).append(NotChecked(f"it needs {missing}"))
        return by_link

    def switch_off(self, name: str, step: int, error: str) -> None:
        self.switched_off.add(name)
        self._statuses[name] = NotChecked("it failed and was switched off")
        self._log.add(internal_error(name, step, error), source="guard")

    def state_dict(self) -> dict[str, Any]:
        # Only what has changed is the memory of a user's check. The rest are its settings, which a restart may alter.
        changed = {
            name: {key: value for key, value in state.items() if value != self._initial[name].get(key)}
            for name, state in self._own_states().items()
        }
        passed = {name: redacted(note.detail) for name, note in self._statuses.items() if isinstance(note, Passed)}
        last_good_steps = {name: astuple(each) for name, each in self.last_good_steps.items()}
        return {"checks": changed, "passed": passed, "last_good_steps": last_good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._statuses = {name: Passed(detail) for name, detail in state["passed"].items()}
        self.last_good_steps = {name: LastGoodStep(*each) for name, each in state["last_good_steps"].items()}
        for name, check in self._own.items():
            if isinstance(check, Check) and name in state["checks"]:
                check.load_state_dict(check.state_dict() | state["checks"][name])

    def _own_states(self) -> dict[str, dict[str, Any]]:
        return {name: check.state_dict() for name, check in self._own.items() if isinstance(check, Check)}

    def _in_light_of_each_other(self, outcomes_by_check: dict[str, list[Outcome]]) -> dict[str, list[Outcome]]:
        """The outcomes of the checks that found something, as they are told beside all else that is open."""
        findings = [
            (key, each) for key, outcomes in outcomes_by_check.items() for each in outcomes if isinstance(each, Finding)
        ]
        if not findings:
            return {}
        speaking = {key for key, _ in findings}
        passing = {key for key, outcomes in outcomes_by_check.items() if Passed in map(type, outcomes)}
        others = [finding for _, finding in findings]
        for source, still_open in self._log.open_by_source().items():
            if source not in speaking | passing:
                others += still_open

        def retold(outcome: Outcome) -> Outcome:
            if not isinstance(outcome, Finding):
                return outcome
            return in_light_of(outcome, others) or Passed()

        return {key: [retold(outcome) for outcome in outcomes_by_check[key]] for key in speaking}

    def _take(self, name: str, outcomes: list[Outcome]) -> list[Found]:
        """File what one check has said, and return its findings."""
        found: list[Found] = []
        last_good: list[LastGoodStep] = []
        for outcome in outcomes:
            if isinstance(outcome, Passed | NotChecked):
                self._statuses[name] = outcome
            elif isinstance(outcome, LastGoodStep):
                last_good.append(outcome)
            else:
                found.append(outcome)
        if found or Passed in map(type, outcomes):
            self._log.replace(name, list(map(finding_of, found)))
            self.last_good_steps.pop(name, None)
        if last_good:
            step = min(each.step for each in last_good)
            self.last_good_steps[name] = LastGoodStep(step, any(each.fall_is_likely for each in last_good))
        return found


def internal_error(name: str, step: int, error: str) -> Finding:
    # An exception's message may quote a prompt, so it is kept with the evidence that stays local.
    evidence = {"traceback": error}
    return make_finding("guard.internal_error", step, evidence=evidence, subject=name, exception=_type_raised(error))


def _type_raised(traceback: str) -> str:
    """It is on the first line after the frames. The message that follows may take many lines."""
    types = re.findall(r'^  File ".*\n(?:  .*\n)*([\w.<>]+)', traceback, re.MULTILINE)
    return types[-1] if types else "An exception"


def finding_of(found: Found) -> Finding:
    return found.finding if isinstance(found, Fatal) else found


def _own_outcomes(check: Check | CheckFunc, record: StepRecord) -> list[Outcome]:
    result = check(record)
    if result is None:
        return [Passed()]
    outcomes: list[Outcome] = list(result) if isinstance(result, Iterable) else [result]
    for outcome in outcomes:
        if not isinstance(outcome, Outcome):
            raise TypeError(f"A check must return a Finding, several or None, not {outcome!r:.100}.")
    return outcomes or [Passed()]
