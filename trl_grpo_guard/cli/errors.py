"""Mistakes in what the user gave. The command shows them as one message, with no traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..monitor.errors import InputError

EXIT_PROBLEM_FOUND = 1
EXIT_BAD_INPUT = 2


@contextmanager
def naming(subject: object, *caught: type[Exception]) -> Iterator[None]:
    """Put `subject` in front of an `InputError`, and turn the `caught` exceptions into one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
    except caught as error:
        raise InputError(f"{subject}: {str(error) or type(error).__name__}") from error


@contextmanager
def running(name: str) -> Iterator[None]:
    """Report a failure in code that a recipe names, with the line on which it happened."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename.startswith("<") else f" ({frame.filename}, line {frame.lineno})"
        raise InputError(f"{name} raised {type(error).__name__}: {error}{place}") from error


def shown(value: object, limit: int = 60) -> str:
    """`value` as a message quotes it."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
