"""What the guard sends between ranks. With one process, nothing is sent.

All of it goes through one kind of collective. So a rank that has failed can answer whichever exchange the others have
reached, and tell them, where it would otherwise leave them waiting.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from ..core.containment import attempt
from ..core.errors import InputError
from ..core.totals import Totals

T = TypeVar("T")


@dataclass(frozen=True)
class _Failure:
    traceback: str


class _FailedOnARank(BaseException):
    """Takes every rank to the end of `attempt_together`, past any `except Exception` on the way."""


def exchange(value: Any, ranks: int) -> list[Any]:
    """One value from each rank."""
    values = [value] if ranks == 1 else gather_object([value])
    if failure := next((each for each in values if isinstance(each, _Failure)), None):
        raise _FailedOnARank(failure.traceback)
    return values


def attempt_together(action: Callable[[], T], ranks: int) -> tuple[T | None, str | None]:
    """As `attempt`, for an action that all ranks take. If it raises on any, all get that traceback."""
    try:
        result, error = attempt(action, lambda error: isinstance(error, InputError))
        exchange(error and _Failure(error), ranks)
    except _FailedOnARank as failure:
        return None, str(failure)
    return result, None


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self.count: int = accelerator.num_processes
        self.index: int = accelerator.process_index
        self.device: torch.device = accelerator.device

    def my_part(self, rows: int) -> slice:
        share = rows // self.count
        return slice(self.index * share, (self.index + 1) * share)

    def stack(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in order of rank."""
        return rows if self.count == 1 else np.concatenate(self.objects(rows))

    def objects(self, value: Any) -> list[Any]:
        """One value from each rank."""
        return exchange(value, self.count)

    def attempt(self, action: Callable[[], T]) -> tuple[list[T], str | None]:
        """What `action` gives on each rank, or else nothing and the first traceback. It must send nothing itself."""
        outcomes = self.objects(attempt(action))
        error = next((error for _, error in outcomes if error), None)
        return [] if error else [result for result, _ in outcomes], error

    def ask(self, is_asked: bool, action: Callable[[], T]) -> list[T]:
        """What `action` gives on each rank that is asked, on all ranks. Its error is raised on all of them too."""
        answers: list[Any] = []
        try:
            answers = [action()] if is_asked else []
        except (ValueError, OSError) as error:
            answers = [error]
        answers = [answer for given in self.objects(answers) for answer in given]
        if failure := next((answer for answer in answers if isinstance(answer, Exception)), None):
            raise failure
        return answers

    def reduce(self, totals: Totals) -> dict[str, Any]:
        """Over all ranks, with one read and one exchange."""
        return totals.read(self.device, lambda packed: torch.from_numpy(self.stack(packed.cpu().numpy())))
