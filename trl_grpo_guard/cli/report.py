"""`grpo-guard report`: one run, two laid over each other, or a ranking of many."""

import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..monitor.text import printable
from ..report.audit import AUDIT_FILE, AUDITS_DIR, TABLE_FILE, Diagnosis, find_audit, read_audit, write_page
from ..report.rendering import pages_that_reload
from ..runs.log import Log
from ..runs.reading import LogReader, Unreadable
from ..runs.run import Run, Runs, judged
from . import messages
from .messages import UNPROVEN, InputError, exit_code, failures, naming

SECONDS_BETWEEN_READS = 5
_SECONDS_BETWEEN_RENEWALS = 600  # after which every run is judged and shown again

Read = list[Run | Unreadable]


@dataclass
class Report:
    paths: Sequence[str]
    reward_key: str | None = None
    as_json: bool = False
    fail_on: Sequence[str] = ()
    follows: bool = False

    def run(self) -> int:
        with naming("report", ValueError, OSError):
            reader = LogReader(self.reward_key)
            if self.follows:
                read = self._follow(reader)
            else:
                audit = _report_audit(self.paths, reader, self.as_json)
                if audit is not None:
                    return exit_code(failures(audit, audit.verdict, self.fail_on))
                read = [judged(log) for path in self.paths for log in reader.read(path)]
            errors = [each.error for each in read if isinstance(each, Unreadable)]
            if errors and self._is_few(read):
                raise errors[0]
            self._show(read)
        return exit_code(_failures(read, self.fail_on))

    def _read_again(self, reader: LogReader, earlier: dict[str, Run]) -> Read:
        read: Read = []
        for log in (log for path in self.paths for log in reader.read(path)):
            if isinstance(log, Log) and log.state == "unknown":  # It is being followed because it has not ended.
                log.state = "running"
            run = earlier.get(log.place)
            read.append(run if run and run.log == log else judged(log))
        return read

    def _follow(self, reader: LogReader) -> Read:
        """Until every run has ended, or one fails."""
        runs: dict[str, Run] = {}
        shown: object = None
        renewed_at = time.time()
        while True:
            # A killed run's log never changes, but its verdict says how old that is.
            is_due = time.time() - renewed_at > _SECONDS_BETWEEN_RENEWALS
            if is_due:
                renewed_at = time.time()
            read = self._read_again(reader, {} if is_due else runs)
            now = {each.place: each for each in read if isinstance(each, Run)}
            problems = [each for each in read if isinstance(each, Unreadable)]
            if not (runs or now or any(each.may_yet_begin for each in problems)):
                return read
            # A read may fail for a moment: the network drops, or a checkpoint is half written.
            runs |= now
            is_awaited = self._is_few(read) and any(each.may_yet_begin for each in problems)
            states = {run.snapshot.state for run in (runs if problems else now).values()}
            has_ended = now and not is_awaited and "running" not in states
            if has_ended or _failures([*now.values()], [name for name in self.fail_on if name != UNPROVEN]):
                return read
            news = [(run.verdict.step, run.verdict.headline, len(run.findings)) for run in now.values()]
            if now and (news != shown or is_due):
                with pages_that_reload():
                    self._show(read)
            elif news != shown:
                print(printable(f"Waiting: {problems[0].error}"), file=sys.stderr, flush=True)
            shown = news
            time.sleep(SECONDS_BETWEEN_READS)

    def _is_few(self, read: Read) -> bool:
        """One run or two, each named by a path of its own."""
        return len(read) == len(self.paths) < 3

    def _show(self, read: Read) -> None:
        few = [each for each in read if isinstance(each, Run)] if self._is_few(read) else []
        runs = Runs(read, self.paths) if len(read) > 1 else None
        page = None
        try:
            if few:
                page = _page_or_none(lambda: few[0].report(*few[1:]))
            elif runs:
                page = _page_or_none(runs.report)
        finally:
            messages.print_listing(self._json(few, runs, page) if self.as_json else _text(few, runs, page))

    def _json(self, few: list[Run], runs: Runs | None, page: Path | None) -> str:
        """One run's keys are at the top, also where a second is laid over it. When following, a report is one line."""
        result: dict[str, object] = {}
        if runs:
            details = {each.name: _details(each.run) for each in runs.ranking.runs}
            rows = [record | details.get(record["run"], {"healthy": False}) for record in runs.ranking.records()]
            result |= {"healthy": all(row["healthy"] for row in rows), "runs": rows, "notes": runs.ranking.summary}
        result |= (_details(few[0]) if few else {}) | {"report": page}
        return messages.as_json(result, indent=None if self.follows else 2)


def _page_or_none(write: Callable[[], Path]) -> Path | None:
    """The folder may be read-only, and the verdict needs no page."""
    try:
        return write()
    except ValueError as error:
        print(printable(f"There is no page. {error}"), file=sys.stderr, flush=True)
        return None


def _text(few: list[Run], runs: Runs | None, page: Path | None) -> str:
    if runs:
        names = {each.run: each.name for each in runs.ranking.runs}
        parts = [*(f"=== {names[run]!r}\n\n{run}" for run in few), str(runs)]
    else:
        parts = [str(few[0])]
    if page:
        parts.append(f"Report: {page}")
    return printable("\n\n".join(parts))


def _details(run: Run) -> dict[str, object]:
    return messages.as_data(run.findings, run.verdict) | {"best_checkpoint": run.best_checkpoint}


def _failures(read: Read, fail_on: Sequence[str]) -> list[str]:
    failed = []
    for each in read if fail_on else []:
        if isinstance(each, Unreadable):  # It has not passed.
            failed.append(f"an unreadable run ({each.place})")
        else:
            names = failures(each.findings, each.verdict, fail_on)
            failed += [f"{name} ({each.place})" if len(read) > 1 else name for name in names]
    return failed


def _report_audit(paths: Sequence[str], reader: LogReader, as_json: bool) -> Diagnosis | None:
    """Show the audit at the first path, and return it if that is all there is. A run in the same folder comes first."""
    path = Path(paths[0])
    folder = find_audit(path)
    if folder is None:
        return None
    names_the_audit = folder == path.expanduser() or path.name in (AUDITS_DIR, AUDIT_FILE, TABLE_FILE)
    # A run that cannot be read is a run too, and the audit must not pass `--fail_on` in its place.
    if not names_the_audit and not all(isinstance(log, Unreadable) and log.may_yet_begin for log in reader.read(path)):
        print(
            printable(f"For the audit before this run: grpo-guard report {shlex.quote(str(folder))}"), file=sys.stderr
        )
        return None
    if len(paths) > 1:
        raise InputError(f"{path} holds an audit, and only runs can be compared.")
    found = read_audit(folder)
    page = None
    try:
        page = _page_or_none(lambda: write_page(found, folder))
    finally:
        print_diagnosis(found, as_json, f"Report: {page}" if page else "", report=page)
    return found


def print_diagnosis(found: Diagnosis, as_json: bool, last_line: str, **more: object) -> None:
    """`last_line` ends the text, and `more` is added to the JSON."""
    if as_json:
        parts = {name: part for name, part in {"audit": found.audit, "stages": found.stages}.items() if part}
        text = messages.as_json(messages.as_data(found, found.verdict) | {"healthy": found.healthy} | parts | more)
    else:
        text = printable(f"{found}\n\n{last_line}".rstrip())
    messages.print_listing(text)
