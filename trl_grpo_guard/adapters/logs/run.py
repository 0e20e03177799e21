"""A stored run, judged by the same checks as a live one."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...core import storage
from ...core.facts import RunFacts
from ...core.findings import Findings
from ...core.logged import reward_means, with_current_names
from ...core.snapshot import PROGRESS, RunState, Snapshot, Verdict
from ...engine.monitor import Monitor
from ...engine.verdict import form_verdict
from ...reporting.runs import StoredRun, has_cleared, read_guard_files, series_by_key
from . import files
from .completions import no_completions, read_completions
from .reading import StoredLog, read_log
from .replay import replay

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
        stored = read_guard_files(log.folder) if is_guarded else StoredRun(log.folder)
        stored.damaged[:0] = [name for name in log.damaged if name not in stored.damaged]
        snapshot = stored.snapshot
        if snapshot is None or PROGRESS not in {link.name for link in snapshot.verdict.links}:
            self._judge(stored, was_guarded=is_guarded and files.has_guard_files(guard))
        elif any(finding.step > snapshot.step for finding in stored.findings):
            # A crash can leave findings that the stored verdict never saw.
            stored.snapshot = replace(snapshot, verdict=_joined(stored, Monitor(RunFacts()), snapshot.verdict, False))
        assert stored.snapshot is not None
        self._stored, self.findings, self.verdict = stored, Findings(stored.findings), stored.snapshot.verdict

    @cached_property
    def metrics(self) -> "pandas.DataFrame":
        """A row for each logged step, with the column `step` and one for each key, under TRL's present names."""
        import pandas

        rows = [{"step": row["step"]} | with_current_names(row) for row in self._log.rows]
        return pandas.DataFrame(rows) if rows else pandas.DataFrame({"step": []}, dtype=int)

    @cached_property
    def rollouts(self) -> "pandas.DataFrame":
        """A row for each stored rollout: `step`, `group`, `prompt`, `completion`, `reward`, `advantage` and more."""
        return read_completions(self._path) if self._is_whole_run else no_completions()

    def report(self, other: "Run | str | os.PathLike[str] | None" = None) -> Path:
        """Write the page, with the curves of `other` laid over it, and return its path."""
        from ...reporting.html import write_report

        other = other if other is None or isinstance(other, Run) else read_run(other)
        name = "report" if self._is_whole_run else self._path.stem
        return write_report(self._for_the_page(), other._for_the_page() if other else None, f"{name}.html")

    def __str__(self) -> str:
        """The latest finding of each kind, and the verdict."""
        latest = {(finding.code, finding.subject): finding for finding in self.findings}.values()
        cleared = "\nThis has since cleared."
        lines = [
            f"{f}{cleared * has_cleared(f, self.verdict)}" for f in sorted(latest, key=lambda finding: finding.step)
        ]
        return "\n\n".join([*lines, str(self.verdict)])

    def _repr_html_(self) -> str:
        return self.verdict._repr_html_() + self.findings._repr_html_()

    def _for_the_page(self) -> StoredRun:
        label = None if self._is_whole_run else self._path.name
        return replace(self._stored, metrics=series_by_key(map(with_current_names, self._log.rows)), label=label)

    def _judge(self, stored: StoredRun, was_guarded: bool) -> None:
        """Replay the logs. What an earlier release stored stands, and the replay adds what that did not look for."""
        log, snapshot = self._log, stored.snapshot
        has_completions = files.is_parquet(self._path) or (self._is_whole_run and files.completion_files(log.folder))
        rollouts = self.rollouts if has_completions else None
        if rollouts is not None:
            stored.damaged += rollouts.attrs["damaged"]
        if not was_guarded and (rollouts is None or rollouts.empty):
            _require_rewards(log, self._path)
        monitor = replay(log, rollouts)
        has_ended = snapshot.state != "running" if snapshot else log.finished or not (log.max_steps or was_guarded)
        verdict = monitor.verdict(has_ended, [] if log.steps_known else [_NO_STEPS])
        if snapshot is None:
            state: RunState = "finished" if has_ended else "running"
            snapshot = Snapshot(
                monitor.step, log.max_steps or 0, state, (log.source or self._path).stat().st_mtime, verdict
            )
        stored.snapshot = replace(
            snapshot, verdict=_joined(stored, monitor, verdict, has_ended) if was_guarded else verdict
        )
        known = {finding.code for finding in stored.findings}
        added = [finding for finding in monitor.log.findings if finding.code not in known]
        stored.findings = (
            sorted(stored.findings + added, key=lambda finding: finding.step) if added else stored.findings
        )


def read_run(path: str | os.PathLike[str]) -> Run:
    """Read a run and judge it, whether or not it had the guard. This imports neither torch nor TRL.

    Args:
        path: The run's `output_dir`, or one log: a `trainer_state.json`, saved console output, JSON or JSONL rows,
            a CSV from W&B, a TensorBoard event file, or a file of TRL's `completions/`.

    Raises:
        ValueError: There is no log of an RL run there, or it is too large.
    """
    return Run(Path(path).expanduser())


def _require_rewards(log: StoredLog, path: Path) -> None:
    if not any(
        reward_means(row) or row.keys() & {"reward", "eval_reward", "completions/mean_length"} for row in log.rows
    ):
        keys = ", ".join(list(dict.fromkeys(key for row in log.rows[:100] for key in row))[:8])
        raise ValueError(f"{path} is not the log of an RL run: no row has a reward. Its keys include {keys:.200}.")


def _joined(stored: StoredRun, monitor: Monitor, replayed: Verdict, has_ended: bool) -> Verdict:
    theirs = stored.snapshot.verdict if stored.snapshot else None
    known = {finding.code for finding in stored.findings}
    links = {link.name: link for verdict in (replayed, theirs) if verdict for link in verdict.links}
    step = max([replayed.step, theirs.step if theirs else 0, *(finding.step for finding in stored.findings)])
    still_open = [finding for finding in stored.findings if not has_cleared(finding, theirs)]
    still_open += [finding for finding in monitor.log.open if finding.code not in known]
    passing = {name: link for name, link in links.items() if link.status in ("ok", "not checked")}
    notes = _remarks(theirs) if theirs else []
    return form_verdict(step, stored.findings + monitor.log.findings, still_open, passing, has_ended, notes)


def _remarks(verdict: Verdict) -> list[str]:
    """Its notes, but for those that `form_verdict` writes itself."""
    return [
        note for note in verdict.notes if not note.startswith(("Found earlier", "Likely effects", "A reward can rise"))
    ]
