"""Keeps an error in the guard, or in a user's check, from ending the run."""

import os
import traceback
from collections.abc import Callable
from typing import Protocol, TypeVar

STRICT_VARIABLE = "TRL_GRPO_GUARD_STRICT"
T = TypeVar("T")


class Failures(Protocol):
    """Knows which parts of the guard have raised."""

    def is_off(self, part: str) -> bool: ...

    def switch_off(self, part: str, error: str) -> None: ...


def attempt(
    action: Callable[[], T], lets_through: Callable[[Exception], bool] = lambda error: False
) -> tuple[T | None, str | None]:
    """The result of `action`, or its traceback. With `TRL_GRPO_GUARD_STRICT=1` the exception is raised instead."""
    try:
        return action(), None
    except Exception as error:
        if os.environ.get(STRICT_VARIABLE) == "1" or lets_through(error):
            raise
        return None, traceback.format_exc()
