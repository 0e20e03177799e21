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
    """Return a hash that is the same on every rank and after a restart."""
    text = json.dumps(value, default=_fingerprint)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _fingerprint(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return str(value.tolist())
    if hasattr(value, "tobytes"):  # images and arrays
        value = value.tobytes()
    if isinstance(value, bytes):
        return hashlib.blake2b(value).hexdigest()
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
        self._dataset = dataset
        self._size = len(dataset)
        self._shuffle = shuffle
        self._seed = seed
        self._label = label
        self._cursor = 0  # counts on over all passes
        self._pass = -1  # the one that `_order` is for
        self._order = np.zeros(0, int)
        self._keys = np.zeros(self._size, np.int64)  # of each row's task; 0 until the row has been read
        self._keys_by_label: dict[int, int] = {}
        self._latest_position = -1
        self._latest_row: Row = {}

    @property
    def has_unseen_rows(self) -> bool:
        return self._cursor < self._size

    def advance(self) -> int:
        """Move on by one row, and return its position."""
        current_pass, offset = divmod(self._cursor, self._size)
        self._cursor += 1
        if not self._shuffle:
            return offset
        if current_pass != self._pass:
            generator = torch.Generator().manual_seed(self._seed + current_pass)
            self._order = torch.randperm(self._size, generator=generator).numpy()
            self._pass = current_pass
        return int(self._order[offset])

    def has(self, position: int) -> bool:
        return position < self._size

    def row(self, position: int) -> Row:
        if position != self._latest_position:
            self._latest_row = self._dataset[position]
            self._latest_position = position
        return self._latest_row

    def task_key(self, position: int, column: str | None) -> int:
        """Return the key of the row's task. The row is read only if neither it nor its label was seen before."""
        if self._keys[position]:
            return int(self._keys[position])
        if self._label is None:
            key = _task_key(self.row(position), column)
        else:
            label = content_key(self._label(position))
            if label not in self._keys_by_label:
                self._keys_by_label[label] = _task_key(self.row(position), column)
            key = self._keys_by_label[label]
        self._keys[position] = key
        return key

    def forget(self, needed: Callable[[], Collection[int]] = set) -> None:
        """A transform may give a row anew each time, so no reading outlasts its batch. Any row can be read again."""
        self._latest_position = -1

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "rows": self._size}

    def load_state_dict(self, state: dict[str, Any], positions: Collection[int]) -> None:
        # On another dataset the walk starts again. The ledger still holds, as it knows tasks by their content.
        if state.get("rows") == self._size:
            self._cursor = state["cursor"]


class StreamFeed:
    """Walks a stream, again from its start when it ends, and holds the rows that wait for a review or a stage."""

    reads_to_pass_over = True

    def __init__(self, dataset: Iterable[Row]) -> None:
        self._dataset = dataset
        self._rows: Iterator[Row] | None = None
        self._held: dict[int, Row] = {}
        self._needed = 0  # how many of them were, when the others were last dropped
        self._cursor = 0  # within this pass
        self._passes = 0

    @property
    def has_unseen_rows(self) -> bool:
        return self._passes == 0

    def advance(self) -> int:
        """Read and hold the next row, and return its position."""
        if self._rows is None:
            self._rows = islice(self._dataset, self._cursor, None)
        row = next(self._rows, None)
        if row is None:
            if self._cursor == 0:
                raise InputError("The training stream has no rows.")
            self._rows = None
            self._cursor = 0
            self._passes += 1
            return self.advance()
        self._held[self._cursor] = row
        self._cursor += 1
        return self._cursor - 1

    def has(self, position: int) -> bool:
        return position in self._held

    def row(self, position: int) -> Row:
        return self._held[position]

    def task_key(self, position: int, column: str | None) -> int:
        """Return the key of the row's task. A stream may be endless, so no key is kept."""
        return _task_key(self.row(position), column)

    def forget(self, needed: Callable[[], Collection[int]] = set) -> None:
        """Drop the rows whose positions are not `needed`, once there are enough of them to be worth the search."""
        if len(self._held) > 2 * self._needed + 256:
            self._held = {position: self._held[position] for position in needed() if position in self._held}
            self._needed = len(self._held)

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "passes": self._passes}

    def load_state_dict(self, state: dict[str, Any], positions: Collection[int]) -> None:
        """Go on from the stored cursor, and read again the rows at `positions`."""
        if "passes" not in state:  # The run that was saved had a dataset of known length.
            return
        self._rows = None
        self._cursor = state["cursor"]
        self._passes = state["passes"]
        start = enumerate(islice(self._dataset, max(positions, default=-1) + 1))
        self._held = {position: row for position, row in start if position in positions}


Feed = IndexedFeed | StreamFeed


def _task_key(row: Row, column: str | None) -> int:
    if column is None:
        return content_key(row)
    if column not in row:
        raise InputError(f"task_column={column!r} is not in the dataset.{did_you_mean(column, list(row))}")
    return content_key(row[column])


def task_name(feed: Feed, position: int, column: str | None) -> str:
    """Return the row's value in `column`, or "" where the task had better go by the row's number."""
    if column is None or column == "prompt":
        return ""
    row = feed.row(position)
    name = str(row[column])
    prompt = as_sample(row.get("prompt") or "", "")["prompt"]
    is_much_of_the_prompt = name in prompt and len(name) > min(20, len(prompt) / 2)
    return "" if is_much_of_the_prompt else name
