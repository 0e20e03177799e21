"""What is known of each task, and how one group changes that: stages, hints, rests, mastery and blocking.

A task is a row, or with `task_column` all the rows that share a value there, which are then said to be pooled.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from enum import IntEnum
from operator import attrgetter

import numpy as np

from ..monitor.records import GivenUp
from ..monitor.snapshot import TaskEntry
from ..monitor.text import html_table
from ..monitor.upgrades import upgraded_ledger
from ..settings import RunSettings

NO_HINT = -1
POOLED_GROUPS = 8  # A task of many rows is judged over this many recent groups.
ROW_GROUPS = 4  # One lucky group does not master a row that has failed lately.
MASTERED_RATE = 0.95
UNSOLVED_RATE = 0.1
# Over two groups or more, to unlock the next stage. Every update spent on polishing a stage also makes the policy surer
# of the steps beyond it, right or wrong.
PASS_RATE = 0.5
LONGEST_REST = 8  # visits
FIRST_REVIEW, LONGEST_REVIEW = 4, 512  # steps
FIRST_RETRY, LONGEST_RETRY = 50, 800  # steps
SURE_RISE = 3  # standard errors
STUCK_AFTER = 2  # tries of a stage with neither a success nor a signal, before it gets a hint
# A step that the policy takes once in a hundred tries needs tens of groups to be found. A stage gets that long only
# where an earlier one was passed, which shows that the stages work.
PATIENCE_AFTER_A_PASS = 4


class TaskStatus(IntEnum):
    """In order of need for attention. The values are stored."""

    BLOCKED = 0
    STAGED = 1
    RESTING = 2
    LEARNING = 3
    MASTERED = 4


@dataclass(slots=True)
class Task:
    """One entry of the ledger. The names of the fields are stored."""

    key: int
    name: str  # its value in `task_column`, or "" where it goes by `first_row`
    first_row: int
    position: int  # of its latest row in the dataset
    stages: int = 1
    stage: int = 0  # counted from 0; stages − 1 is the real task
    status: int = TaskStatus.LEARNING
    hint: int = NO_HINT
    hints_spent: bool = False
    stages_spent: bool = False  # Its first stage was given up, so it does not go back to them.
    succeeded: bool = False  # ever, on the real task
    rate: float = 0.0  # of success on the real task
    rate_groups: int = 0
    stage_rate: float = 0.0
    stage_groups: int = 0
    dry_tries: int = 0  # steps in a row with no success, on the current stage
    tried_at: int = 0  # the latest of those steps
    early_reward: float = 0.0  # mean over the groups of the first of those steps
    early_groups: int = 0
    late_reward: float = 0.0  # and over those since it was last compared with that
    late_groups: int = 0
    rest: int = 0  # visits still to sit out
    interval: int = 0  # the length of the latest rest, in visits, or of the wait for a review or a retry, in steps
    groups: int = 0
    skipped: int = 0
    last_step: int = 0
    solved_at: int = 0  # the step of its first success on the real task
    groups_unsolved: int = 0  # before that
    staged_steps: int = 0
    skipped_while: int = 0  # a bit for each status

    @property
    def on_real_task(self) -> bool:
        return self.stage == self.stages - 1 and self.hint == NO_HINT

    @property
    def label(self) -> str:
        return self.name or f"row {self.first_row}"


# The ledger is one array of fixed-size entries, so that a million tasks stay small and save quickly.
_BY_NAME = {"key": "i8", "first_row": "i8", "position": "i8", "status": "u1", "hint": "i2", "skipped_while": "u1"}
_BY_TYPE: dict[object, str] = {int: "u4", float: "f4", bool: "?", str: "O"}
_FIELDS = [item.name for item in fields(Task)]
_DTYPE = np.dtype([(item.name, _BY_NAME.get(item.name) or _BY_TYPE[item.type]) for item in fields(Task)])
_as_tuple = attrgetter(*_FIELDS)


class Ledger:
    """The status of every task that routing has met. Iterate over it, look up `ledger[name]`, or print it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries = np.zeros(0, _DTYPE)
        self._slots: dict[int, int] = {}  # by key, the place in `_entries`
        self._oldest = 0  # the slot that is reused next, once all are taken
        self._counts = [0] * len(TaskStatus)

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[TaskEntry]:
        return map(self._entry, range(len(self)))

    def __getitem__(self, name: object) -> TaskEntry:
        entries = self._entries[: len(self)]
        is_named = entries["name"] == str(name)
        row = re.fullmatch(r"row (\d{1,18})", str(name))
        if row:
            is_named |= (entries["name"] == "") & (entries["first_row"] == int(row[1]))
        slots = np.flatnonzero(is_named)
        if not len(slots):
            raise KeyError(name)
        return self._entry(slots[0])

    def __str__(self) -> str:
        return self.table()

    def has_rows_to_find(self) -> bool:
        """Return whether any task waits for the cursor to reach its rows, and not in a queue."""
        return bool(self._counts[TaskStatus.LEARNING] or self._counts[TaskStatus.RESTING])

    def counts(self) -> dict[str, int]:
        """Return the number of tasks with each status."""
        return {status.name.lower(): self._counts[status] for status in TaskStatus}

    def _repr_html_(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts().items() if count)
        rows = [
            [f"{value:.2f}" if isinstance(value, float) else value for value in astuple(entry)]
            for entry in self.most_urgent(50)
        ]
        return html_table([item.name for item in fields(TaskEntry)], rows, f"Tasks: {counts or 'none yet'}")

    def most_urgent(self, most: int) -> list[TaskEntry]:
        """Return tasks by status, and within a status those first that took the most groups to solve."""
        slots: list[int] = []
        for status in TaskStatus:
            if len(slots) < most:
                found = self._slots_with(status)
                hardest = np.argsort(-self._entries["groups_unsolved"][found].astype(int), kind="stable")
                slots += found[hardest[: most - len(slots)]].tolist()
        return [self._entry(slot) for slot in slots]

    def table(self, most: int = 50) -> str:
        """Return a text table of the tasks in most need of attention."""
        rows = [("task", "status", "stage", "success", "groups", "skipped")]
        for entry in self.most_urgent(most):
            stage = f"{entry.stage}/{entry.stages}{' + hint' if entry.hinted else ''}"
            name = entry.task if entry.task.isprintable() else repr(entry.task)
            rows.append((name, entry.status, stage, f"{entry.success_rate:.2f}", str(entry.groups), str(entry.skipped)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(self) > most:
            lines.append(f"... and {len(self) - most} more")
        return "\n".join(lines)

    def get(self, key: int) -> Task | None:
        """Return a copy of the task. A change to it counts once it is `put` back."""
        slot = self._slots.get(key)
        return None if slot is None else Task(*self._entries[slot].item())

    def put(self, task: Task) -> None:
        slot = self._slots.get(task.key)
        if slot is None:
            slot = self._slots[task.key] = self._free_slot()
        else:
            self._counts[self._entries["status"][slot]] -= 1
        self._entries[slot] = _as_tuple(task)
        self._counts[task.status] += 1

    def tasks(self) -> list[Task]:
        return [Task(*entry) for entry in self._entries[: len(self)].tolist()]

    def tasks_with(self, status: TaskStatus) -> list[Task]:
        return [Task(*entry) for entry in self._entries[self._slots_with(status)].tolist()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return an array for each field, oldest task first. Names are values of the dataset, so they are left out."""
        entries = np.roll(self._entries[: len(self)], -self._oldest)
        return {name: entries[name] for name in _FIELDS if name != "name"}

    def load_state_dict(self, columns: dict[str, np.ndarray]) -> None:
        keys = columns["key"][-self._capacity :]
        self._entries = np.zeros(len(keys), _DTYPE)
        columns = upgraded_ledger(columns)
        self._entries["name"] = ""
        for name in columns.keys() & _FIELDS:
            self._entries[name] = columns[name][-self._capacity :]
        self._slots = {key: slot for slot, key in enumerate(keys.tolist())}
        self._oldest = 0
        self._counts = np.bincount(self._entries["status"], minlength=len(TaskStatus)).tolist()

    def _free_slot(self) -> int:
        used = len(self)
        if used == self._capacity:
            slot = self._oldest
            self._oldest = (slot + 1) % used
            del self._slots[int(self._entries["key"][slot])]
            self._counts[self._entries["status"][slot]] -= 1
            return slot
        if used == len(self._entries):
            growth = min(used // 8 + 64, self._capacity - used)
            self._entries = np.concatenate([self._entries, np.zeros(growth, _DTYPE)])
        return used

    def _slots_with(self, status: TaskStatus) -> np.ndarray:
        return np.flatnonzero(self._entries["status"][: len(self)] == status)

    def _entry(self, slot: int) -> TaskEntry:
        task = Task(*self._entries[slot].item())
        return TaskEntry(
            task=task.label,
            status=TaskStatus(task.status).name.lower(),
            stage=task.stage + 1,
            stages=task.stages,
            hinted=task.hint != NO_HINT,
            success_rate=task.rate,
            groups=task.groups,
            skipped=task.skipped,
            last_step=task.last_step,
            solved_step=task.solved_at or None,
            groups_unsolved=task.groups_unsolved,
            staged_steps=task.staged_steps,
            skipped_while=" or ".join(each.name.lower() for each in TaskStatus if task.skipped_while >> each & 1),
            blocked_because=_why_blocked(task) if task.status == TaskStatus.BLOCKED else "",
        )


def _why_blocked(task: Task) -> str:
    where = f" at stage {task.stage + 1} of {task.stages}" if task.stages > 1 else ""
    if task.hint != NO_HINT:
        where += " with a hint"
    return f"no success{where} in {task.dry_tries} steps, and its reward did not rise from {task.early_reward:.2g}"


@dataclass(frozen=True)
class Attempt:
    """One scored group of a task."""

    route: str  # by its own rewards
    success: float  # share of its scored rollouts
    reward: float
    reward_error: float  # standard error of that mean
    stage: int
    hint: int
    hints: int  # how many hints this row has at this stage
    real: bool  # on the real task, with no hint
    step: int
    is_last_signal: bool = False  # Its rewards vary, and no task that succeeds has lately had any that do.
    is_being_taught: bool = False


class Lifecycle:
    """The rules by which a task moves from one status, stage or hint to the next."""

    def __init__(self, settings: RunSettings) -> None:
        self.given_up: list[GivenUp] = []  # until the caller takes them
        self._settings = settings
        self._pooled = settings.task_column is not None
        self._half = max(settings.blocked_after // 2, 1)  # of the tries that a task gets

    def observe(self, task: Task, attempt: Attempt) -> str:
        """Update `task`, and return the group's route."""
        task.groups += 1
        if task.status == TaskStatus.STAGED and task.last_step != attempt.step:
            task.staged_steps += 1
        task.last_step = attempt.step
        if attempt.route == "unscored":
            return attempt.route
        self._count_successes(task, attempt)

        if task.status == TaskStatus.BLOCKED:
            if not self._shows_progress(task, attempt):
                if task.tried_at != attempt.step:
                    task.interval = min(2 * task.interval, LONGEST_RETRY)
                    task.tried_at = attempt.step
                return "blocked"
            self.unblock(task)

        if attempt.real and (task.status != TaskStatus.STAGED or self._outgrew_stages(task, attempt)):
            self._follow_real_task(task, attempt)
        elif _is_current(task, attempt) and task.status == TaskStatus.STAGED:
            self._follow_stage(task, attempt)
        if _is_current(task, attempt):  # unless the task has just moved on
            if attempt.success:
                _forget_failures(task)
            else:
                self._follow_failures(task, attempt)
        return "blocked" if task.status == TaskStatus.BLOCKED else attempt.route

    def unblock(self, task: Task) -> None:
        _move(task, task.stage)
        task.status = TaskStatus.LEARNING if task.stages == 1 else TaskStatus.STAGED
        task.interval = 0

    def _count_successes(self, task: Task, attempt: Attempt) -> None:
        if attempt.real:
            if attempt.success > 0 and not task.succeeded:
                task.succeeded = True
                task.solved_at = attempt.step
            task.rate_groups += 1
            window = POOLED_GROUPS if self._pooled else ROW_GROUPS
            task.rate += (attempt.success - task.rate) / min(task.rate_groups, window)
        if not task.succeeded:
            task.groups_unsolved += 1

    def _shows_progress(self, task: Task, attempt: Attempt) -> bool:
        """Return whether the retry of a blocked task went well enough to unblock it."""
        noise = max(SURE_RISE * attempt.reward_error * math.sqrt(2), self._settings.min_group_std / 2)
        return attempt.success > 0 or attempt.is_last_signal or attempt.reward - task.early_reward > noise

    def _outgrew_stages(self, task: Task, attempt: Attempt) -> bool:
        return attempt.success > 0 and (task.on_real_task or not self._pooled or task.rate >= UNSOLVED_RATE)

    def _follow_real_task(self, task: Task, attempt: Attempt) -> None:
        if not task.on_real_task:
            _move(task, task.stages - 1)
        is_review = task.status == TaskStatus.MASTERED
        is_reliable = task.rate >= MASTERED_RATE and (not self._pooled or task.rate_groups >= POOLED_GROUPS)
        is_hopeless = not self._pooled or (task.rate_groups >= 2 and task.rate < UNSOLVED_RATE)
        if attempt.route == "mastered" and (is_reliable or is_review):
            task.status = TaskStatus.MASTERED
            # One group says little of a task of many rows, so the wait for its review never grows.
            task.interval = min(2 * task.interval, LONGEST_REVIEW) if is_review and not self._pooled else FIRST_REVIEW
        elif is_review:  # It failed, and what the task achieved before no longer counts toward mastery.
            task.status = TaskStatus.LEARNING
            task.rate = attempt.success
            task.rate_groups = 1
            task.interval = 0
        elif attempt.route != "unsolved" or not is_hopeless:
            task.status = TaskStatus.LEARNING
            task.interval = task.rest = 0
        elif not _start_help(task, attempt):
            _rest(task)

    def _follow_stage(self, task: Task, attempt: Attempt) -> None:
        """Once the stage is passed, go on to a shorter hint, to none, or to the next stage."""
        task.stage_groups += 1
        task.stage_rate += (attempt.success - task.stage_rate) / min(task.stage_groups, 3)
        passes_on_average = task.stage_groups >= 2 and task.stage_rate >= PASS_RATE
        if not (passes_on_average or attempt.success == 1):
            return
        if task.hint == NO_HINT:
            _move(task, task.stage + 1)
        else:
            _move(task, task.stage, task.hint + 1 if task.hint + 1 < attempt.hints else NO_HINT)
            task.hints_spent = True

    def _follow_failures(self, task: Task, attempt: Attempt) -> None:
        """Give help once the task is seen to be stuck, and give up a hint, a stage or the task that stays so."""
        is_new_try = task.tried_at != attempt.step
        if is_new_try:
            task.dry_tries += 1
            task.tried_at = attempt.step
        if task.dry_tries <= self._half:
            task.early_groups += 1
            task.early_reward += (attempt.reward - task.early_reward) / task.early_groups
        else:
            task.late_groups += 1
            task.late_reward += (attempt.reward - task.late_reward) / task.late_groups
        if not is_new_try:
            return

        # Rewards that vary may yet lead to a success, and a task that is not in its stages has other rows that do.
        is_stuck = task.status == TaskStatus.STAGED and attempt.route == "unsolved" and task.dry_tries >= STUCK_AFTER
        if (is_stuck or task.dry_tries == self._half) and _start_help(task, attempt):
            return
        if task.hint != NO_HINT and is_stuck and task.dry_tries >= self._half:
            self._give_up(task)
            return

        # Once its tries are used up the task is judged, and again after each further half of them.
        patience = PATIENCE_AFTER_A_PASS if task.status == TaskStatus.STAGED and task.stage > 0 else 1
        looks, since_look = divmod(task.dry_tries - patience * self._settings.blocked_after, self._half)
        if looks < 0 or since_look:
            return
        is_worth_trying = self._has_risen(task, attempt, looks) or (attempt.is_last_signal and not task.succeeded)
        task.late_groups = 0
        if is_worth_trying or attempt.is_being_taught:
            return
        if not task.succeeded:
            task.status = TaskStatus.BLOCKED
            task.interval = FIRST_RETRY
        elif task.status == TaskStatus.STAGED:
            self._give_up(task)

    def _give_up(self, task: Task) -> None:
        """Go on without the hint, or else without the stages."""
        if not task.on_real_task:
            self.given_up.append(GivenUp(task.label, task.dry_tries))
        if task.hint != NO_HINT:
            _move(task, task.stage)
            task.hints_spent = True
            if task.stages > 1 and not task.stages_spent:  # The bare stage gets its own tries.
                return
        else:
            task.stages_spent |= task.stage == 0
            _move(task, task.stages - 1)
        _rest(task)

    def _has_risen(self, task: Task, attempt: Attempt, looks: int) -> bool:
        """Return whether the reward rose since the first tries. Each further look asks for a surer rise."""
        if not (task.early_groups and task.late_groups):
            return False
        error = attempt.reward_error * math.sqrt(1 / task.early_groups + 1 / task.late_groups)
        least = 1e-4 * abs(task.early_reward) if attempt.route == "train" else self._settings.min_group_std / 2
        return task.late_reward - task.early_reward > max(min(looks, SURE_RISE) * error, least)


def _is_current(task: Task, attempt: Attempt) -> bool:
    """Return whether the group was drawn at the stage and hint that its task is at now."""
    return (attempt.stage, attempt.hint) == (task.stage, task.hint)


def _start_help(task: Task, attempt: Attempt) -> bool:
    """Move the task to its first stage, or else to its longest hint. Return whether it had either left."""
    if task.status != TaskStatus.STAGED and task.stages > 1 and not task.stages_spent:
        _move(task, 0)
    elif attempt.hints and task.hint == NO_HINT and not task.hints_spent:
        _move(task, task.stage, hint=0)
        task.hints_spent = True
    else:
        return False
    task.status = TaskStatus.STAGED
    return True


def _rest(task: Task) -> None:
    task.interval = min(2 * task.interval, LONGEST_REST) if task.status == TaskStatus.RESTING else 1
    task.status = TaskStatus.RESTING
    task.rest = task.interval


def _move(task: Task, stage: int, hint: int = NO_HINT) -> None:
    task.stage = stage
    task.hint = hint
    task.hints_spent = False
    task.stage_rate = 0.0
    task.stage_groups = 0
    _forget_failures(task)


def _forget_failures(task: Task) -> None:
    task.dry_tries = task.early_groups = task.late_groups = 0
