"""The errors that the guard raises on purpose."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar


class InputError(ValueError):
    """Something that the user gave cannot work. The message names it, and says what to change.

    The command shows it with no traceback, and it is never taken for a fault of the guard's own.
    """


class NonFiniteWeightsError(RuntimeError):
    """Training ended early with inf or NaN in the weights, which the rest of a script must not take for a model."""


STRICT_VARIABLE = "TRL_GRPO_GUARD_STRICT"
T = TypeVar("T")


class Failures(Protocol):
    """Knows which parts of the guard have raised."""

    def is_off(self, part: str) -> bool: ...

    def switch_off(self, part: str, error: str) -> None: ...


@contextmanager
def catching(
    tracebacks: list[str] | None, lets_through: Callable[[Exception], bool] = lambda error: False
) -> Iterator[None]:
    """Add an exception's traceback to the list. With no list, or with `TRL_GRPO_GUARD_STRICT=1`, it is raised."""
    try:
        yield
    except Exception as error:
        if tracebacks is None or os.environ.get(STRICT_VARIABLE) == "1" or lets_through(error):
            raise
        tracebacks.append(traceback.format_exc())


def attempt(
    action: Callable[[], T], lets_through: Callable[[Exception], bool] = lambda error: False
) -> tuple[T | None, str | None]:
    """The result of `action`, or its traceback."""
    try:  # This runs for every measurement of every step, and entering `catching` would cost more than most do.
        return action(), None
    except Exception:
        tracebacks: list[str] = []
        with catching(tracebacks, lets_through):
            raise
    return None, tracebacks[0]
