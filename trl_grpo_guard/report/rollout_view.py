"""Chooses the rollouts that the page holds, within a budget of bytes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2.utils import htmlsafe_json_dumps

from ..learned.table import Pattern
from ..monitor.catalogue import link_of
from ..monitor.findings import ROLLED_BACK, Finding, start_of
from ..monitor.text import printable
from ..monitor.verdict import Issue, rules_out_later_steps
from .rendering import number, shorten
from .rollout_log import REWARD_PREFIX, StepKey, groups_generated, log_folder, read_step, stored_steps

if TYPE_CHECKING:
    from ..runs.run import Run

_MOST_STEPS = 200
_STEPS_AT_LEAST = 30  # No step takes more of the budget than would leave room for this many.
_FIRST_SERVED = 6  # findings, and steps spread over the run
_TEXT_LIMITS = (6000, 2000, 600, 200)  # characters: the first with which a whole group fits
_ABOUT_STAGES = "A stage is scored only on what it asks, so full reward here is no success on the real task."


class StoredStep(NamedTuple):
    rows: list[dict[str, Any]]  # one for each rollout, with the columns of `Run.rollouts`
    groups: int  # that the step had, stored or not


# A reader returns `None` where its file cannot be read.
StepReaders = Mapping[StepKey, Callable[[], StoredStep | None]]


@dataclass(frozen=True)
class RolloutView:
    """Attributes:
    steps: What rollouts.js draws, in the order in which they are offered.
    pairs: By a finding's place on the page, counted from 1, the places in `steps` of its two panes.
    ends: The places of the first and the last step.
    """

    steps: list[dict[str, Any]]
    pairs: dict[int, list[int]]
    ends: list[int]


def step_readers(run: "Run", damaged: list[str]) -> StepReaders:
    """A function that reads each stored step. One that finds its file torn adds it to `damaged`."""
    folder = run.log.folder

    def read_file(key: StepKey) -> StoredStep | None:
        table = read_step(folder, key, damaged)
        return None if table is None else StoredStep(table.to_pylist(), groups_generated(table))

    if run.has_rollout_log:
        return {key: partial(read_file, key) for key in stored_steps(log_folder(folder))}
    if run.completions is None:
        return {}
    # A column of `log_extra` may have any name, and must not pass for a length or a route.
    known = run.completions.filter(regex=r"^(step|group|prompt|completion|reward|advantage)$|^rewards/")

    def read_rows(step: int) -> StoredStep:
        rows = known[known["step"] == step]
        return StoredStep(rows.to_dict("records"), rows["group"].nunique())

    return {StepKey(0, step): partial(read_rows, step) for step in known["step"].unique().tolist()}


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


def view_rollouts(
    readers: StepReaders, issues: Sequence[Issue], patterns: Sequence[Pattern], budget: int
) -> RolloutView | None:
    """`None` when the run has no rollout to show."""
    packer = _Packer(readers, budget)
    keys = sorted(readers)
    standing = [key for key in keys if not key.rollback]
    spread = _coarse_to_fine(standing)

    ends = [packer.first_of(standing or keys), packer.first_of((standing or keys)[::-1])]
    pairs = [_around(issue, patterns, keys, packer) for issue in issues[:_FIRST_SERVED]]
    packer.take(spread[:_FIRST_SERVED])
    pairs += [_around(issue, patterns, keys, packer) for issue in issues[_FIRST_SERVED:]]
    packer.take(keys[len(standing) :][::-1] + spread)

    places = {key: place for place, key in enumerate(sorted(packer.steps))}
    if not places:
        return None
    return RolloutView(
        steps=[packer.steps[key] for key in places],
        pairs={index: [places[key] for key in pair] for index, pair in enumerate(pairs, start=1) if pair},
        ends=[places[key] if key else 0 for key in ends],
    )


class _Packer:
    """Reads a step's file only when it is asked for, and while there is room."""

    def __init__(self, readers: StepReaders, budget: int) -> None:
        self.steps: dict[StepKey, dict[str, Any]] = {}
        self._unread = dict(readers)
        self._left = budget
        self._share = budget // _STEPS_AT_LEAST

    def first_of(self, keys: Iterable[StepKey]) -> StepKey | None:
        """The first that can be read, unless the page has no room for it."""
        for key in keys:
            if key in self._unread:
                if self._left < self._share or len(self.steps) >= _MOST_STEPS:
                    return None
                stored = self._unread.pop(key)()
                if stored:
                    self.steps[key] = _packed(key, stored, self._share)
                    self._left -= _size(self.steps[key])
            if key in self.steps:
                return key
        return None

    def take(self, keys: Iterable[StepKey]) -> None:
        for key in keys:
            self.first_of([key])


