"""Findings and verdicts on the terminal."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ..learned.table import LEADING, Pattern
from ..monitor.text import ignoring_broken_stderr, printable


def show(message: object) -> None:
    """Print above any progress bar."""
    text = printable(f"\n{message}")
    with ignoring_broken_stderr():
        tqdm.write(text, file=sys.stderr)


def how_to_open(output_dir: Path) -> str:
    folder = f"./{output_dir}" if str(output_dir).startswith("-") else str(output_dir)
    return f"For the report, run: grpo-guard report {shlex.quote(folder)}"


def top_patterns(patterns: Sequence[Pattern]) -> str:
    """Lines to print under the verdict. They quote the model, so they are no part of it: a verdict goes to trackers."""
    if not patterns:
        return ""
    return "\n  What it learned:" + "".join(f"\n    {row}" for row in patterns[:LEADING])
