"""Stored runs as a user gets them: read, judged by the same checks as a live one, and ranked."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..learned.sample import Sample
from ..learned.table import LEADING, Pattern, as_frame, learned
from ..monitor.findings import Findings
from ..monitor.records import with_current_names
from ..monitor.snapshot import Verdict
from ..monitor.text import html_table, printable
from ..monitor.verdict import issues_of
from ..report.charts import Points, points_by_key
from ..report.console import in_brief, is_news, notes_that_explain, top_patterns
from ..report.page import write_report
from ..report.ranking import rank, short_names, write_comparison
from ..report.rollout_log import StepKey, log_folder, refill, stored_steps
from .from_rollouts import completions_of, no_rollouts, read_rollout_log
from .judging import (
    choose_best,
    has_stored_verdict,
    new_judgement,
    scores_of,
    standing,
    stored_judgement,
)
from .log import Log
from .reading import LogReader, Unreadable, read_log

if TYPE_CHECKING:
    import pandas

Place = str | os.PathLike[str]


class Run:
    """What [`read_run`] returns.

    Attributes:
        findings: As on the trainer: all that was found, oldest first.
        best_checkpoint: The path of the checkpoint to ship, or `None`.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self.scores = scores_of(log.rows)
        if has_stored_verdict(log):
            findings = log.findings
            snapshot = stored_judgement(log)
        else:
            findings, snapshot = new_judgement(log, self.completions)
        self.findings = Findings(findings)
        best, self.best_checkpoint = choose_best(log, self.scores, findings, snapshot.verdict)
        self.snapshot = replace(snapshot, verdict=replace(snapshot.verdict, best=best))

    @property
    def verdict(self) -> Verdict:
        """As on the trainer."""
        return self.snapshot.verdict

    @cached_property
    def metrics(self) -> "pandas.DataFrame":
        """A row for each logged step, with the column `step` and one for each key, under TRL's present names."""
        import pandas

        rows = [{"step": row["step"]} | with_current_names(row) for row in self.log.rows]
        return pandas.DataFrame(rows) if rows else pandas.DataFrame({"step": []}, dtype=int)

    @cached_property
    def rollouts(self) -> "pandas.DataFrame":
        """A row for each stored rollout: `step`, `group`, `prompt`, `completion`, `reward`, `advantage` and more.

        They come from the guard's log, without the steps that a rollback abandoned, or else from TRL's completions.
        """
        if self.logged_steps:
            return read_rollout_log(self.log.folder)
        return no_rollouts() if self.completions is None else self.completions

    @cached_property
    def learned(self) -> "pandas.DataFrame":
        """The patterns that spread or vanished in the rollouts' text, the largest change first.

        The columns are `pattern`, `before`, `after`, `since_step`, `paid_by` and `example`.
        """
        return as_frame(self.patterns or [])

    def report(self, other: "Run | Place | None" = None) -> Path:
        """Write the page, with the curves of `other` laid over it, and return its path."""
        return write_report(self, other if other is None or isinstance(other, Run) else read_run(other))

    def __str__(self) -> str:
        """The latest finding of each kind that is worth printing, and the verdict."""
        damage = f"\n  Could not read {', '.join(self.damaged):.500}." if self.damaged else ""
        verdict = f"{in_brief(self.verdict)}{damage}{top_patterns(self.patterns or [])}"
        findings = self._latest_findings()
        shown = [each for each in findings if is_news(each)] + notes_that_explain(findings, self.verdict)
        return "\n\n".join([*map(str, shown), verdict])

    def __repr__(self) -> str:
        return printable(f"<Run {self.place}: {self.verdict.headline}>")

    def _repr_html_(self) -> str:
        patterns = [[str(row)] for row in (self.patterns or [])[:LEADING]]
        learned = html_table(["what it learned"], patterns) if patterns else ""
        return self.verdict._repr_html_() + learned + self._latest_findings()._repr_html_()

    # The rest is for the command and the pages, and is no part of the public interface.

    @property
    def place(self) -> str:
        return self.log.place

    @property
    def last_step(self) -> int:
        return max(self.log.last_step, self.snapshot.step, *(finding.step for finding in standing(self.findings)))

    @property
    def damaged(self) -> list[str]:
        """The files that could not be read. The guard's log of rollouts is read only in part, and is not among them."""
        if self.logged_steps or self.completions is None:
            return self.log.damaged
        return self.log.damaged + self.completions.attrs["damaged"]

    @cached_property
    def logged_steps(self) -> list[StepKey]:
        """Those in the guard's rollout log."""
        return stored_steps(log_folder(self.log.folder)) if self.log.owns_guard_files else []

    @cached_property
    def completions(self) -> "pandas.DataFrame | None":
        return completions_of(self.log)

    @cached_property
    def points(self) -> dict[str, Points]:
        return points_by_key(self.log.rows)

    @cached_property
    def patterns(self) -> list[Pattern] | None:
        """`None` where no text was stored."""
        sample = Sample()
        if self.logged_steps:
            refill(sample, self.log.folder)
        elif self.completions is not None:
            sample.add_table(self.completions)
        return learned(sample) if sample.groups else None

    def _latest_findings(self) -> Findings:
        """One that is over says so, in place of advice that no longer holds."""
        latest = Findings()
        for issue in sorted(issues_of(self.findings, self.verdict), key=lambda issue: issue.finding.step):
            why = "A rollback has since abandoned this step." if issue.abandoned_by else "This has since cleared."
            latest.append(replace(issue.finding, fix=f"none needed. {why}") if issue.is_over else issue.finding)
        return latest