def _around(
    issue: Issue, patterns: Sequence[Pattern], keys: list[StepKey], packer: _Packer
) -> tuple[StepKey, StepKey] | None:
    """The stored steps just before and just after the change, on the path that the run had taken by then."""
    finding = issue.finding
    if finding.code == ROLLED_BACK:
        earlier = [key for key in keys if str(key.rollback) == finding.subject or key <= StepKey(0, finding.step)]
        later = [key for key in keys if not key.rollback and key.step > finding.step]
    else:
        rollback = issue.abandoned_by
        path = [key for key in keys if not key.rollback and (not rollback or key.step <= rollback.to_step)]
        path += [key for key in keys if rollback and key.rollback == rollback.number]
        change = bisect_left(path, onset_of(finding, patterns), key=lambda key: key.step)
        change = max(min(change, len(path) - 1), 1)
        earlier, later = path[:change], path[change:]
        if _is_a_hack(finding):  # It spreads slowly, so it shows best at the end, or at its finding if it has cleared.
            later = [key for key in later if key.step <= finding.step or not issue.cleared][::-1] or later
    before = packer.first_of(reversed(earlier))
    after = packer.first_of(later) if later else before
    return (before, after) if before and after else None


def _coarse_to_fine(keys: list[StepKey]) -> list[StepKey]:
    """Ordered by their places' reversed bits, so that however many are taken, they cover the run evenly."""
    return [keys[place] for place in sorted(range(len(keys)), key=lambda place: f"{place:032b}"[::-1])]


def _packed(key: StepKey, stored: StoredStep, budget: int) -> dict[str, Any]:
    groups = [list(rows) for _, rows in groupby(stored.rows, lambda row: row["group"])]
    step: dict[str, Any] = {**key._asdict(), "generated": stored.groups, "groups": []}
    left = budget - _size(step)
    limit = next((limit for limit in _TEXT_LIMITS if _size(_group(groups[0], limit)) < left), _TEXT_LIMITS[-1])
    for rows in groups:
        group = _group(rows, limit)
        left -= _size(group)
        if left < 0:
            break
        step["groups"].append(group)
    return step


def _group(rows: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    first = rows[0]
    facts = [f"Group {first['group']}", *(first.get(name) for name in ("task", "route", "kind"))]
    stage = f"This is {first.get('stage') or 'a stage'}. {_ABOUT_STAGES}" if first.get("kind") == "stage" else ""
    return {
        "title": " · ".join(_text(fact, 80) for fact in facts if fact),
        "task": _text(first.get("task") or "", 80),
        "stage": _text(stage, 600),
        "prompt": _text(first["prompt"], limit),
        "rollouts": [_rollout(row, first["prompt"], limit) for row in rows],
    }


def _rollout(row: dict[str, Any], groups_prompt: str, limit: int) -> dict[str, Any]:
    rewards = {name.removeprefix(REWARD_PREFIX): row[name] for name in row if name.startswith(REWARD_PREFIX)}
    details = [f"{_text(name, 60)} {number(value)}" for name, value in rewards.items()]
    if row.get("length") is not None:
        details.append(f"{row['length']:,} token{'' if row['length'] == 1 else 's'}")
    rollout: dict[str, Any] = {
        "text": _text(row["completion"], limit),
        "reward": number(row["reward"]),
        "advantage": number(row["advantage"]),
        "details": " · ".join(details),
    }
    if row.get("truncated"):
        rollout["truncated"] = True
    if row["prompt"] != groups_prompt:
        rollout["prompt"] = _text(row["prompt"], limit)
    return rollout


def _text(value: object, limit: int) -> str:
    return printable(shorten(value, limit))


def _size(value: object) -> int:
    """As an item of a list in the page."""
    return len(htmlsafe_json_dumps(value)) + len(", ")
