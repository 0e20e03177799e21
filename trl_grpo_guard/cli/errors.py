"""Mistakes in what the user gave. The command shows them as one message, with no traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

EXIT_PROBLEM_FOUND = 1
EXIT_BAD_INPUT = 2

_PACKAGE = Path(__file__).parent.parent


class InputError(ValueError):
    """The message names the key, or the file and the line, and says what to change."""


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
        in_source = not frame.filename.startswith("<") and not is_refusal(error)
        place = f" ({frame.filename}, line {frame.lineno})" if in_source else ""
        raise InputError(f"{name} raised {type(error).__name__}: {error}{place}") from error


def is_refusal(error: BaseException) -> bool:
    """Whether this package raised `error` about the user's input. Any other error needs its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    # One that a built-in raises on our line, as `zip` may, is a bug of ours.
    raised_here = any(
        Path(frame.filename).is_relative_to(_PACKAGE) and (frame.line or "").startswith("raise")
        for frame in frames[-1:]
    )
    return isinstance(error, InputError) or (isinstance(error, ValueError) and raised_here)


def shown(value: object, limit: int = 60) -> str:
    """`value` as a message quotes it."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