class Runs(list[Run]):
    """What [`read_runs`] returns: the runs that could be read, the best first."""

    def __init__(self, found: Sequence[Run | Unreadable], places: Sequence[Place]) -> None:
        errors = [each.error for each in found if isinstance(each, Unreadable)]
        if len(errors) == len(found):
            more = f" None of the {len(errors) - 1} others could be read either." if len(errors) > 1 else ""
            raise ValueError(f"{errors[0]}{more}" if errors else "Give at least one path.")
        named = dict(zip(short_names([each.place for each in found]), found, strict=True))
        runs = {name: each for name, each in named.items() if isinstance(each, Run)}
        unreadable = {name: str(each.error) for name, each in named.items() if isinstance(each, Unreadable)}
        self.ranking = rank(runs, unreadable)
        self._folder = _page_folder(places)
        super().__init__(each.run for each in self.ranking.runs)

    @property
    def table(self) -> "pandas.DataFrame":
        """`run`, `status`, `headline`, `score`, `best_step`, and a column for each setting that differs.

        Where the runs' rewards differ, `rewards` names them, and only runs that agree in it are in order. A run that is
        gamed, collapsed, unfinished or too short to judge comes after the others, whatever its score. The runs that
        could not be read come last, with the status "unreadable" and the reason for a headline.
        """
        import pandas

        return pandas.DataFrame(self.ranking.records()).astype({"score": float, "best_step": "Int64"})

    def report(self) -> Path:
        """Write the page that compares the runs, and return its path."""
        return write_comparison(self.ranking, self._folder)

    def __str__(self) -> str:
        return str(self.ranking)

    def _repr_html_(self) -> str:
        table = self.table
        return html_table(list(table), table.itertuples(index=False), "\n".join(self.ranking.summary))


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


def read_runs(*paths: Place | Iterable[Place], reward_key: str | None = None) -> Runs:
    """Read several runs, judge each, and rank them. This imports neither torch nor TRL.

    Args:
        paths: Each is what [`read_run`] takes, a folder of runs, a log of several runs, a project or sweep on a W&B
            server, or a list of these.
        reward_key: The column that holds the reward, as for [`read_run`].

    Raises:
        ValueError: None of the runs could be read.
    """
    places = [each for path in paths for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    reader = LogReader(reward_key)
    return Runs([judged(found) for place in places for found in reader.read(place)], places)


def judged(found: Log | Unreadable) -> Run | Unreadable:
    try:
        return Run(found) if isinstance(found, Log) else found
    except ValueError as error:
        return Unreadable(found.place, error)


def _page_folder(places: Sequence[Place]) -> Path:
    """The folder that was given, or that holds all that was given, or else the working directory."""
    paths = [Path(os.path.expanduser(place)).resolve() for place in places if os.path.exists(os.path.expanduser(place))]
    if len(places) == len(paths) == 1 and paths[0].is_dir():
        return paths[0]
    return paths[0].parent if len({path.parent for path in paths}) == 1 else Path.cwd()
