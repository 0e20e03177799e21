"""Sorts what a reader gave into runs, each with one row for each step."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..monitor.logged import evaluation_prefix
from .names import CALL, EVALUATION_SET, TIME, likely_rewards, logged_name, names_training, trl_key
from .rows import Entry, Note, Row, State, as_count, is_training

if TYPE_CHECKING:
    import pandas

_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss", "total_flos")
_OF_THE_REWARD = ("reward", "reward_std", "eval_reward", "eval_reward_std")
_COLUMNS_NAMED = 8
_EPOCH_ROUNDING = 0.01  # of the epochs that transformers 4 printed


@dataclass
class StoredLog:
    """One run's log. `Note` explains the fields that it fills.

    Attributes:
        folder: The run's folder, where its report goes.
        source: The file or folder that the rows came from. It is `None` for a server, and when there are no rows.
        name: Empty where the whole folder is this run's. Else that of its file, or of its part of a file.
        rows: One for each step, in order: an int `step`, and numbers under the names that `Trainer.log` used.
        settings: The run's stored settings as plain values. Empty where there are none.
        steps_known: False where the rows had no steps, and these were estimated.
        written_at: When the last row was logged, or else when its file last changed, in seconds since the epoch.
        damaged: The files that are there but could not be read, relative to `folder`.
        is_guarded: Whether the guard's files in `folder`, if there are any, are of this run.
        rollouts: Those of a source that is a table of rollouts.
    """

    folder: Path
    source: Path | None = None
    name: str = ""
    rows: list[Row] = field(default_factory=list)
    max_steps: int | None = None
    reached: int = 0
    state: State = "unknown"
    error: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    steps_known: bool = True
    written_at: float = 0.0
    remarks: list[str] = field(default_factory=list)
    tables: dict[str, list[Path]] = field(default_factory=dict)
    headline: str = ""
    damaged: list[str] = field(default_factory=list)
    is_guarded: bool = False
    rollouts: "pandas.DataFrame | None" = None

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def place(self) -> str:
        """Tells it from every other run. A run on a server has only its name."""
        return str(self.folder / self.name) if self.source or not self.name else self.name


def to_logs(entries: Iterable[Entry], blank: StoredLog, reward_key: str | None = None) -> list[StoredLog]:
    """A copy of `blank` for each run that has rows. Where there are several, each has a name of its own."""
    named: dict[str, list[Entry]] = {"": []}
    current = named[""]
    for entry in entries:
        if isinstance(entry, Note) and entry.new_run:
            current = named.setdefault(entry.new_run, [])
        current.append(dict(entry) if isinstance(entry, dict) else entry)
    logs = []
    for name, section in named.items():
        rows = [entry for entry in section if isinstance(entry, dict)]
        reward_name = _choose_reward(rows, reward_key, blank) if reward_key else "reward"
        if not any("step" in row for row in rows) and all(CALL in row for row in rows):
            for row in rows:
                row["step"] = int(row[CALL])
        parts = [
            log for part in _split_at_restarts(_in_order(section)) if (log := _to_log(part, blank, reward_name)).rows
        ]
        logs += [(f"{name} #{n}" if len(parts) > 1 else name, log) for n, log in enumerate(parts, start=1)]
    if len(logs) > 1:
        for name, log in logs:
            log.name, log.is_guarded = f"{blank.name} {name.strip()}".strip(), False
    return [log for _, log in logs]


def _choose_reward(rows: list[Row], key: str, blank: StoredLog) -> str:
    """Put the column that the user named under `reward`, and return its name in the rows."""
    names = dict.fromkeys(name for row in rows for name in row)
    name = logged_name(key) if logged_name(key) in names else trl_key(logged_name(key))
    if name == "reward" or not (name in names or names_training(names)):
        return "reward"
    if name not in names:
        listed = ", ".join((likely_rewards(names) or list(names))[:_COLUMNS_NAMED])
        raise ValueError(f"{blank.source or blank.name} has no column {key!r}. Likely columns: {listed:.600}.")
    replaces = "reward" in names
    for row in rows:
        for other in _OF_THE_REWARD if replaces else ():
            row.pop(other, None)
        row |= {prefix + "reward": row[prefix + name] for prefix in ("", "eval_") if prefix + name in row}
    return name


def _number_evaluation_sets(rows: list[Row], reward_name: str) -> None:
    """Put the reward of the set that was logged first under `eval_reward`, and the others' under `EVALUATION_SET`.

    For a dict of sets, TRL logs `eval_NAME_reward`. Up to 1.20 it logged `eval_reward`, beside `eval_NAME_loss`.
    """
    names = {key for row in rows for key in row}
    ending = f"_{reward_name}"
    keys = {key for key in names if key.endswith(ending) and _is_evaluation_set(key, ending, names)}
    if not keys:
        return
    numbers: dict[str | None, int] = {}
    for row in rows:
        if "eval_reward" in row:
            numbers.setdefault(evaluation_prefix(row), len(numbers) + 1)
        # A row of TensorBoard's events or of a table holds all the sets of its step.
        for prefix in [key.removesuffix(ending) for key in row if key in keys]:
            number = numbers.setdefault(prefix, len(numbers) + 1)
            row["eval_reward" if number == 1 else f"{EVALUATION_SET}{number}"] = row[prefix + ending]
            if number == 1 and reward_name == "reward" and f"{prefix}_reward_std" in row:
                row["eval_reward_std"] = row[f"{prefix}_reward_std"]


def _is_evaluation_set(key: str, ending: str, names: set[str]) -> bool:
    """`eval_format_reward` may also be a metric `format_reward`, or a reward function under an early release's key."""
    prefix = key.removesuffix(ending)
    if not prefix.startswith("eval_") or "rewards/" in prefix:
        return False
    if any(name.startswith("eval_") and name.endswith("_runtime") for name in names):
        return f"{prefix}_runtime" in names
    return "eval_reward" not in names and key.removeprefix("eval_") not in names


