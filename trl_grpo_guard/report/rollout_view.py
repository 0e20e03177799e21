"""Chooses the rollouts that the page holds, within a budget of bytes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from ..learned.table import Pattern
from ..monitor.catalogue import link_of
from ..monitor.findings import ROLLED_BACK, Finding, start_of
from ..monitor.verdict import Issue, rules_out_later_steps
from .rendering import render
from .rollout_log import StepKey, groups_generated, read_step

if TYPE_CHECKING:
    from ..runs.run import Run

_MOST_STEPS = 200
_STEPS_AT_LEAST = 30  # A step leaves room for this many, unless its first group alone needs more.
_TEXT_LIMITS = (6000, 2000, 600, 200)  # characters: the first with which a whole group fits


class ShownStep(NamedTuple):
    groups: list[Markup]
    generated: int  # groups that the step had, stored and shown or not


class Moment(NamedTuple):
    """The steps that are shown side by side for a finding, whose change began at `onset`."""

    finding: Finding
    onset: int
    before: StepKey
    after: StepKey


class RolloutView:
    """The first and the last step, those around each finding, and then as many others as there is room for.

    A step's file is read only while there is room for it. One that is torn is added to `damaged`.

    Attributes:
        stored: All of the run's stored steps. `steps` are those that the page holds.
        moments: By a finding's place on the page, counted from 1.
    """

    def __init__(self, run: "Run", issues: Sequence[Issue], budget: int, damaged: list[str]) -> None:
        self._run = run
        self._damaged = damaged
        self._bytes_left = budget
        self._bytes_a_step = budget // _STEPS_AT_LEAST
        self._bytes_a_group = budget // 2  # The first and the last step always fit.
        self.stored = run.logged_steps
        if not self.stored and run.completions is not None:
            self.stored = [StepKey(0, step) for step in run.completions["step"].unique().tolist()]
        self.steps: dict[StepKey, ShownStep] = {}

        standing = [key for key in self.stored if not key.rollback]
        abandoned = [key for key in reversed(self.stored) if key.rollback]
        self.first = self._take_first(self.stored)
        self.last = self._take_first([*reversed(standing), *abandoned])
        moments = {place: self._around(issue) for place, issue in enumerate(issues, start=1)}
        self.moments = {place: moment for place, moment in moments.items() if moment}
        for key in [*abandoned, *_coarse_to_fine(standing)]:
            self._take_first([key])

    def _around(self, issue: Issue) -> Moment | None:
        """The stored steps just before and just after the change, on the path that the run had taken by then."""
        finding = issue.finding
        keys = self.stored
        onset = onset_of(finding, self._run.patterns or [])
        if finding.code == ROLLED_BACK:
            earlier = [key for key in keys if str(key.rollback) == finding.subject or key <= StepKey(0, finding.step)]
            later = [key for key in keys if not key.rollback and key.step > finding.step]
        else:
            rollback = issue.abandoned_by
            path = [key for key in keys if not key.rollback and (not rollback or key.step <= rollback.to_step)]
            path += [key for key in keys if rollback and key.rollback == rollback.number]
            change = bisect_left(path, onset, key=lambda key: key.step)
            change = max(min(change, len(path) - 1), 1)
            earlier, later = path[:change], path[change:]
        if _is_a_hack(finding):  # It spreads slowly, so it shows best at the end, or at its finding if it has cleared.
            later = [key for key in later if key.step <= finding.step or not issue.cleared][::-1] or later
        before = self._take_first(reversed(earlier))
        after = self._take_first(later) if later else before
        return Moment(finding, onset, before, after) if before and after else None

    def _take_first(self, keys: Iterable[StepKey]) -> StepKey | None:
        """Add the first that can be read to `steps`, unless there is no room for it."""
        for key in keys:
            if key in self.steps:
                return key
            if self._bytes_left < self._bytes_a_step or len(self.steps) >= _MOST_STEPS:
                return None
            rows, generated = self._read(key)
            if rows:
                groups = _groups_that_fit(rows, self._bytes_a_step)
                if _size(groups) > self._bytes_a_group:
                    groups = []
                self._bytes_left -= _size(groups)
                if self._bytes_left < 0:
                    return None
                self.steps[key] = ShownStep(groups, generated)
                return key
        return None

    def _read(self, key: StepKey) -> tuple[list[dict[str, Any]], int]:
        """A row for each rollout, and the number of groups that the step had."""
        if self._run.logged_steps:
            table = read_step(self._run.log.folder, key, self._damaged)
            return (table.to_pylist(), groups_generated(table)) if table else ([], 0)
        completions = self._run.rollouts
        # A column of `log_extra` may have any name, and must not pass for a length or a route.
        known = r"^(group|prompt|completion|reward|advantage)$|^rewards/"
        rows = completions[completions["step"] == key.step].filter(regex=known)
        return rows.to_dict("records"), rows["group"].nunique()


def onset_of(finding: Finding, patterns: Sequence[Pattern]) -> int:
    """The step at which the change began.

    The finding of a hack may not tell: an audit found it, a few rollouts had it from the start, or only its effect was
    seen. Then the text shows when it spread.
    """
    start = start_of(finding)
    if not _is_a_hack(finding) or (start > 1 and "since_step" in finding.evidence):
        return start
    spread = [pattern for pattern in patterns if pattern.after > pattern.before]
    paid = [pattern for pattern in spread if pattern.paid_by] or spread
    return min((pattern.since_step for pattern in paid[:2]), default=1)


def _is_a_hack(finding: Finding) -> bool:
    return link_of(finding.code) == "hacking" and rules_out_later_steps(finding)


def _coarse_to_fine(keys: list[StepKey]) -> list[StepKey]:
    """Ordered by their places' reversed bits, so that however many are taken, they cover the run evenly."""
    return [keys[place] for place in sorted(range(len(keys)), key=lambda place: f"{place:032b}"[::-1])]


def _groups_that_fit(rows: list[dict[str, Any]], budget: int) -> list[Markup]:
    """Texts are cut shorter only if not even one group would fit. If none ever does, this returns the first."""
    for limit in _TEXT_LIMITS:
        groups = []
        size = 0
        for _, group in groupby(rows, lambda row: row["group"]):
            html = Markup(render("group.html.jinja", rows=list(group), limit=limit))
            size += len(html.encode())
            if size > budget:
                break
            groups.append(html)
        if groups:
            return groups
    return [html]


def _size(groups: list[Markup]) -> int:
    return sum(len(group.encode()) for group in groups)
