"""A stored run, judged by the same checks as a live one."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...core import storage
from ...core.facts import RunFacts
from ...core.findings import Finding, Findings
from ...core.logged import reward_means, with_current_names
from ...core.snapshot import PROGRESS, Link, RunState, Snapshot, Verdict
from ...engine.monitor import Monitor
from ...engine.verdict import form_verdict
from ...reporting.runs import (
    ROLLED_BACK,
    StoredRun,
    has_cleared,
    has_ended,
    read_guard_files,
    series_by_key,
    with_rollbacks,
)
from . import files
from .abandoned import read_abandoned
from .completions import no_completions, read_completions, without_evaluations
from .reading import StoredLog, read_log
from .replay import replay
from .rollouts import has_rollout_log, read_rollout_log, steps_of_completions, steps_of_log
from .settings import read_settings

if TYPE_CHECKING:
    import pandas

_NO_STEPS = "The log has no step numbers, so its rows are counted as steps."


class Run:
    """What [`read_run`] returns.

    Attributes:
        findings: As on the trainer: all that was found, oldest first.
        verdict: As on the trainer.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._log = path, read_log(path)
        log, guard = self._log, self._log.folder / storage.GUARD_DIR
        # A file that merely lies in a run's folder may be of another run.
        self._is_whole_run = (
            path.is_dir()
            or files.is_parquet(path)
            or path.name == files.TRAINER_STATE
            or path.resolve().parent == guard
        )
        is_guarded = self._is_whole_run and (log.source is None or log.source.parent == guard or path.is_dir())
        self._is_guarded = is_guarded = is_guarded and not log.guard_is_outdated
        stored = read_guard_files(log.folder) if is_guarded else StoredRun(log.folder)
        stored.damaged[:0] = [name for name in log.damaged if name not in stored.damaged]
        snapshot = stored.snapshot
        if snapshot is None or PROGRESS not in {link.name for link in snapshot.verdict.links}:
            self._judge(stored, was_guarded=is_guarded and files.has_guard_files(guard))
        elif snapshot.state == "running" and log.rows and log.rows[-1]["step"] > snapshot.step:
            self._catch_up(stored, snapshot)
        elif any(finding.step > snapshot.step for finding in stored.standing_findings):
            # A crash can leave findings that the stored verdict never saw.
            stored.snapshot = replace(snapshot, verdict=_joined(stored, Monitor(RunFacts()), snapshot.verdict, False))
        assert stored.snapshot is not None
        if snapshot and snapshot.state == "crashed":
            # Only the stored headline names the error.
            verdict = replace(stored.snapshot.verdict, headline=snapshot.verdict.headline)
            stored.snapshot = replace(stored.snapshot, verdict=verdict)
        self._stored, self.findings, self.verdict = stored, Findings(stored.findings), stored.snapshot.verdict

    @cached_property
    def metrics(self) -> "pandas.DataFrame":
        """A row for each logged step, with the column `step` and one for each key, under TRL's present names."""
        import pandas

        rows = [{"step": row["step"]} | with_current_names(row) for row in self._log.rows]
        return pandas.DataFrame(rows) if rows else pandas.DataFrame({"step": []}, dtype=int)

    @cached_property
    def rollouts(self) -> "pandas.DataFrame":
        """A row for each stored rollout: `step`, `group`, `prompt`, `completion`, `reward`, `advantage` and more.

        They come from the guard's log, without the steps that a rollback abandoned, or else from TRL's completions.
        """
        return read_rollout_log(self._log.folder) if self._has_rollout_log() else self._completions

    def report(self, other: "Run | str | os.PathLike[str] | None" = None) -> Path:
        """Write the page, with the curves of `other` laid over it, and return its path."""
        from ...reporting.html import write_report

        other = other if other is None or isinstance(other, Run) else read_run(other)
        name = "report" if self._is_whole_run else self._path.stem
        ours, theirs = self._for_the_page(), other._for_the_page() if other else None
        if self._is_guarded:
            ours.abandoned = read_abandoned(ours.folder, ours.damaged)
        if self._has_rollout_log():
            ours.rollouts = steps_of_log(ours.folder, ours.damaged)
        elif self._has_completions():
            ours.rollouts = steps_of_completions(self._completions)
            ours.damaged += [name for name in self._completions.attrs["damaged"] if name not in ours.damaged]
        for run, stored in [(self, ours), (other, theirs)] if other else []:
            if stored and run._is_whole_run:
                stored.settings = read_settings(stored.folder, stored.damaged)
        return write_report(ours, theirs, f"{name}.html")

    def __str__(self) -> str:
        """The latest finding of each kind, and the verdict."""
        latest = {(f.code, f.subject): (f, rollback) for f, rollback in with_rollbacks(self.findings)}.values()
        cleared, abandoned = "\nThis has since cleared.", "\nA rollback has since abandoned this step."
        lines = [
            f"{f}{abandoned if rollback else cleared * has_cleared(f, self.verdict)}"
            for f, rollback in sorted(latest, key=lambda pair: pair[0].step)
        ]
        return "\n\n".join([*lines, str(self.verdict)])

    def _repr_html_(self) -> str:
        return self.verdict._repr_html_() + self.findings._repr_html_()

    @cached_property
    def _completions(self) -> "pandas.DataFrame":
        return (
            without_evaluations(read_completions(self._path), self._log.rows)
            if self._is_whole_run
            else no_completions()
        )

    def _has_completions(self) -> bool:
        return files.is_parquet(self._path) or (self._is_whole_run and bool(files.completion_files(self._log.folder)))

    def _has_rollout_log(self) -> bool:
        return self._is_guarded and not files.is_parquet(self._path) and has_rollout_log(self._log.folder)

    def _for_the_page(self) -> StoredRun:
        label = None if self._is_whole_run else self._path.name
        metrics = series_by_key(map(with_current_names, self._log.rows))
        return replace(self._stored, metrics=metrics, label=label, damaged=list(self._stored.damaged))

    def _catch_up(self, stored: StoredRun, snapshot: Snapshot) -> None:
        """The verdict is stored only now and then, and the reward may have fallen since."""
        latest = replay(self._log, None).verdict(False)
        progress = next(link for link in latest.links if link.name == PROGRESS)
        doubt = Link(PROGRESS, "not checked", "the reward has changed since the last stored verdict")
        newer = progress if progress.status in ("ok", "not checked") else doubt
        links = [newer if link.name == PROGRESS and link.status == "ok" else link for link in snapshot.verdict.links]
        stored.snapshot = replace(snapshot, verdict=replace(snapshot.verdict, links=links))
        stored.snapshot = replace(snapshot, verdict=_joined(stored, Monitor(RunFacts()), latest, False))

    def _judge(self, stored: StoredRun, was_guarded: bool) -> None:
        """Replay the logs. What an earlier release stored stands, and the replay adds what that did not look for."""
        log, snapshot = self._log, stored.snapshot
        rollouts = self._completions if self._has_completions() else None
        if rollouts is not None:
            stored.damaged += rollouts.attrs["damaged"]
        if not was_guarded and (rollouts is None or rollouts.empty):
            _require_rewards(log, self._path)
        monitor = replay(log, rollouts)
        if log.error:
            monitor.log.add(_crash(monitor.step + 1, log.error), source="guard")
        ended = has_ended(snapshot) if snapshot else log.finished or not (log.max_steps or was_guarded)
        verdict = monitor.verdict(ended, [] if log.steps_known else [_NO_STEPS])
        if snapshot is None:
            state: RunState = "crashed" if log.error else "finished" if ended else "running"
            snapshot = Snapshot(
                monitor.step, log.max_steps or 0, state, (log.source or self._path).stat().st_mtime, verdict
            )
        stored.snapshot = replace(
            snapshot, verdict=_joined(stored, monitor, verdict, ended) if was_guarded else verdict
        )
        known = {finding.code for finding in stored.standing_findings}
        added = [finding for finding in monitor.log.findings if finding.code not in known]
        stored.findings += added
        # After a rollback, only their order tells which findings are of abandoned steps.
        if added and ROLLED_BACK not in known:
            stored.findings.sort(key=lambda finding: finding.step)