def _clock(entries: list[Entry]) -> tuple[str, list[tuple[int, float]]]:
    """The key that tells how far the run was, and the index and value of each training row that has it."""
    rows = [(index, entry) for index, entry in enumerate(entries) if isinstance(entry, dict)]
    rows = [(index, row) for index, row in rows if is_training(row)] or [(i, row) for i, row in rows if len(row) > 1]
    key = "step" if 2 * sum("step" in row for _, row in rows) >= len(rows) else "epoch"
    return key, [(index, row[key]) for index, row in rows if key in row]


def _in_order(entries: list[Entry]) -> list[Entry]:
    """A run goes back now and then, and repeats steps when it does. Any other order is that of a sorted table."""
    key, times = _clock(entries)
    values = [value for _, value in times]
    back, on = (sum(b < a for a, b in pairwise(each)) for each in (values, values[::-1]))
    rows = [entry for entry in entries if isinstance(entry, dict)]
    if back > on:
        rows.reverse()
        back, on = on, back
    if back > max(len(values) / 4, 2) or (back > 1 and len(set(values)) == len(values)):
        rows.sort(key=lambda row: row.get(key, 0))
    ordered = iter(rows)
    return [next(ordered) if isinstance(entry, dict) else entry for entry in entries]


def _split_at_restarts(entries: list[Entry]) -> Iterator[list[Entry]]:
    """A resume goes back to a checkpoint. Another run goes back to the start, or back after the end."""
    key, times = _clock(entries)
    if not times:  # Only the totals show where a run ended.
        ends = [index + 1 for index, entry in enumerate(entries) if _is_end(entry)]
        yield from (entries[start:end] for start, end in pairwise([0, *ends, len(entries)]))
        return
    turns = [n for n in range(1, len(times)) if times[n][1] < times[n - 1][1]]
    start = 0
    for turn, next_turn in pairwise([*turns, len(times)]):
        (before, _), (index, first), last = times[turn - 1], times[turn], times[next_turn - 1][1]
        interval = (last - first) / (next_turn - turn - 1) if last > first else times[0][1]
        between = entries[before + 1 : index]
        if first < 1.5 * interval or not first or any(map(_is_end, between)):
            end = before + 1 + max((n for n, e in enumerate(between, 1) if _looks_back(e, key, first)), default=0)
            yield entries[start:end]
            start = end
    yield entries[start:]


def _is_end(entry: Entry) -> bool:
    return entry.state == "finished" if isinstance(entry, Note) else "train_runtime" in entry


def _looks_back(entry: Entry, key: str, first: float) -> bool:
    """Whether an entry between two runs is of the earlier one. The later one's first row is at `first`."""
    if isinstance(entry, Note):
        return entry.state not in (None, "running") or entry.reached is not None
    return _is_end(entry) or entry.get(key, 0) > first


