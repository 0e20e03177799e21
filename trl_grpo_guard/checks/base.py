"""What a check is."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any, ClassVar

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord


@dataclass(frozen=True)
class Passed:
    """The check looked, and found nothing. `detail` goes into the verdict."""

    detail: str = ""


@dataclass(frozen=True)
class NotChecked:
    """With `is_a_doubt`, what was seen speaks against the link, so no other check's evidence makes it ok."""

    reason: str
    is_a_doubt: bool = False


@dataclass(frozen=True)
class Doubt:
    """The run may have been better at an earlier step, whose checkpoint is then worth keeping."""

    last_good_step: int
    is_likely: bool = False


@dataclass(frozen=True)
class Fatal:
    """A finding after which the run cannot go on, whatever `stop_on` says."""

    finding: Finding


Outcome = Finding | Fatal | Doubt | Passed | NotChecked
CheckFunc = Callable[[StepRecord], Finding | Iterable[Finding] | None]


@dataclass(frozen=True)
class BuiltinCheck:
    """A pure function of the history. One that yields no finding and no `Passed` leaves its earlier findings open.

    Attributes:
        needs: Without this evidence it does not run, and is "not checked".
        looks_back: It rests on many steps, so what it has found outlasts a repair for a while.
    """

    function: Callable[[History], Iterable[Outcome]]
    link: str
    needs: Evidence
    looks_back: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    def __call__(self, history: History) -> Iterable[Outcome]:
        return self.function(history)


def check(
    link: str, needs: Evidence = Evidence.LOGS, looks_back: bool = False
) -> Callable[[Callable[[History], Iterable[Outcome]]], BuiltinCheck]:
    return lambda function: BuiltinCheck(function, link, needs, looks_back)


class Check:
    """A check of your own that remembers something. It looks at each step's record, and yields findings.

    One that is a dataclass has its fields saved with each checkpoint, so they must be plain JSON values.
    """

    needs: ClassVar[Evidence] = Evidence.LOGS  # Without it the check does not run.

    def __call__(self, record: StepRecord) -> Iterable[Outcome]:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return asdict(self) if is_dataclass(self) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
