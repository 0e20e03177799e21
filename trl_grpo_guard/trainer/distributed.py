"""What the guard sends between ranks. With one process, nothing is sent.

While a step is watched, all of it goes through one kind of collective. So a rank that has failed can answer
whichever exchange the others have reached, and tell them, where it would otherwise leave them waiting.
"""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, gather_object

from ..monitor.errors import InputError, attempt
from ..stats.totals import Totals

T = TypeVar("T")
Contain = Callable[[Callable[[], Any]], Any]  # `Containment.alone`, for what the guard does inside TRL's own code
PATIENCE = 60.0  # seconds that a rank which has failed waits for the others to come out of the model's collectives


@dataclass(frozen=True)
class _Failure:
    traceback: str


class _FailedOnARank(BaseException):
    """Takes every rank to the end of `Containment.together`, past any `except Exception` on the way."""


class RanksOutOfStepError(BaseException):
    """Ends this rank past every `except Exception`, and the launcher then ends the others."""


def exchange(value: Any, ranks: int) -> list[Any]:
    """One value from each rank."""
    values = [value] if ranks == 1 else gather_object([value])
    for each in values:
        if isinstance(each, _Failure):
            raise _FailedOnARank(each.traceback)
    return values


def reduce(totals: Totals, device: torch.device, ranks: int) -> dict[str, Any]:
    """Over all ranks, with one read and one exchange."""
    return totals.read(device, lambda packed: torch.from_numpy(np.concatenate(exchange(packed.cpu().numpy(), ranks))))


def uncontained(action: Callable[[], Any]) -> Any:
    return action()


class Containment:
    """Switches a part of the guard off on all ranks at its first error on any, and lets the run go on.

    Args:
        on_failure: Called on every rank with the traceback.
    """

    def __init__(self, ranks: int, on_failure: Callable[[str], None]) -> None:
        self._ranks, self._on_failure = ranks, on_failure
        self._held: str | None = None
        self.is_on = True

    def alone(self, action: Callable[[], T]) -> T | None:
        """For an action with no collective. Its error is held until the ranks next meet, or they would wait."""
        if not self.is_on:
            return None
        result, error = attempt(action, InputError)
        self._held = self._held or error
        return result

    def together(self, action: Callable[[], T]) -> T | None:
        """For an action that all ranks take."""
        if not self.is_on:
            return None
        try:
            result = None if self._held else self.alone(action)
            exchange(self._held and _Failure(self._held), self._ranks)
        except _FailedOnARank as failure:
            self.is_on = False
            self._on_failure(str(failure))
            return None
        return result


def tensor_parallel_size(accelerator_or_args: Any) -> int:
    return getattr(getattr(accelerator_or_args, "parallelism_config", None), "tp_size", None) or 1


class Ranks:
    """Attributes:
    copies: How many ranks in a row hold one model between them, and so work on the same rows.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.count: int = accelerator.num_processes
        self.index: int = accelerator.process_index
        self.device: torch.device = accelerator.device
        self.copies = tensor_parallel_size(accelerator)
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        is_fsdp = accelerator.distributed_type == DistributedType.FSDP
        self.share_the_model = is_fsdp or self.copies > 1 or bool(deepspeed and deepspeed.zero_stage == 3)

    def distinct(self, count: int) -> np.ndarray:
        """Of `count` things that were gathered in order of rank, the indices of those that are no copy."""
        if self.copies == 1:
            return np.arange(count)
        return np.arange(count).reshape(-1, self.copies, count // self.count)[:, 0].ravel()

    def my_part(self, rows: int) -> slice:
        share = rows // self.count
        return slice(self.index * share, (self.index + 1) * share)

    def stack(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in order of rank."""
        return np.concatenate(self.objects(rows))

    def objects(self, value: Any) -> list[Any]:
        """One value from each rank."""
        return exchange(value, self.count)

    def joined(self, **lists: list[Any]) -> dict[str, list[Any]]:
        """Each list, with the items of all ranks in order of rank. That takes one exchange."""
        parts = self.objects(lists)
        return {name: [item for part in parts for item in part[name]] for name in lists}

    def attempt(self, action: Callable[[], T], has_collectives: bool = False) -> tuple[list[T], str | None]:
        """What `action` gives on each rank, or else nothing and the first traceback.

        It may run the model. If that is sharded, or the action `has_collectives`, the ranks can go on after an error
        only if all of them come out of it.
        """
        return self.meet_after(attempt(action), has_collectives)

    def meet_after(
        self, outcome: tuple[Any, str | None], has_collectives: bool = False
    ) -> tuple[list[Any], str | None]:
        """The same, given this rank's result and its error."""
        if self.count > 1 and (has_collectives or self.share_the_model):
            self._leave_together(outcome[1])
        outcomes = self.objects(outcome)
        error = next((error for _, error in outcomes if error), None)
        return [] if error else [result for result, _ in outcomes], error

    def _leave_together(self, error: str | None) -> None:
        """The ranks count themselves out in torch's store, as any collective could pair up with one of the model's."""
        store = torch.distributed.distributed_c10d._get_default_store()
        key = f"grpo-guard/left/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        deadline = time.monotonic() + PATIENCE
        store.add(key, 1)
        while error and store.add(key, 0) % self.count:
            if time.monotonic() > deadline:
                raise RanksOutOfStepError(
                    f"Rank {self.index} failed in one of the guard's own passes through the model, and the other ranks "
                    "still wait for it there, so the run cannot go on. Resume from the last checkpoint. If memory ran "
                    "out, make room, or do without that pass: ratio_audit=False leaves out the experiments, and the "
                    f"shadow evaluation needs a shadow_dataset.\n\n{error}"
                )
            time.sleep(0.05)

    def ask(self, is_asked: bool, action: Callable[[], T]) -> list[T]:
        """What `action` gives on each rank that is asked, on all ranks. Its error is raised on all of them too."""
        answers: list[Any] = []
        try:
            answers = [action()] if is_asked else []
        except (ValueError, OSError) as error:
            answers = [error]
        answers = [answer for given in self.objects(answers) for answer in given]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def reduce(self, totals: Totals) -> dict[str, Any]:
        return reduce(totals, self.device, self.count)


class RandomState:
    """Where Python's, NumPy's and torch's random streams stand at this moment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Put Python's, NumPy's and torch's random streams back afterwards. With `seed`, start them afresh."""
    before = RandomState(device)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
        yield
    finally:
        before.restore()
