"""A cursor over the dataset. A row is known by its position, so no row is ever written into the guard's state."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..monitor.errors import InputError
from ..monitor.rollouts import as_sample
from ..settings import did_you_mean
from .stages import Row


def content_key(value: Any) -> int:
    """A hash that is the same on every rank and after a restart."""
    text = json.dumps(value, default=_fingerprint)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _fingerprint(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return str(value.tolist())
    if isinstance(value, bytes) or hasattr(value, "tobytes"):  # also images and arrays
        return hashlib.blake2b(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


class IndexedFeed:
    """Walks a dataset of known length, in a new order on each pass.

    `label` gives a value that the rows of one task share, at less cost than that of reading the row.
    """

    reads_to_pass_over = False

    def __init__(
        self, dataset: Sequence[Row], shuffle: bool, seed: int, label: Callable[[int], Any] | None = None
    ) -> None:
        self._dataset, self._shuffle, self._seed, self._label = dataset, shuffle, seed, label
        self._keys_by_label: dict[int, int] = {}
        self._latest: tuple[int, Row] = (-1, {})
        self._tried = np.zeros(len(dataset), bool)
        self._keys = np.zeros(len(dataset), np.int64)  # 0 until the row has been read
        self._cursor = 0
        self._pass, self._order = -1, np.zeros(0, int)

    @property
    def has_unseen_rows(self) -> bool:
        return self._cursor < len(self._tried)

    def advance(self) -> int:
        current_pass, offset = divmod(self._cursor, len(self._tried))
        self._cursor += 1
        if not self._shuffle:
            return offset
        if current_pass != self._pass:
            generator = torch.Generator().manual_seed(self._seed + current_pass)
            self._pass, self._order = current_pass, torch.randperm(len(self._tried), generator=generator).numpy()
        return int(self._order[offset])

    def has(self, position: int) -> bool:
        return position < len(self._tried)

    def row(self, position: int) -> Row:
        if self._latest[0] != position:
            self._latest = position, self._dataset[position]
        return self._latest[1]

    def known_key(self, position: int) -> int:
        if not self._keys[position] and self._label is not None:
            self._keys[position] = self._keys_by_label.get(content_key(self._label(position)), 0)
        return int(self._keys[position])

    def remember_key(self, position: int, key: int) -> None:
        self._keys[position] = key
        if self._label is not None:
            self._keys_by_label[content_key(self._label(position))] = key

    def mark_tried(self, position: int) -> None:
        self._tried[position] = True

    def coverage(self) -> str:
        rows, unreached = len(self._tried), max(len(self._tried) - self._cursor, 0)
        untried = rows - int(self._tried.sum())
        counts = {"not reached": unreached, "passed over as unlikely to teach anything": untried - unreached}
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
        return f"{untried:,} of {rows:,} rows were never tried{f' ({reasons})' if reasons else ''}."

    def rows_held(self) -> int:
        return 0

    def hold_only(self, positions: Collection[int]) -> None:
        """Any row can be read again, so none is held."""

    def forget_latest(self) -> None:
        """A transform may give a row anew each time, so no reading outlasts its batch."""
        self._latest = (-1, {})

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "rows": len(self._tried), "tried": np.packbits(self._tried)}

    def load_state_dict(self, state: dict[str, Any], positions: Collection[int]) -> None:
        # On another dataset the walk starts again. The ledger still holds, as it knows tasks by their content.
        if state.get("rows") == len(self._tried):
            self._cursor = state["cursor"]
            self._tried = np.unpackbits(state["tried"], count=len(self._tried)).astype(bool)


class StreamFeed:
    """Walks a stream, again from its start when it ends, and holds the rows that wait for a review or a stage."""

    reads_to_pass_over = True

    def __init__(self, dataset: Iterable[Row]) -> None:
        self._dataset = dataset
        self._rows: Iterator[Row] | None = None
        self._held: dict[int, Row] = {}
        self._cursor = self._passes = self._tried = 0

    @property
    def has_unseen_rows(self) -> bool:
        return self._passes == 0

    def advance(self) -> int:
        if self._rows is None:
            self._rows = islice(self._dataset, self._cursor, None)
        row = next(self._rows, None)
        if row is None:
            if self._cursor == 0:
                raise InputError("The training stream has no rows.")
            self._rows, self._cursor, self._passes = None, 0, self._passes + 1
            return self.advance()
        self._held[self._cursor] = row
        self._cursor += 1
        return self._cursor - 1

    def has(self, position: int) -> bool:
        return position in self._held

    def row(self, position: int) -> Row:
        return self._held[position]

    def known_key(self, position: int) -> int:
        return 0

    def remember_key(self, position: int, key: int) -> None:
        """A stream may be endless, so nothing is kept for each row."""

    def mark_tried(self, position: int) -> None:
        self._tried += self.has_unseen_rows

    def coverage(self) -> str:
        if self._passes:
            return f"The whole stream was read; {self._tried:,} rows were tried on the first pass."
        return f"{self._cursor - self._tried:,} of the {self._cursor:,} rows read from the stream were never tried."

    def rows_held(self) -> int:
        return len(self._held)

    def hold_only(self, positions: Collection[int]) -> None:
        self._held = {position: self._held[position] for position in positions if position in self._held}

    def forget_latest(self) -> None:
        """A stream's rows cannot be read again."""

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "passes": self._passes, "tried": self._tried}

    def load_state_dict(self, state: dict[str, Any], positions: Collection[int]) -> None:
        if "passes" not in state:
            return
        self._rows, self._cursor, self._passes, self._tried = None, state["cursor"], state["passes"], state["tried"]
        start = enumerate(islice(self._dataset, max(positions, default=-1) + 1))
        self._held = {position: row for position, row in start if position in positions}


Feed = IndexedFeed | StreamFeed


def task_key(feed: Feed, position: int, column: str | None) -> int:
    if key := feed.known_key(position):
        return key
    row = feed.row(position)
    if column is not None and column not in row:
        raise InputError(f"task_column={column!r} is not in the dataset.{did_you_mean(column, list(row))}")
    key = content_key(row if column is None else row[column])
    feed.remember_key(position, key)
    return key


def task_name(feed: Feed, position: int, column: str | None) -> str:
    """Empty where the row's number makes a better name, as it does for a value that is much of the prompt."""
    if column is None or column == "prompt":
        return ""
    row = feed.row(position)
    name, text = str(row[column]), as_sample(row.get("prompt") or "", "")["prompt"]
    return "" if name in text and len(name) > min(20, len(text) / 2) else name