def _to_log(entries: list[Entry], blank: StoredLog, reward_name: str) -> StoredLog:
    log = replace(blank, settings=dict(blank.settings), remarks=[], tables={}, damaged=list(blank.damaged))
    rows, totals = [], {}
    for entry in entries:
        if isinstance(entry, Note):
            _take_note(log, entry)
            continue
        row, logged_at = entry, entry.pop(TIME, None)
        row.pop(CALL, None)
        log.max_steps = as_count(row.pop("max_steps", None)) or log.max_steps
        if "train_runtime" in row:
            log.state, totals = "finished", row
            # A table with a line for each step puts the totals beside the last step's own values.
            row = {key: value for key, value in row.items() if key not in _TOTALS} if "loss" in row else {}
        elif is_training(row):
            log.state = "unknown" if log.state == "unknown" else "running"
            log.written_at = logged_at or log.written_at
        if any(key not in ("step", "epoch") for key in row):
            rows.append(row)
    if not any(map(names_training, rows)):
        return log
    _number_evaluation_sets(rows, reward_name)
    log.steps_known = _clock(list(rows))[0] == "step"
    if not log.steps_known:
        rows = _numbered(rows, totals, log)
    log.rows = _by_step(_averaged(rows, log))
    log.max_steps = log.max_steps or _planned_steps(log)
    if 0 < (log.max_steps or 0) <= max(log.reached, log.rows[-1]["step"] if log.steps_known else 0):
        log.state = "finished"
    elif log.max_steps and log.state == "unknown":
        log.state = "running"
    log.error = log.error if log.state == "crashed" else ""
    return log


def _take_note(log: StoredLog, note: Note) -> None:
    log.settings |= note.settings
    log.reached = note.reached or log.reached
    log.max_steps, log.headline = note.max_steps or log.max_steps, note.headline or log.headline
    if note.state and log.state != "finished":  # What a script does after training is not the run's.
        log.state, log.error = note.state, note.error
    if note.remark and note.remark not in log.remarks:
        log.remarks.append(note.remark)
    if note.table:
        log.tables.setdefault(note.table[0], []).append(note.table[1])


def _planned_steps(log: StoredLog) -> int | None:
    steps, epochs = as_count(log.settings.get("max_steps")), log.settings.get("num_train_epochs")
    last = next((row for row in reversed(log.rows) if row.get("epoch", 0) > 0), None)
    if steps or not (last and isinstance(epochs, int | float)):
        return steps or None
    return as_count((last["step"] / last["epoch"] * epochs + 0.5) // 1) or None


def _numbered(rows: list[Row], totals: Row, log: StoredLog) -> list[Row]:
    """Spreads the rows evenly over the steps that the progress bar or the totals show."""
    kept: list[Row] = []
    for row in rows:
        # With no steps, only the epoch shows that a resume went back.
        while is_training(row) and "epoch" in row and kept and kept[-1].get("epoch", 0) > row["epoch"]:
            kept.pop()
        kept.append(row)
    counted = [row for row in kept if is_training(row)] or kept
    first, last = (row.get("epoch", 0) for row in (counted[0], counted[-1]))
    apart = (last - first) / max(len(counted) - 1, 1)
    number = as_count((first / apart - 0.5) // 1) or 0 if apart > 0 and first > apart + _EPOCH_ROUNDING else 0
    steps = log.reached or totals.get("train_runtime", 0) * totals.get("train_steps_per_second", 0)
    if totals.get("epoch", 0) >= last > 0:
        steps = steps * last / totals["epoch"]
    # Printed rows lag behind the bar, unless the run has ended.
    interval = as_count((steps / (number + len(counted)) + 0.5 * bool(totals)) // 1) or 1
    log.remarks.append(
        f"The log has no step numbers. Its length suggests a row every {interval} steps, so it is read that way."
        if interval > 1
        else "The log has no step numbers, so its rows are counted as steps."
    )
    for row in kept:
        number += is_training(row) or counted is kept
        row["step"] = number * interval
    return kept


def _averaged(rows: list[Row], log: StoredLog) -> list[Row]:
    """Where most steps have several rewards, each is of a part of its step."""
    steps = [list(group) for _, group in groupby((r for r in rows if "reward" in r), lambda row: row.get("step"))]
    if 2 * sum(len({row["reward"] for row in group}) > 1 for group in steps) <= len(steps):
        return rows
    log.remarks.append(
        "Most steps have several rows, which were averaged. If these are of several runs, add a column `run`."
    )
    for *earlier, last in steps:
        last |= {
            key: sum(v := [r[key] for r in (*earlier, last) if key in r]) / len(v) for key in last if key != "step"
        }
    return rows


def _by_step(rows: Iterable[Row]) -> list[Row]:
    """One row for each step. Only a training row undoes later steps: evaluations may be logged out of order."""
    by_step: dict[float, Row] = {}
    latest_first: list[float] = []
    trained_to = 0.0
    for row in rows:
        if "step" not in row and (is_training(row) or not any(key.startswith("eval_") for key in row)):
            continue
        step = row.setdefault("step", int(trained_to))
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
