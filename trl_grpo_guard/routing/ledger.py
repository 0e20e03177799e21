"""One fixed-size entry for each task, in one array, so that a million tasks stay small and save quickly."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from enum import IntEnum
from operator import attrgetter

import numpy as np

from ..monitor.snapshot import TaskEntry
from ..monitor.text import html_table
from ..monitor.upgrades import upgraded_ledger

NO_HINT = -1


class Status(IntEnum):
    """In order of need for attention. The values are stored."""

    BLOCKED = 0
    STAGED = 1
    RESTING = 2
    LEARNING = 3
    MASTERED = 4


@dataclass(slots=True)
class Task:
    key: int
    name: str  # its value in `task_column`, or "" where it goes by `first_row`
    first_row: int
    position: int  # of its latest row in the dataset
    stages: int = 1
    stage: int = 0  # counted from 0; stages − 1 is the real task
    status: int = Status.LEARNING
    hint: int = NO_HINT
    hints_spent: bool = False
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


_WIDE = {"key": "i8", "first_row": "i8", "position": "i8", "status": "u1", "hint": "i2", "skipped_while": "u1"}
_BY_TYPE: dict[object, str] = {int: "u4", float: "f4", bool: "?", str: "O"}
_DTYPE = np.dtype([(item.name, _WIDE.get(item.name) or _BY_TYPE[item.type]) for item in fields(Task)])
_as_tuple = attrgetter(*(item.name for item in fields(Task)))


class Ledger:
    """The status of every task that routing has met. Iterate over it, look up `ledger[name]`, or print it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries = np.zeros(0, _DTYPE)
        self._slots: dict[int, int] = {}
        self._oldest = 0
        self._counts = [0] * len(Status)

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[TaskEntry]:
        return map(self._entry, range(len(self)))

    def __getitem__(self, name: object) -> TaskEntry:
        entries = self._entries[: len(self)]
        is_named = entries["name"] == str(name)
        if row := re.fullmatch(r"row (\d{1,18})", str(name)):
            is_named |= (entries["name"] == "") & (entries["first_row"] == int(row[1]))
        slots = np.flatnonzero(is_named)
        if not len(slots):
            raise KeyError(name)
        return self._entry(slots[0])

    def __str__(self) -> str:
        return self.table()

    def has_rows_to_find(self) -> bool:
        """Whether any task waits for the cursor to reach its rows, and not in a queue."""
        return bool(self._counts[Status.LEARNING] or self._counts[Status.RESTING])

    def counts(self) -> dict[str, int]:
        """The number of tasks with each status."""
        return {status.name.lower(): self._counts[status] for status in Status}

    def _repr_html_(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts().items() if count)
        return html_table(
            [item.name for item in fields(TaskEntry)],
            map(_shown, self.most_urgent(50)),
            f"Tasks: {counts or 'none yet'}",
        )

    def most_urgent(self, most: int) -> list[TaskEntry]:
        """By status, and within a status those that took the most groups to solve."""
        slots: list[int] = []
        for status in Status:
            if len(slots) < most:
                found = self._slots_with(status)
                hardest = np.argsort(-self._entries["groups_unsolved"][found].astype(int), kind="stable")
                slots += found[hardest[: most - len(slots)]].tolist()
        return [self._entry(slot) for slot in slots]

    def table(self, most: int = 50) -> str:
        """A text table of the tasks in most need of attention."""
        rows = [("task", "status", "stage", "success", "groups", "skipped")]
        for entry in self.most_urgent(most):
            stage = f"{entry.stage}/{entry.stages}{' + hint' if entry.hinted else ''}"
            name = entry.task if entry.task.isprintable() else repr(entry.task)
            rows.append((name, entry.status, stage, f"{entry.success_rate:.2f}", str(entry.groups), str(entry.skipped)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + [f"... and {len(self) - most} more"] * (len(self) > most))

    def get(self, key: int) -> Task | None:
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

    def tasks_with(self, status: Status) -> list[Task]:
        return [Task(*entry) for entry in self._entries[self._slots_with(status)].tolist()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """One array for each field, oldest task first. Names are values of the dataset, so they are left out."""
        entries = np.roll(self._entries[: len(self)], -self._oldest)
        return {name: entries[name] for name in _DTYPE.names or () if name != "name"}

    def load_state_dict(self, columns: dict[str, np.ndarray]) -> None:
        keys = columns["key"][-self._capacity :]
        self._entries = np.zeros(len(keys), _DTYPE)
        columns = upgraded_ledger(columns)
        self._entries["name"] = ""
        for name in columns.keys() & set(_DTYPE.names or ()):
            self._entries[name] = columns[name][-self._capacity :]
        self._slots = {key: slot for slot, key in enumerate(keys.tolist())}
        self._oldest = 0
        self._counts = np.bincount(self._entries["status"], minlength=len(Status)).tolist()

    def _free_slot(self) -> int:
        used = len(self)
        if used == self._capacity:
            slot, self._oldest = self._oldest, (self._oldest + 1) % used
            del self._slots[int(self._entries["key"][slot])]
            self._counts[self._entries["status"][slot]] -= 1
            return slot
        if used == len(self._entries):
            growth = min(used // 8 + 64, self._capacity - used)
            self._entries = np.concatenate([self._entries, np.zeros(growth, _DTYPE)])
        return used

    def _slots_with(self, status: Status) -> np.ndarray:
        return np.flatnonzero(self._entries["status"][: len(self)] == status)

    def _entry(self, slot: int) -> TaskEntry:
        task = Task(*self._entries[slot].item())
        return TaskEntry(
            task=task.label,
            status=Status(task.status).name.lower(),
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
            skipped_while=" or ".join(each.name.lower() for each in Status if task.skipped_while >> each & 1),
            blocked_because=_why_blocked(task) if task.status == Status.BLOCKED else "",
        )


def _why_blocked(task: Task) -> str:
    where = f" at stage {task.stage + 1} of {task.stages}" * (task.stages > 1) + " with a hint" * (task.hint != NO_HINT)
    return f"no success{where} in {task.dry_tries} steps, and its reward did not rise from {task.early_reward:.2g}"


def _shown(entry: TaskEntry) -> list[object]:
    return [f"{value:.2f}" if isinstance(value, float) else value for value in astuple(entry)]
