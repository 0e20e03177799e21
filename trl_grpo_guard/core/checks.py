"""What a check is."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any, ClassVar

from .facts import Evidence
from .findings import Finding
from .records import StepRecord


@dataclass(frozen=True)
class Passed:
    """The check looked, and found nothing. `detail` goes into the verdict."""

    detail: str = ""


@dataclass(frozen=True)
class NotChecked:
    reason: str


@dataclass(frozen=True)
class Fatal:
    """A finding after which the run cannot go on, whatever `stop_on` says."""

    finding: Finding


Outcome = Finding | Fatal | Passed | NotChecked
CheckFunc = Callable[[StepRecord], Finding | Iterable[Finding] | None]


class Check:
    """Looks at each step's record, and yields findings.

    A check that is a dataclass has its fields saved with each checkpoint, so they must be plain JSON values.
    Built-in checks yield nothing while they are not due, which leaves their earlier findings open.
    """

    link: ClassVar[str] = "custom"
    needs: ClassVar[Evidence] = Evidence.LOGS  # Without it the check does not run.
    periodic: ClassVar[bool] = False  # It sums over steps, and needs a last look when a run ends early.

    def __call__(self, record: StepRecord) -> Iterable[Outcome]:
        raise NotImplementedError

    def restart(self) -> None:
        """Called on built-in checks after a resume, to forget what a repair may have cured."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self) if is_dataclass(self) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class LooksBack(Check):
    """A check on something that is noticed well after it starts."""

    def last_good_step(self) -> int | None:
        """While the run looks worse than it did, the latest step at which it did not."""
        raise NotImplementedError
