"""What the command prints, its exit codes with `--fail_on`, and how a mistake in the input becomes one message."""

import json
import os
import re
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict

from ..monitor.catalogue import CODES
from ..monitor.errors import InputError
from ..monitor.findings import SEVERITIES, Finding
from ..monitor.snapshot import Verdict
from ..monitor.storage import FIRST_VERSION, to_plain
from ..monitor.text import printable
from ..settings import LIKELY_TYPO, did_you_mean

EXIT_PROBLEM_FOUND = 1
EXIT_BAD_INPUT = 2
UNPROVEN = "unproven"
FAIL_ON_HELP = f"exit with 1 if one of these is open: finding codes, a severity (or worse), or {UNPROVEN}"
_FAIL_ON_NAMES = [*SEVERITIES, UNPROVEN, *CODES]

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


class Mistakes:
    """Collects a recipe's mistakes, so that one error tells them all.

    Attributes:
        set_aside: The keys whose values could not be used. A later message that names one is about its default, and is
            left out.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.set_aside: set[str] = set()

    def add(self, message: str, about: Iterable[str] = ()) -> None:
        """`about` are keys that the message depends on, though it may not name them."""
        if message not in self.messages and self.set_aside.isdisjoint([*re.findall(r"\w+", message), *about]):
            self.messages.append(message)

    @contextmanager
    def noting(self, *about: str) -> Iterator[None]:
        """Add an `InputError` of the block, and go on after it."""
        try:
            yield
        except InputError as error:
            self.add(str(error), about)

    def raise_if_any(self) -> None:
        if len(self.messages) > 1:
            raise InputError("\n  ".join([f"{len(self.messages)} mistakes:", *self.messages]))
        if self.messages:
            raise InputError(self.messages[0])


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


def as_json(data: dict[str, object], indent: int | None = 2) -> str:
    """For `--json`. Later releases only add keys to it."""
    return json.dumps(to_plain({"format_version": FIRST_VERSION} | data), indent=indent)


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
def stdout_to_stderr() -> Iterator[None]:
    """Send whatever Python, native code or a child prints to stderr."""
    sys.stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def parse_fail_on(words: Iterable[str]) -> list[str]:
    """Names may also be parted by commas, or written as a list. A code of the user's own check is taken on trust."""
    names = [name for word in words for name in re.findall(r"""[^\s,\[\]'"]+""", word)]
    for name in names:
        family, dot, _ = name.partition(".")
        may_be_own = dot and not any(code.startswith(f"{family}.") for code in CODES)
        if name not in _FAIL_ON_NAMES and (not may_be_own or did_you_mean(name, _FAIL_ON_NAMES, LIKELY_TYPO)):
            raise InputError(
                f"--fail_on: {shown(name)} is no finding code, no severity and not {UNPROVEN}."
                f"{did_you_mean(name, _FAIL_ON_NAMES)}"
            )
    return names


def failures(findings: Sequence[Finding], verdict: Verdict, fail_on: Sequence[str]) -> list[str]:
    """The open codes that `fail_on` names, and `unproven` if it names that and the run has not ended healthy."""
    from ..monitor.verdict import issues_of

    failed = []
    for issue in issues_of(findings, verdict):
        finding = issue.finding
        if not issue.is_over and finding.code not in failed and finding.is_named_by(fail_on):
            failed.append(finding.code)
    if UNPROVEN in fail_on and not verdict.is_healthy:
        failed.append(UNPROVEN)
    return failed


def exit_code(failed: Sequence[str]) -> int:
    """Also says why."""
    if failed:
        print(printable(f"grpo-guard: failed on {', '.join(failed)}"), file=sys.stderr, flush=True)
    return EXIT_PROBLEM_FOUND if failed else 0
