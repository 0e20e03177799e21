"""What the command prints, its exit codes, and how a mistake in the input becomes one message."""

import io
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import TextIO

from ..monitor.errors import InputError
from ..monitor.findings import Finding
from ..monitor.snapshot import Verdict
from ..monitor.storage import FIRST_VERSION, to_plain
from ..monitor.text import printable

EXIT_PROBLEM_FOUND = 1
EXIT_BAD_INPUT = 2

_STDOUT = 1
_STDERR = 2
_SECONDS_FOR_FIRST_RANK = 10


@contextmanager
def naming(subject: object, *caught: type[Exception]) -> Iterator[None]:
    """Put `subject` in front of an `InputError`, and turn the `caught` exceptions into one."""
    caught = (InputError, *caught)
    try:
        yield
    except caught as error:
        raise InputError(f"{subject}: {str(error).strip() or type(error).__name__}") from error


@contextmanager
def running(name: str) -> Iterator[None]:
    """Turn a failure in code that a recipe names into an `InputError`, with the line on which it happened."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_users = not frame.filename.startswith(("<", os.path.dirname(__file__)))
        place = f" ({frame.filename}, line {frame.lineno})" if is_users else ""
        raise InputError(f"{name} raised {type(error).__name__}: {error}{place}") from error


def shown(value: object, limit: int = 60) -> str:
    """`value` as a message quotes it."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def print_listing(text: str) -> None:
    """Print `text`, and end quietly if a reader such as `head` leaves first."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # Python flushes once more as it exits.


def as_json(findings: Sequence[Finding], verdict: Verdict, **more: object) -> str:
    """For `--json`. Later releases only add keys to it."""
    return json.dumps(to_plain({"format_version": FIRST_VERSION} | as_data(findings, verdict) | more), indent=2)


def as_data(findings: Sequence[Finding], verdict: Verdict) -> dict[str, object]:
    return {
        "healthy": verdict.is_healthy,
        "findings": [each.to_dict() for each in findings],
        "verdict": asdict(verdict),
    }


def print_error(error: Exception) -> None:
    # Most mistakes strike every rank alike. The launcher ends the others once the first has reported and left.
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    print(f"grpo-guard: error: {printable(str(error))}", file=sys.stderr, flush=True)


@contextmanager
def stdout_reserved() -> Iterator[TextIO]:
    """Send whatever Python, native code or a child prints to stderr. Yields a stream that reaches stdout at the end."""
    reserved = io.StringIO()
    sys.stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield reserved
    finally:
        sys.stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)
    print(reserved.getvalue(), end="", flush=True)
