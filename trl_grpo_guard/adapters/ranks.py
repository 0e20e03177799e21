"""What the guard sends between ranks. With one process, nothing is sent."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from ..core.totals import Totals

T = TypeVar("T")


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.count: int = accelerator.num_processes
        self.index: int = accelerator.process_index
        self.device: torch.device = accelerator.device

    def my_part(self, rows: int) -> slice:
        share = rows // self.count
        return slice(self.index * share, (self.index + 1) * share)

    def stack(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in order of rank. All must have the same shape."""
        if self.count == 1:
            return rows
        return self._accelerator.gather(torch.from_numpy(rows).to(self.device)).cpu().numpy()

    def objects(self, value: Any) -> list[Any]:
        """One value from each rank."""
        return [value] if self.count == 1 else gather_object([value])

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
        """Over all ranks, with one collective and one read."""
        return totals.read(self.device, self._accelerator.gather if self.count > 1 else None)
