"""Tasks that wait for their turn, and the share of a batch that they may take."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass


class DueQueue:
    """Task keys by due step. When it is full the oldest entry leaves; it comes back when the cursor meets it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[int, tuple[int, int, int]] = OrderedDict()
        self._heap: list[tuple[int, int, int]] = []  # (due, arrival, key), replaced entries included
        self._arrivals = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __contains__(self, key: int) -> bool:
        return key in self._entries

    def push(self, key: int, due: int) -> None:
        self.discard(key)
        if len(self) == self._capacity:
            self._entries.popitem(last=False)
        self._arrivals += 1
        self._entries[key] = (due, self._arrivals, key)
        heapq.heappush(self._heap, self._entries[key])
        if len(self._heap) > 2 * self._capacity:
            self._heap = sorted(self._entries.values())

    def discard(self, key: int) -> None:
        self._entries.pop(key, None)

    def pop(self, step: float) -> int | None:
        """Take out the task that is longest overdue at `step`."""
        while self._heap and self._heap[0][0] <= step:
            entry = heapq.heappop(self._heap)
            if self._entries.get(entry[2]) == entry:
                return self._entries.pop(entry[2])[2]
        return None

    def state_dict(self) -> list[list[int]]:
        return [[key, due] for due, _, key in self._entries.values()]

    def load_state_dict(self, entries: list[list[int]]) -> None:
        for key, due in entries:
            self.push(key, due)


@dataclass
class Allowance:
    """Groups a step. Fractions carry over, so a tenth of a batch of eight is four groups in five steps."""

    per_step: float
    balance: float = 0.0

    @property
    def available(self) -> bool:
        return self.balance >= 1

    def renew(self) -> None:
        self.balance = self.balance % 1 + self.per_step

    def spend(self) -> None:
        self.balance -= 1
