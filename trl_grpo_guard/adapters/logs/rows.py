"""Turns the records of any format into rows of numbers, in the order of their steps."""

import functools
import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

Row = dict[str, float]

EVALUATION_SET = "eval_reward/set_"  # TRL logs several sets under one key, one after the other.
_MAX_STEP = 2**53
_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}
_STEP_OF_TOTAL = "global_step/max_steps"  # ms-swift logs "35/500"
_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss", "total_flos")
_TELLING_NAMES = ("step", "global_step", "epoch", "loss", "eval_loss", "grad_norm", "kl", "entropy", "train_runtime")


@dataclass(frozen=True)
class Parsed:
    """What one file says, in the order in which it was written. A row may lack its step."""

    rows: list[Row] = field(default_factory=list)
    max_steps: int | None = None
    global_step: int | None = None
    error: str = ""  # that ended the run


@dataclass(frozen=True)
class History:
    rows: list[Row] = field(default_factory=list)
    max_steps: int | None = None
    finished: bool = False
    steps_known: bool = True
    error: str = ""


@functools.lru_cache(maxsize=4096)
def logged_name(key: str) -> str:
    """The name that `Trainer.log` used, or "" for a tracker's own bookkeeping."""
    if key.startswith(("_", "profiling/", "Unnamed: ")):
        return ""
    section, _, rest = key.partition("/")
    return _PREFIXES[section] + rest if rest and section in _PREFIXES else key


def names_training(names: Iterable[str]) -> bool:
    return any(name in _TELLING_NAMES or name.startswith(("reward", "eval_reward", "completion")) for name in names)


def is_training(row: Row) -> bool:
    return "loss" in row or "reward" in row


def as_count(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() and 0 <= number < _MAX_STEP else None


def to_row(cells: Iterable[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in cells:
        if value is None or value == "" or value is True or value is False:
            continue
        try:
            row[logged_name(key)] = float(value)
        except (TypeError, ValueError, OverflowError):
            if key == _STEP_OF_TOTAL and isinstance(value, str):
                row |= to_row(zip(("global_step", "max_steps"), value.split("/"), strict=False))
    row.pop("", None)
    step = as_count(row.pop("global_step", row.pop("step", None)))
    return row if step is None else {"step": step, **row}


def to_history(parsed: Parsed) -> History:
    rows, max_steps, closed = [], parsed.max_steps, False
    for row in parsed.rows:
        max_steps = as_count(row.pop("max_steps", None)) or max_steps
        if "train_runtime" in row:
            closed = True
            # A table with a line for each step puts the totals beside the last step's own values.
            row = {key: value for key, value in row.items() if key not in _TOTALS} if "loss" in row else {}
        elif is_training(row):
            closed = False
        if any(key not in ("step", "epoch") for key in row):
            rows.append(row)
    if not any(names_training(row) for row in rows):
        return History()
    telling = [row for row in rows if is_training(row)] or rows
    steps_known = 2 * sum("step" in row for row in telling) >= len(telling)
    steps = [row["step"] for row in telling if "step" in row]
    # A resume goes back now and then. A table that does so all the time is sorted in another way.
    if steps_known and sum(later < earlier for earlier, later in pairwise(steps)) > max(len(steps) / 4, 2):
        rows.sort(key=lambda row: row.get("step", 0))
    rows = _by_step(row for row in rows if "step" in row) if steps_known else _by_step(_numbered(rows))
    reached = max(parsed.global_step or 0, rows[-1]["step"] if steps_known else 0)
    finished = closed or 0 < (max_steps or 0) <= reached
    return History(rows, max_steps or None, finished, steps_known, "" if finished else parsed.error)


def _numbered(rows: list[Row]) -> Iterable[Row]:
    kept: list[Row] = []
    for row in rows:
        # With no steps, only the epoch shows that a resume went back.
        while is_training(row) and "epoch" in row and kept and kept[-1].get("epoch", 0) > row["epoch"]:
            kept.pop()
        kept.append(row)
    advances = [is_training(row) for row in kept]
    every_row_counts, number = not any(advances), 0
    for row, advance in zip(kept, advances, strict=True):
        number += advance or every_row_counts
        yield row | {"step": number}


def _by_step(rows: Iterable[Row]) -> list[Row]:
    """One row for each step. Only a training row undoes later steps: evaluations may be logged out of order."""
    by_step: dict[float, Row] = {}
    latest_first: list[float] = []
    trained_to = -1.0
    for row in rows:
        step = row["step"]
        if is_training(row):
            while step < trained_to and latest_first and -latest_first[0] >= step:
                del by_step[-heapq.heappop(latest_first)]
            trained_to = step
        if "eval_reward" in row and "eval_reward" in by_step.get(step, ()) and not is_training(row):
            sets = [value for key, value in by_step[step].items() if key.startswith(EVALUATION_SET)]
            if row["eval_reward"] not in [by_step[step]["eval_reward"], *sets]:  # Other ranks may echo it.
                by_step[step][f"{EVALUATION_SET}{len(sets) + 2}"] = row["eval_reward"]
        elif step in by_step:
            by_step[step].update(row)
        else:
            by_step[step] = row
            heapq.heappush(latest_first, -step)
    return [by_step[step] for step in sorted(by_step)]
