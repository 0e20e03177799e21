"""Findings and verdicts on the terminal. A tracker that captures the console gets none of the user's text."""

import logging
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqdm.auto import tqdm

from ..learned.table import LEADING, Pattern
from ..monitor.catalogue import link_of
from ..monitor.findings import Finding
from ..monitor.snapshot import PROGRESS, Verdict
from ..monitor.text import ignoring_broken_stderr, is_console_captured, printable, redacted

_TRL_LOGGERS = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
_REPAIRS = ("score_with_positions", "disable_all_dropout", "reference_from_policy")  # the subjects of their notes
_OPENINGS = {"ok": "Evidence of", "not checked": "No verdict on", "warning": "Warning on", "error": "Error in"}
_UNSCORED_ROW = "All reward functions returned"


def show(text: str) -> None:
    """Print above any progress bar."""
    with ignoring_broken_stderr():
        tqdm.write(printable(f"\n{text}"), file=sys.stderr)


def show_privately(text: str, without_quotes: str) -> None:
    """Print `text`, which may quote the dataset and the model.

    Where a tracker would upload it, print `without_quotes` with its marked values taken out. The lines that this loses
    go straight to the terminal, past any capture of stderr. A job with no terminal has them in its report.
    """
    if not is_console_captured():
        show(text)
        return
    public = redacted(without_quotes)
    show(public)
    private_lines = [line for line in text.split("\n") if line not in public.split("\n")]
    if private_lines:
        with suppress(OSError), open("/dev/tty", "w", errors="backslashreplace") as terminal:
            print(printable("\n".join(private_lines)), file=terminal)


def keep_trls_warnings_private() -> None:
    """TRL warns of a rollout that no reward has scored by printing its whole row."""
    for name in _TRL_LOGGERS:
        logging.getLogger(name).addFilter(_leave_out_the_row)


def _leave_out_the_row(record: logging.LogRecord) -> bool:
    if _UNSCORED_ROW in str(record.msg)[:80] and is_console_captured():
        record.msg = f"{_UNSCORED_ROW} None for a rollout. Its row is not shown, as a tracker reads this console."
        record.args = ()
    return True


def is_news(finding: Finding) -> bool:
    """Whether to print it when it is found: a problem, something that the guard did, or a note of the user's own."""
    return finding.is_problem or link_of(finding.code) in ("guard", "custom") or finding.subject in _REPAIRS


def notes_that_explain(findings: Sequence[Finding], verdict: Verdict) -> list[Finding]:
    """The notes to print with a verdict that is not ok: the latest of each kind, if it asks for anything."""
    if verdict.status == "ok":
        return []
    latest = {finding.key: finding for finding in findings}.values()
    return [each for each in latest if not is_news(each) and not each.fix.startswith("none needed")]


def in_brief(verdict: Verdict) -> str:
    """The verdict, without the links that are in order. Links that say the same share a line."""
    names: dict[tuple[str, str], list[str]] = {}
    for link in verdict.links:
        is_shown = link.status != "ok" or link.name == PROGRESS
        if is_shown and not (link.name == PROGRESS and link.detail in verdict.headline):
            names.setdefault((link.status, link.detail), []).append(link.name)
    links = [f"{_OPENINGS[status]} {', '.join(alike)}: {detail}" for (status, detail), alike in names.items()]
    return "\n  ".join([verdict.title, *links, *verdict.footnotes])


def how_to_open(output_dir: Path) -> str:
    folder = f"./{output_dir}" if str(output_dir).startswith("-") else str(output_dir)
    return f"For the report, run: grpo-guard report {shlex.quote(folder)}"


def top_patterns(patterns: Sequence[Pattern]) -> str:
    """Lines to print under the verdict. They quote the model, so they are no part of it: a verdict goes to trackers."""
    if not patterns:
        return ""
    return "\n  What it learned:" + "".join(f"\n    {row}" for row in patterns[:LEADING])
