"""Printing that cannot end the run."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def ignoring_broken_stderr() -> Iterator[None]:
    """It may be closed, missing, on a full disk, or a pipe whose reader has left."""
    try:
        yield
    except BrokenPipeError:
        # What stays in its buffer would fail again as Python exits, and make the exit code 120.
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())
    except (OSError, ValueError, AttributeError):
        pass


def warn(logger: logging.Logger, message: str, *values: object) -> None:
    """`logging` reports a closed stream to stderr, and raises if that is the one."""
    with ignoring_broken_stderr():
        logger.warning(message, *values)
