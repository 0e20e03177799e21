"""Findings and verdicts on the terminal."""

import sys
from contextlib import suppress

from tqdm.auto import tqdm

from .text import printable


def show(message: object) -> None:
    """Print above any progress bar. A closed pipe or a full disk must not end the run."""
    with suppress(OSError, UnicodeError):
        tqdm.write(printable(f"\n{message}"), file=sys.stderr)