def read_run(path: str | os.PathLike[str]) -> Run:
    """Read a run and judge it, whether or not it had the guard. This imports neither torch nor TRL.

    Args:
        path: The run's `output_dir`, or one log: a `trainer_state.json`, saved console output, JSON or JSONL rows,
            a CSV from W&B, a TensorBoard event file, or a file of TRL's `completions/`.

    Raises:
        ValueError: There is no log of an RL run there, or it is too large.
    """
    return Run(Path(path).expanduser())


def _crash(step: int, error: str) -> Finding:
    evidence = {"summary": "the log ends in a traceback."}
    return Finding("guard.crashed", "error", step, f"The run ended with {error}.", evidence, "read that traceback.")


def _require_rewards(log: StoredLog, path: Path) -> None:
    if not any(
        reward_means(row) or row.keys() & {"reward", "eval_reward", "completions/mean_length"} for row in log.rows
    ):
        keys = ", ".join(list(dict.fromkeys(key for row in log.rows[:100] for key in row))[:8])
        raise ValueError(f"{path} is not the log of an RL run: no row has a reward. Its keys include {keys:.200}.")


def _joined(stored: StoredRun, monitor: Monitor, replayed: Verdict, ended: bool) -> Verdict:
    theirs = stored.snapshot.verdict if stored.snapshot else None
    standing = stored.standing_findings
    known = {finding.code for finding in standing}
    links = {link.name: link for verdict in (replayed, theirs) if verdict for link in verdict.links}
    step = max([replayed.step, theirs.step if theirs else 0, *(finding.step for finding in standing)])
    still_open = [finding for finding in standing if not has_cleared(finding, theirs)]
    still_open += [finding for finding in monitor.log.open if finding.code not in known]
    passing = {name: link for name, link in links.items() if link.status in ("ok", "not checked")}
    notes = _remarks(theirs) if theirs else []
    return form_verdict(step, stored.findings + monitor.log.findings, still_open, passing, ended, notes)


def _remarks(verdict: Verdict) -> list[str]:
    """Its notes, but for those that `form_verdict` writes itself."""
    own = ("Found earlier", "Likely effects", "A reward can rise", "The run was rolled back")
    return [note for note in verdict.notes if not note.startswith(own)]
