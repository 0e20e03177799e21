"""What is known of each task. A task is a row, or with `task_column` all the rows that share a value there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from enum import IntEnum
from operator import attrgetter

import numpy as np

from ..monitor.snapshot import TaskEntry
from ..monitor.upgrades import upgraded_ledger

NO_HINT = -1
_PRINTED_TASKS = 50
_PRINTED_NAME = 60  # characters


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

    def as_entry(self) -> TaskEntry:
        """Return the task as users and reports see it."""
        return TaskEntry(
            task=self.label,
            status=TaskStatus(self.status).name.lower(),
            stage=self.stage + 1,
            stages=self.stages,
            hinted=self.hint != NO_HINT,
            success_rate=self.rate,
            groups=self.groups,
            skipped=self.skipped,
            last_step=self.last_step,
            solved_step=self.solved_at or None,
            groups_unsolved=self.groups_unsolved,
            staged_steps=self.staged_steps,
            skipped_while=" or ".join(each.name.lower() for each in TaskStatus if self.skipped_while >> each & 1),
            blocked_because=self._why_blocked() if self.status == TaskStatus.BLOCKED else "",
        )

    def _why_blocked(self) -> str:
        where = f" at stage {self.stage + 1} of {self.stages}" if self.stages > 1 else ""
        if self.hint != NO_HINT:
            where += " with a hint"
        return f"no success{where} in {self.dry_tries} steps, and its reward did not rise from {self.early_reward:.2g}"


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
        return (Task(*entry.item()).as_entry() for entry in self._used)

    def __getitem__(self, name: object) -> TaskEntry:
        is_named = self._used["name"] == str(name)
        row = re.fullmatch(r"row (\d{1,18})", str(name))
        if row:
            is_named |= (self._used["name"] == "") & (self._used["first_row"] == int(row[1]))
        if not is_named.any():
            raise KeyError(name)
        return Task(*self._used[is_named][0].item()).as_entry()

    def __repr__(self) -> str:
        rows = [("task", "status", "stage", "success", "groups", "skipped")]
        for entry in self.most_urgent(_PRINTED_TASKS):
            stage = f"{entry.stage}/{entry.stages}{' + hint' if entry.hinted else ''}"
            name = entry.task if entry.task.isprintable() else repr(entry.task)
            if len(name) > _PRINTED_NAME:
                name = f"{name[: _PRINTED_NAME - 3]}..."
            rows.append((name, entry.status, stage, f"{entry.success_rate:.2f}", str(entry.groups), str(entry.skipped)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(self) > _PRINTED_TASKS:
            lines.append(f"... and {len(self) - _PRINTED_TASKS} more")
        return "\n".join(lines)

    def has_any(self, *statuses: TaskStatus) -> bool:
        return any(self._counts[status] for status in statuses)

    def counts(self) -> dict[str, int]:
        """Return the number of tasks with each status."""
        return {status.name.lower(): self._counts[status] for status in TaskStatus}

    def most_urgent(self, most: int) -> list[TaskEntry]:
        """Return tasks by status, and within a status those first that took the most groups to solve."""
        order = np.lexsort((-self._used["groups_unsolved"].astype(int), self._used["status"]))
        return [Task(*entry).as_entry() for entry in self._used[order[:most]].tolist()]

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

    def tasks(self, status: TaskStatus | None = None) -> list[Task]:
        """Return copies of all tasks, or of those with one status."""
        entries = self._used if status is None else self._used[self._used["status"] == status]
        return [Task(*entry) for entry in entries.tolist()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return an array for each field, oldest task first. Names are values of the dataset, so they are left out."""
        entries = np.roll(self._used, -self._oldest)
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

    @property
    def _used(self) -> np.ndarray:
        return self._entries[: len(self)]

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
