"""Runs every check on a record. A check that raises is switched off, and the run goes on."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

from ..core.checks import Check, CheckFunc, Fatal, LooksBack, NotChecked, Outcome, Passed
from ..core.containment import attempt
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from .advice import say_where_settings_are
from .builtin import HISTORIANS, SLOW_TO_FORGET, builtin_checks
from .log import FindingLog

Found = Finding | Fatal
Gather = Callable[[Any], list[Any]]


def as_checks(given: Check | CheckFunc | Sequence[Check | CheckFunc] | None) -> list[Check | CheckFunc]:
    checks: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for check in checks:
        if not callable(check) or isinstance(check, type):
            raise ValueError(f"checks takes a function or a list of functions, not {check!r:.100}.")
    return checks


class Checklist:
    def __init__(self, log: FindingLog, own_checks: Sequence[Check | CheckFunc]) -> None:
        self._log = log
        self._builtin = builtin_checks()
        self._own = {
            f"{getattr(check, '__name__', type(check).__name__)} (checks[{index}])": check
            for index, check in enumerate(own_checks)
        }
        self._initial = deepcopy(self._states())
        self._notes: dict[str, Passed | NotChecked] = {}
        self._evidence: frozenset[Evidence] = frozenset()
        self._able: list[tuple[str, Check]] = []
        self.switched_off: set[str] = set()

    @property
    def has_own_checks(self) -> bool:
        return bool(self._own)

    def run_builtin(self, record: StepRecord, periodic_only: bool = False) -> list[Found]:
        """Return all that is found now, repeats included. Every rank has the same record, so all find the same."""
        found: list[Found] = []
        self._show_what_is_open(record)
        for name, check in self._able_checks(record.run.evidence):
            if name in self.switched_off or (periodic_only and not check.periodic):
                continue
            outcomes, error = attempt(lambda: list(check(record)))  # noqa: B023
            if outcomes or error:
                changes = self._log.changes
                found += self._take(name, record, outcomes, error)
                if changes != self._log.changes:
                    self._show_what_is_open(record)
        return found

    def recall(self, record: StepRecord) -> None:
        """Show a past step to the checks that need the whole run. What they find in it is said at the next step."""
        for name in HISTORIANS:
            attempt(lambda: list(self._builtin[name](record)))  # noqa: B023

    def sums_over_steps(self, source: str) -> bool:
        """Whether what this check has found will outlast a repair for a while."""
        check = self._builtin.get(source)
        return isinstance(check, LooksBack) or (check is not None and (check.periodic or source in SLOW_TO_FORGET))

    def run_own(self, record: StepRecord, gather: Gather) -> list[Found]:
        """Users' checks may differ between ranks, so their results are pooled before anything is decided."""
        running = {
            name: check
            for name, check in self._own.items()
            if name not in self.switched_off and (not isinstance(check, Check) or check.needs in self._evidence)
        }
        results = {name: attempt(lambda: _own_outcomes(check, record)) for name, check in running.items()}  # noqa: B023
        ranks = gather(results)
        found = []
        for name in running:
            error = next((rank[name][1] for rank in ranks if rank[name][1]), None)
            outcomes = [outcome for rank in ranks for outcome in rank[name][0] or []]
            found += self._take(name, record, outcomes, error)
        return found

    def last_good_steps(self) -> dict[str, int]:
        """By check, for those that see the run as worse than it was."""
        steps = {name: check.last_good_step() for name, check in self._builtin.items() if isinstance(check, LooksBack)}
        return {name: step for name, step in steps.items() if step is not None}

    def notes_by_link(self) -> dict[str, list[Passed | NotChecked]]:
        by_link: dict[str, list[Passed | NotChecked]] = {}

        def lacks(check: Check) -> int:
            """What the checks that ran have to say comes first, and then the least that is missing."""
            return 0 if check.needs in self._evidence else list(Evidence).index(check.needs)

        for name, check in sorted(self._builtin.items(), key=lambda item: lacks(item[1])):
            if name in self._notes:
                by_link.setdefault(check.link, []).append(self._notes[name])
        return by_link

    def switch_off(self, name: str, step: int, error: str) -> None:
        self.switched_off.add(name)
        self._notes[name] = NotChecked("it failed and was switched off")
        self._log.add(internal_error(name, step, error), source="guard")

    def state_dict(self) -> dict[str, Any]:
        # Only what has changed is a check's memory. The rest are its settings, which a restart may alter.
        changed = {
            name: {key: value for key, value in state.items() if value != self._initial[name].get(key)}
            for name, state in self._states().items()
        }
        passed = {name: note.detail for name, note in self._notes.items() if isinstance(note, Passed)}
        return {"checks": changed, "passed": passed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._evidence = frozenset()
        self._notes = {name: Passed(detail) for name, detail in state["passed"].items()}
        for name, check in (self._builtin | self._own).items():
            if isinstance(check, Check) and name in state["checks"]:
                check.load_state_dict(check.state_dict() | state["checks"][name])
        for check in self._builtin.values():
            check.restart()

    def _able_checks(self, evidence: frozenset[Evidence]) -> list[tuple[str, Check]]:
        """The rest are noted as not checked."""
        if evidence != self._evidence:
            self._evidence, self._able = evidence, []
            for name, check in self._builtin.items():
                lack = NotChecked(f"it needs {check.needs.value}")
                if check.needs not in evidence:
                    self._notes[name] = lack
                    continue
                self._able.append((name, check))
                if self._notes.get(name) == lack:
                    del self._notes[name]
        return self._able

    def _show_what_is_open(self, record: StepRecord) -> None:
        still_open = self._log.open
        record.open_codes = frozenset([finding.code for finding in still_open])
        record.open_problems = frozenset([finding.code for finding in still_open if finding.is_problem])

    def _states(self) -> dict[str, dict[str, Any]]:
        checks = self._builtin | self._own
        return {name: check.state_dict() for name, check in checks.items() if isinstance(check, Check)}

    def _take(self, name: str, record: StepRecord, outcomes: list[Outcome] | None, error: str | None) -> list[Found]:
        if error is not None:
            self.switch_off(name, record.step, error)
        if error is not None or not outcomes:
            return []
        found: list[Found] = []
        has_passed = False
        for outcome in outcomes:
            if isinstance(outcome, Found):
                found.append(outcome)
            else:
                self._notes[name], has_passed = outcome, has_passed or isinstance(outcome, Passed)
        if found and name in self._builtin:
            found = [say_where_settings_are(each, record.run) if isinstance(each, Finding) else each for each in found]
        if found or has_passed:
            self._log.replace(name, list(map(finding_of, found)))
        return found


def internal_error(name: str, step: int, error: str, message: str = "") -> Finding:
    return Finding(
        "guard.internal_error",
        "warning",
        step,
        message or f"The check {name} raised an exception, and is switched off. Training goes on.",
        # An exception's message may quote a prompt, so it is kept with the evidence that stays local.
        {"summary": error.strip().splitlines()[-1].partition(":")[0][:80] + ".", "traceback": error},
        "see the traceback in findings.jsonl. If it is not in your own code, please report it.",
        subject=name,
    )


def finding_of(found: Found) -> Finding:
    return found.finding if isinstance(found, Fatal) else found


def _own_outcomes(check: Check | CheckFunc, record: StepRecord) -> list[Outcome]:
    result = check(record)
    outcomes: list[Outcome] = list(result) if isinstance(result, Iterable) else [] if result is None else [result]
    for outcome in outcomes:
        if not isinstance(outcome, Outcome):
            raise TypeError(f"A check must return a Finding, several or None, not {outcome!r:.100}.")
    return outcomes or [Passed()]
