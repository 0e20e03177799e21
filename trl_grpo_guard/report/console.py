"""Findings and verdicts on the terminal."""

import shlex
import sys
from pathlib import Path

from tqdm.auto import tqdm

from ..monitor.text import ignoring_broken_stderr, printable


def show(message: object) -> None:
    """Print above any progress bar."""
    text = printable(f"\n{message}")
    with ignoring_broken_stderr():
        tqdm.write(text, file=sys.stderr)


def how_to_open(output_dir: Path) -> str:
    folder = f"./{output_dir}" if str(output_dir).startswith("-") else str(output_dir)
    return f"For the report, run: grpo-guard report {shlex.quote(folder)}"
