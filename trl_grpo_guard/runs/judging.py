"""A stored run's findings and verdict: those that the guard stored, or else those of a replay of its log."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..monitor import storage
from ..monitor.findings import ROLLED_BACK, Finding
from ..monitor.logged import reward_means
from ..monitor.snapshot import PROGRESS, Link, RunState, Snapshot, Verdict
from ..monitor.verdict import form_verdict
from ..monitor.watch import Watch
from ..report.runs import StoredRun, has_ended, read_guard_files
from . import files
from .names import likely_rewards
from .replay import Replay
from .stored_log import StoredLog
from .wandb_tables import read_guard_tables

if TYPE_CHECKING:
    import pandas

_COLUMNS_NAMED = 8


def judge(log: StoredLog, read_rollouts: "Callable[[], pandas.DataFrame | None]", replay: Replay) -> StoredRun:
    """The result has a snapshot. The rollouts are read only if the log is replayed."""
    has_files = log.is_guarded and files.has_guard_files(log.folder / storage.GUARD_DIR)
    stored = read_guard_files(log.folder) if has_files else read_guard_tables(log)
    stored.damaged[:0] = [name for name in log.damaged if name not in stored.damaged]
    snapshot = stored.snapshot
    if snapshot is None or PROGRESS not in {link.name for link in snapshot.verdict.links}:
        _replay(log, stored, read_rollouts(), replay, was_guarded=has_files or bool(stored.findings))
    elif snapshot.state == "running" and log.rows and log.rows[-1]["step"] > snapshot.step:
        _catch_up(log, stored, snapshot, replay)
    elif any(finding.step > snapshot.step for finding in stored.standing_findings):
        # A crash can leave findings that the stored verdict never saw.
        stored.snapshot = replace(snapshot, verdict=_joined(stored, Watch(), snapshot.verdict, False))
    assert stored.snapshot is not None
    if snapshot and snapshot.state == "crashed":
        # Only the stored headline names the error.
        verdict = replace(stored.snapshot.verdict, headline=snapshot.verdict.headline)
        stored.snapshot = replace(stored.snapshot, verdict=verdict)
    return stored


def _catch_up(log: StoredLog, stored: StoredRun, snapshot: Snapshot, replay: Replay) -> None:
    """The verdict is stored only now and then, and the reward may have fallen since."""
    latest = replay(log, None).judge(False)
    progress = next(link for link in latest.links if link.name == PROGRESS)
    doubt = Link(PROGRESS, "not checked", "the reward has changed since the last stored verdict")
    newer = progress if progress.status in ("ok", "not checked") else doubt
    links = [newer if link.name == PROGRESS and link.status == "ok" else link for link in snapshot.verdict.links]
    stored.snapshot = replace(snapshot, verdict=replace(snapshot.verdict, links=links))
    verdict = _joined(stored, Watch(), latest, False)
    stored.snapshot = replace(snapshot, verdict=verdict, written_at=log.written_at)


def _replay(
    log: StoredLog, stored: StoredRun, rollouts: "pandas.DataFrame | None", replay: Replay, was_guarded: bool
) -> None:
    """What an earlier release stored stands, and the replay adds what that did not look for."""
    snapshot = stored.snapshot
    if rollouts is not None:
        stored.damaged += rollouts.attrs["damaged"]
    if not was_guarded and (rollouts is None or rollouts.empty):
        _require_rewards(log)
    watch = replay(log, rollouts)
    if log.error:
        watch.log.add(_crash(watch.history.step + 1, log.error), source="guard")
    elif log.state == "interrupted":
        watch.log.add(Finding("guard.crashed", "info", watch.history.step + 1, "The run was interrupted."), "guard")
    ended = has_ended(snapshot) if snapshot else log.finished or (log.state == "unknown" and not was_guarded)
    verdict = watch.judge(ended, log.remarks)
    if snapshot is None:
        state: RunState = "crashed" if log.error else "finished" if ended else "running"
        snapshot = Snapshot(watch.history.step, log.max_steps or 0, state, log.written_at, verdict)
    stored.snapshot = replace(snapshot, verdict=_joined(stored, watch, verdict, ended) if was_guarded else verdict)
    known = {finding.code for finding in stored.standing_findings}
    added = [finding for finding in watch.log.findings if finding.code not in known]
    stored.findings += added
    # After a rollback, only their order tells which findings are of abandoned steps.
    if added and ROLLED_BACK not in known:
        stored.findings.sort(key=lambda finding: finding.step)


def _crash(step: int, error: str) -> Finding:
    evidence = {"summary": "its log stops there."}
    return Finding("guard.crashed", "error", step, f"The run ended with {error}.", evidence, "read its traceback.")


def _require_rewards(log: StoredLog) -> None:
    keys = dict.fromkeys(key for row in log.rows for key in row if key not in ("step", "epoch"))
    likely = likely_rewards(key for key in keys if not key.startswith(("rewards/", "eval_", "mean_token_")))
    if "reward" in keys or "eval_reward" in keys or reward_means(dict.fromkeys(keys, 0.0)):
        return
    if "completions/mean_length" in keys and not likely:
        return
    place, listed = log.source or log.name or log.folder, ", ".join([*(likely or keys)][:_COLUMNS_NAMED])
    raise ValueError(
        f"{place} has no column `reward`. Name the one that holds it with --reward_key (in Python, reward_key). "
        f"Likely columns: {listed:.600}."
        if likely
        else f"{place} is not the log of an RL run: no row has a reward. Its columns include {listed:.600}. If one of "
        "them is the reward, name it with --reward_key. A stock trainer's table in a notebook shows only the loss, "
        "so give its output_dir."
    )


def _joined(stored: StoredRun, watch: Watch, replayed: Verdict, ended: bool) -> Verdict:
    theirs = stored.snapshot.verdict if stored.snapshot else None
    standing = stored.standing_findings
    known = {finding.code for finding in standing}
    links = {link.name: link for verdict in (replayed, theirs) if verdict for link in verdict.links}
    step = max([replayed.step, theirs.step if theirs else 0, *(finding.step for finding in standing)])
    still_open = [finding for finding in standing if not (theirs and theirs.has_cleared(finding))]
    still_open += [finding for finding in watch.log.open if finding.code not in known]
    passing = {name: link for name, link in links.items() if link.status in ("ok", "not checked")}
    notes = theirs.remarks if theirs else []
    return form_verdict(step, stored.findings + watch.log.findings, still_open, passing, ended, notes)
