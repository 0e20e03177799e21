"""The errors that the guard raises on purpose, and how it catches those that it does not."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar


class InputError(ValueError):
    """Something that the user gave cannot work. The message names it, and says what to change.

    The command shows it with no traceback, and it is never taken for a fault of the guard's own.
    """


class NonFiniteWeightsError(RuntimeError):
    """Training ended early with inf or NaN in the weights, which the rest of a script must not take for a model."""


T = TypeVar("T")


def _is_strict() -> bool:
    return os.environ.get("TRL_GRPO_GUARD_STRICT") == "1"


@contextmanager
def catching(tracebacks: list[str] | None) -> Iterator[None]:
    """Add an exception's traceback to the list. With no list, or with `TRL_GRPO_GUARD_STRICT=1`, it is raised."""
    try:
        yield
    except Exception:
        if tracebacks is None or _is_strict():
            raise
        tracebacks.append(traceback.format_exc())


def attempt(action: Callable[[], T], *lets_through: type[Exception]) -> tuple[T | None, str | None]:
    """Return the result of `action`, or its traceback. With `TRL_GRPO_GUARD_STRICT=1`, every error is raised."""
    try:
        return action(), None
    except Exception as error:
        if _is_strict() or isinstance(error, lets_through):
            raise
        return None, traceback.format_exc()
