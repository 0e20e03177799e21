"""A stored run, judged by the same checks as a live one."""

import os
import re
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..learned.sample import Sample
from ..learned.table import LEADING, Pattern, as_frame, learned
from ..monitor.findings import Findings
from ..monitor.logged import with_current_names
from ..monitor.text import html_table, printable
from ..monitor.verdict import issues_of
from ..report.console import top_patterns
from ..report.ranking import Entrant
from ..report.rollout_files import refill
from ..report.runs import StoredRun, duration, has_ended, read_abandoned, series_by_key
from ..stats import Series
from ..stats.trend import final_mean
from . import files
from .completions import no_completions, read_completions, without_evaluations
from .judging import judge
from .reading import read_log
from .replay import Replay
from .rollouts import has_rollout_log, read_rollout_log, steps_of_completions, steps_of_log
from .scores import choose_best, rewards_of, scores_of
from .stored_log import StoredLog
from .wandb_files import COMPLETIONS
from .wandb_tables import read_wandb_completions

if TYPE_CHECKING:
    import pandas


class Run:
    """What [`read_run`] returns.

    Attributes:
        findings: As on the trainer: all that was found, oldest first.
        verdict: As on the trainer.
        best_checkpoint: The path of the checkpoint to ship, or `None`.
    """

    def __init__(self, log: StoredLog, earlier: "Run | None" = None) -> None:
        """`earlier` is the same run as it was last read, and saves judging its rows again."""
        self._log: StoredLog = log
        self._replay: Replay = earlier._replay if earlier else Replay()
        if earlier and log.rows and log.written_at == earlier._log.written_at and "_completions" in vars(earlier):
            self._completions = earlier._completions
        self._stored = stored = judge(log, lambda: self._completions, self._replay)
        assert stored.snapshot is not None
        best, self.best_checkpoint = choose_best(log, self._scores, stored.findings, stored.snapshot)
        verdict = replace(stored.snapshot.verdict, best=best)
        stored.snapshot = replace(stored.snapshot, verdict=verdict)
        self.findings, self.verdict = Findings(stored.findings), verdict
        if not has_ended(stored.snapshot) and (written_at := log.written_at or stored.snapshot.written_at):
            age = f"The run has not finished, and its last step is {duration(time.time() - written_at)} old."
            self.verdict = replace(verdict, notes=[*verdict.notes, age])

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
        if self._has_rollout_log():
            return read_rollout_log(self._log.folder)
        return no_completions() if self._completions is None else self._completions

    @cached_property
    def learned(self) -> "pandas.DataFrame":
        """The patterns that spread or vanished in the rollouts' text, the largest change first.

        The columns are `pattern`, `before`, `after`, `since_step`, `paid_by` and `example`.
        """
        return as_frame(self._patterns or [])

    def report(self, other: "Run | str | os.PathLike[str] | None" = None) -> Path:
        """Write the page, with the curves of `other` laid over it, and return its path."""
        return self.write_page(other if other is None or isinstance(other, Run) else read_run(other), is_live=False)

    # The other methods and properties are for the command and for `Runs`, and are no part of the public interface.

    @property
    def place(self) -> str:
        return self._log.place

    @property
    def is_going(self) -> bool:
        snapshot = self._stored.snapshot
        return snapshot is not None and snapshot.state == "running" and self._log.state != "interrupted"

    def as_entrant(self, name: str) -> Entrant:
        scores = {by: final_mean(each) for by, each in self._scores.items() if len(each) > (by != "training")}
        return Entrant(name, self._for_the_page(), self.verdict, scores, rewards_of(self._log))

    def write_page(self, other: "Run | None", is_live: bool) -> Path:
        from ..report.html import write_report

        ours = (entrant := self.as_entrant("")).run
        ours.learned = self._patterns
        if self._log.is_guarded:
            ours.abandoned = read_abandoned(ours.folder, ours.damaged)
        if self._has_rollout_log():
            ours.rollouts = steps_of_log(ours.folder, ours.damaged)
        elif self._completions is not None:
            ours.rollouts = steps_of_completions(self._completions)
            ours.damaged += [name for name in self._completions.attrs["damaged"] if name not in ours.damaged]
        return write_report(entrant, other.as_entrant("") if other else None, f"{self._page_name()}.html", is_live)

    def __str__(self) -> str:
        """The latest finding of each kind, and the verdict."""
        lines = list(map(str, self._latest_findings()))
        damage = f"\n  Could not read {', '.join(self._stored.damaged):.500}." if self._stored.damaged else ""
        return "\n\n".join([*lines, f"{self.verdict}{damage}{top_patterns(self._patterns or [])}"])

    def __repr__(self) -> str:
        return printable(f"<Run {self.place}: {self.verdict.headline}>")

    def _repr_html_(self) -> str:
        patterns = [[str(row)] for row in (self._patterns or [])[:LEADING]]
        learned = html_table(["what it learned"], patterns) if patterns else ""
        return self.verdict._repr_html_() + learned + self._latest_findings()._repr_html_()

    def _latest_findings(self) -> Findings:
        """One that is over says so, in place of advice that no longer holds."""
        latest = []
        for issue in sorted(issues_of(self.findings, self.verdict), key=lambda issue: issue.finding.step):
            why = "A rollback has since abandoned this step." if issue.abandoned_by else "This has since cleared."
            latest.append(replace(issue.finding, fix=f"none needed. {why}") if issue.is_over else issue.finding)
        return Findings(latest)

    @cached_property
    def _completions(self) -> "pandas.DataFrame | None":
        log = self._log
        if log.rollouts is not None:
            return log.rollouts
        one_file = log.source if log.source and files.is_parquet(log.source) else None
        if one_file or (not log.name and files.completion_files(log.folder)):
            table = read_completions(one_file or log.folder, {key for row in log.rows for key in row})
        elif COMPLETIONS in log.tables:
            table = read_wandb_completions(log)
        else:
            return None
        return without_evaluations(table, log.rows)

    @cached_property
    def _scores(self) -> dict[str, Series]:
        if self._log.rows or self._completions is None:
            return scores_of(self._log.rows)
        return scores_of(self._completions.groupby("step", as_index=False)["reward"].mean().to_dict("records"))

    @cached_property
    def _patterns(self) -> list[Pattern] | None:
        """`None` where no text was stored."""
        sample = Sample()
        if self._has_rollout_log():
            refill(sample, self._log.folder)
        elif self._completions is not None:
            sample.add_table(self._completions)
        return learned(sample) if sample.groups else None

    def _has_rollout_log(self) -> bool:
        return self._log.is_guarded and has_rollout_log(self._log.folder)

    def _page_name(self) -> str:
        name, source = self._log.name, self._log.source
        stem = name.replace(source.name, source.stem, 1) if source else name
        return re.sub(r"[^\w.-]+", "-", stem).strip("-.")[:100] or "report"

    def _for_the_page(self) -> StoredRun:
        return replace(
            self._stored,
            metrics=series_by_key(self._log.rows),
            label=self._log.name or None,
            damaged=list(self._stored.damaged),
            settings=self._log.settings or None,
        )


def read_run(path: str | os.PathLike[str], reward_key: str | None = None) -> Run:
    """Read a run and judge it, whether or not it had the guard. This imports neither torch nor TRL.

    Args:
        path: The run's `output_dir` or W&B folder, its path or URL on a W&B server, or one log: a
            `trainer_state.json`, a `.wandb` file, saved console output, a notebook, JSON or JSONL rows, a CSV, a
            TensorBoard event file, a file of TRL's `completions/`, or a table of rollouts.
        reward_key: The column that holds the reward, where that is not a name that TRL, verl, ms-swift or
            OpenRLHF use.

    Raises:
        ValueError: There is no log of an RL run there, or there are several, or it is too large.
    """
    return Run(read_log(path, reward_key))
