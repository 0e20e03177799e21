"""`grpo-guard report` on the audit that `doctor --rows` stored. It imports no training library."""

import shlex
import sys
from pathlib import Path

from ..adapters.logs.run import read_run
from ..core.text import printable
from ..reporting.audit_files import AUDIT_FILE, AUDITS_DIR, TABLE_FILE, find_audit, has_unfinished_audit
from ..reporting.audit_view import Diagnosis, read_audit, write_page
from . import console
from .errors import InputError


def report_audit(path: Path, as_json: bool, has_other: bool) -> Diagnosis | None:
    """Show the audit at `path`, and return it if that is all there is. A run in the same folder comes first."""
    folder = find_audit(path)
    if folder is None:
        if has_unfinished_audit(path) and not _holds_a_run(path):
            raise InputError(f"the audit in {path} has not finished. Run the same `doctor --rows` again to go on.")
        return None
    names_the_audit = folder == path.expanduser() or path.name in (AUDITS_DIR, AUDIT_FILE, TABLE_FILE)
    if not names_the_audit and _holds_a_run(path):
        print(
            printable(f"For the audit before this run: grpo-guard report {shlex.quote(str(folder))}"), file=sys.stderr
        )
        return None
    if has_other:
        raise InputError(f"{path} holds an audit, and only runs can be compared.")
    found, page = read_audit(folder), None
    try:
        page = write_page(found, folder)
    finally:  # The folder may be read-only, and the verdict needs no page.
        as_data = console.as_json(found, found.verdict, healthy=found.healthy, audit=found.audit, report=page)
        console.print_listing(as_data if as_json else printable(f"{found}\n\nReport: {page}" if page else str(found)))
    return found


def _holds_a_run(path: Path) -> bool:
    try:
        read_run(path)
    except ValueError:
        return False
    return True
