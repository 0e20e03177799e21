"""Findings and verdicts on the terminal."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from tqdm.auto import tqdm

from ..core.text import printable


def show(message: object) -> None:
    """Print above any progress bar. A closed stream or a full disk must not end the run."""
    with suppress(OSError, ValueError):
        tqdm.write(printable(f"\n{message}"), file=sys.stderr)


def how_to_open(output_dir: Path) -> str:
    folder = f"./{output_dir}" if str(output_dir).startswith("-") else str(output_dir)
    return f"For the report, run: grpo-guard report {shlex.quote(folder)}"
