"""The command's own use of stdout and stderr."""

import io
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import TextIO

from ..monitor.findings import Finding
from ..monitor.snapshot import Verdict
from ..monitor.storage import FIRST_VERSION, to_plain
from ..monitor.text import printable

_STDOUT, _STDERR = 1, 2
_SECONDS_FOR_FIRST_RANK = 10


def escape_what_cannot_be_encoded() -> None:
    """Under an ASCII locale, a finding that quotes a prompt must not end the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_listing(text: str) -> None:
    """A reader such as `head` may leave before the end."""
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
